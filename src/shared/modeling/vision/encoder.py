"""The vision tower, which is frozen and kept apart from the language model, and how its features get into a pass.

Trainer and embedded server both use this, so they cannot see an image differently. Since the tower never changes, an
image is encoded once for its whole group, whatever the weights' version.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from transformers import AutoModelForImageTextToText, PreTrainedModel

from shared.config import ModelConfig
from shared.errors import InputError
from shared.modeling.architecture import load_architecture
from shared.modeling.vision.files import decode
from shared.modeling.vision.layout import load_image_processor

CACHE_BYTES = 512 << 20  # of host memory, for the latest images and their features


@dataclass(frozen=True)
class EncodedPrompt:
    """What the images change in a prompt. N is the number of their tokens, and L the depth just past the last."""

    places: NDArray[np.int64]  # [N], their depths
    features: Tensor  # [1 + K, N, hidden]: their embeddings, and what Qwen3-VL adds to them after each of K layers
    positions: Tensor | None  # [3, L + 1]: Qwen-VL's time, row and column. Later tokens count on from the last.

    def positions_at(self, depths: Tensor) -> Tensor:
        assert self.positions is not None
        known = depths.clamp(max=self.positions.shape[1] - 1)
        return self.positions[:, known] + (depths - known)


Run = tuple[EncodedPrompt | None, ArrayLike]  # some tokens of a pass that follow one prompt, by their depths


class ImageEncoder:
    """Loads the tower when it meets its first image."""

    def __init__(self, model: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        self._config, self._dtype, self._device = model, dtype, device
        self._cache: OrderedDict[bytes, tuple[Tensor, Tensor | None]] = OrderedDict()
        self._model: Any = None
        self.on_load: Any = lambda tower: None

    def encode(self, token_ids: ArrayLike, images: Sequence[bytes]) -> EncodedPrompt:
        """`token_ids` begin with the expanded prompt."""
        features, grids = zip(*map(self._features_of, images), strict=True)
        joined, ids = torch.cat(features, dim=1), np.asarray(token_ids, np.int64)
        places = np.flatnonzero(ids == self._model.config.image_token_id)[: joined.shape[1]]
        if len(places) < joined.shape[1]:
            raise ValueError(f"a prompt has {len(places)} tokens for images with {joined.shape[1]} features")
        if grids[0] is None:
            return EncodedPrompt(places, joined, None)
        is_image = torch.zeros(1, places[-1] + 2, dtype=torch.long).index_fill_(1, torch.from_numpy(places), 1)
        positions, _ = self._model.get_rope_index(is_image, mm_token_type_ids=is_image, image_grid_thw=torch.cat(grids))
        return EncodedPrompt(places, joined, positions[:, 0])

    def _features_of(self, image: bytes) -> tuple[Tensor, Tensor | None]:
        """With the image's grid of patches, if positions depend on it."""
        if image not in self._cache:
            self._cache[image] = self._run_tower(image)
        self._cache.move_to_end(image)
        while (
            len(self._cache) > 1 and sum(len(key) + each.nbytes for key, (each, _) in self._cache.items()) > CACHE_BYTES
        ):
            self._cache.popitem(last=False)
        return self._cache[image]

    @torch.inference_mode(False)
    @torch.no_grad()
    def _run_tower(self, image: bytes) -> tuple[Tensor, Tensor | None]:
        if self._model is None:
            self._processor, self._model = load_image_processor(self._config), self._load()
        inputs = self._processor(images=[decode(image).convert("RGB")], return_tensors="pt")
        output = self._model.get_image_features(**inputs.to(self._device), return_dict=True)
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        features = torch.stack([torch.cat(list(each)).flatten(0, -2) for each in layers])
        return features.cpu(), inputs["image_grid_thw"].cpu() if "image_grid_thw" in inputs else None

    def _load(self) -> Any:
        """The model's body, with a language model of no layers."""
        architecture = copy.deepcopy(load_architecture(self._config))
        text = architecture.get_text_config()
        text.num_hidden_layers = 0
        if getattr(text, "layer_types", None):
            text.layer_types = []
        loaded: Any = AutoModelForImageTextToText.from_pretrained(
            self._config.name, config=architecture, dtype=self._dtype, output_loading_info=True
        )
        if missing := loaded[1]["missing_keys"]:
            raise InputError(f"{self._config.name} has no weights for {min(missing)}, so it cannot see")
        body = loaded[0].base_model
        body.get_decoder().set_input_embeddings(None)
        self.on_load(body)
        return body.eval().to(self._device)


@contextmanager
def showing_images(model: PreTrainedModel, runs: list[Run]) -> Iterator[None]:
    """For one forward pass of `model` over these runs, in order."""
    if not any(prompt for prompt, _ in runs):
        yield
        return
    has_positions = any(prompt and prompt.positions is not None for prompt, _ in runs)
    masks, features, positions = [], [], []
    for prompt, listed in runs:
        depths = torch.as_tensor(listed)
        masks.append(torch.isin(depths, torch.as_tensor(prompt.places if prompt else [])))
        if prompt:
            features.append(prompt.features[:, np.searchsorted(prompt.places, depths[masks[-1]].numpy())])
        positions.append(prompt.positions_at(depths) if prompt and has_positions else depths.expand(3, -1))

    def insert(decoder: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embeds = inputs.get("inputs_embeds")
        embeds = decoder.get_input_embeddings()(inputs["input_ids"]) if embeds is None else embeds
        is_image, (own, *deeper) = torch.cat(masks)[None].to(embeds.device), torch.cat(features, dim=1).to(embeds)
        inputs |= {"input_ids": None, "inputs_embeds": embeds.masked_scatter(is_image[..., None], own)}
        if has_positions:
            inputs["position_ids"] = torch.cat(positions, dim=1)[:, None].to(embeds.device)
        if deeper:
            inputs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper}
        return args, inputs

    with model.get_decoder().register_forward_pre_hook(insert, with_kwargs=True):
        yield
