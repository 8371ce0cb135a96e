"""The reward `image_scorer`: a Hugging Face image-text model or image classifier, in one worker for the whole run."""

import asyncio
import difflib
import os
from typing import Any

import torch
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoModelForImageClassification, AutoProcessor

from shared.errors import InputError
from shared.runtime.cores import num_cores


class ImageScorer:
    """Scores an image by its cosine similarity with the prompt, or by the probability of `label`.

    A classifier with a single output needs no label, and gives that output. Calls that arrive while the model is busy
    make up its next batch, whichever groups they belong to.
    """

    def __init__(
        self,
        model: str,
        label: str | None = None,
        text: str | None = None,
        processor: str | None = None,
        device: str = "cpu",
        batch_size: int = 16,
    ) -> None:
        if "OMP_NUM_THREADS" not in os.environ:  # trainer and server have claimed the cores
            torch.set_num_threads(max(1, num_cores() // 4))
        config = AutoConfig.from_pretrained(model)
        self._reads_text = hasattr(config, "text_config") and label is None
        loader: Any = AutoModel if self._reads_text else AutoModelForImageClassification
        loaded, report = loader.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
        if report["missing_keys"]:
            kind = "image-text model" if self._reads_text else "image classifier"
            raise InputError(f"{model} is no {kind}: it has no weights for {min(report['missing_keys'])}")
        if text is not None and not self._reads_text:
            raise InputError(f"{model} is used as a classifier, so it takes no `text`")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"batch_size should be a positive whole number, not {batch_size!r}")
        self._label = None if self._reads_text else _index_of(label, config.id2label)
        self._model, self._processor = loaded.to(device), AutoProcessor.from_pretrained(processor or model)
        self._text, self._batch_size = text, batch_size
        self._waiting: list[tuple[Image.Image, str, asyncio.Future[float]]] = []
        self._scoring: asyncio.Task[None] | None = None
        self._score([Image.new("RGB", (32, 32))], ["a picture"])  # so that a model of another kind fails at the start

    async def __call__(self, image: Image.Image, prompt: str) -> float:
        if self._reads_text and not (self._text or prompt):
            raise ValueError("the row has no prompt to compare the image with: give it one, or set args.text")
        self._waiting.append((image, self._text or prompt, score := asyncio.Future[float]()))
        if not self._scoring or self._scoring.done():
            self._scoring = asyncio.create_task(self._score_waiting())
        return await score

    async def _score_waiting(self) -> None:
        await asyncio.sleep(0.02)  # for the rest of the group
        while waiting := [call for call in self._waiting if not call[2].done()]:  # some may have run out of time
            images, texts, futures = zip(*waiting[: self._batch_size], strict=True)
            self._waiting = waiting[self._batch_size :]
            batch = asyncio.create_task(asyncio.to_thread(self._score, list(images), list(texts)))
            await asyncio.wait([batch])
            for index, future in enumerate(futures):
                if not future.done():
                    error = batch.exception()
                    future.set_exception(error) if error else future.set_result(batch.result()[index])

    @torch.inference_mode()
    def _score(self, images: list[Image.Image], texts: list[str]) -> list[float]:
        images = [image.convert("RGB") for image in images]
        if not self._reads_text:
            logits = self._model(**self._processor(images=images, return_tensors="pt").to(self._model.device)).logits
            return list((logits[:, 0] if self._label is None else logits.softmax(-1)[:, self._label]).tolist())
        distinct = list(dict.fromkeys(texts))
        # Padded to the full length, as SigLIP was trained, so that no score depends on the rest of its batch.
        length = self._model.config.text_config.max_position_embeddings
        options = {"padding": "max_length", "truncation": True, "max_length": length, "return_tensors": "pt"}
        output = self._model(**self._processor(text=distinct, images=images, **options).to(self._model.device))
        text_embeds = output.text_embeds[[distinct.index(text) for text in texts]]
        return list(torch.cosine_similarity(output.image_embeds, text_embeds).tolist())


def _index_of(label: str | None, labels: dict[int, str]) -> int | None:
    """ImageNet's labels list several names, as "tabby, tabby cat", and any one of them will do."""
    if label is None and len(labels) == 1:
        return None
    found = [index for index, names in labels.items() if label == names]
    found = found or [index for index, names in labels.items() if label in names.split(", ")]
    if len(found) != 1:
        near = [labels[index] for index in found] or difflib.get_close_matches(str(label), labels.values(), 3, 0)
        raise InputError(f"args.label should name one of the model's {len(labels)} labels, such as {near}")
    return found[0]
