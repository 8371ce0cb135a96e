"""From text to token ids. This is the only place where text is tokenized."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from orchestrator.data.columns import BadRow
from orchestrator.rollouts.generation import ImagePrompt, TokenPrompt
from shared.config import ModelConfig
from shared.config.model_files import has_file, read_model_json
from shared.errors import InputError
from shared.modeling.architecture import load_architecture
from shared.modeling.tokenizer import load_tokenizer, stop_token_ids
from shared.modeling.vision.layout import FAMILIES, ImageLayout

# Put inside the spelling of a control token. Text is tokenized on either side of it, so that token cannot form.
_BREAK = "tandemBreak7f3a"
_MAX_CHARACTERS_IN_A_TOKEN = 256
_PROCESSOR_TEMPLATE = "chat_template.json"


class Tokenizer:
    """The model's tokenizer, with the tokens that end a reply."""

    def __init__(self, model: ModelConfig) -> None:
        self._model_type = load_architecture(model).model_type
        self.takes_images = self._model_type in FAMILIES
        try:
            self.own: Any = load_tokenizer(model.name)
        except (OSError, ValueError) as error:
            raise InputError(f"model.name: cannot load the tokenizer of {model.name}: {error}") from None
        if self.takes_images and has_file(model.name, _PROCESSOR_TEMPLATE):  # the tokenizer's own may know no images
            self.own.chat_template = (read_model_json(model.name, _PROCESSOR_TEMPLATE) or {})["chat_template"]
        self.stop_token_ids = tuple(stop_token_ids(model, self.own))
        self.stop_texts = [str(self.own.decode([token])) for token in self.stop_token_ids]
        self.end_text = self.own.eos_token or "".join(self.stop_texts[:1])
        self.model = model

    def encode(self, texts: list[str], *, with_bos: bool = False) -> list[list[int]]:
        """Text that cannot possibly fit is cut first, and still does not fit."""
        pieces = [text[: _MAX_CHARACTERS_IN_A_TOKEN * self.model.seq_len].split(_BREAK) for text in texts]
        encoded = self._encode([first for first, *_ in pieces], with_bos)
        for ids, (_, *rest) in zip(encoded, pieces, strict=True):
            if with_bos and ids[:2] == [self.own.bos_token_id] * 2:  # the text spells its own
                del ids[0]
            if rest:  # after a newline, since some tokenizers put a space before any text that they are given
                [anchor, *others] = self._encode(["\n", *(f"\n{piece}" for piece in rest)], False)
                for piece, after in zip(rest, others, strict=True):
                    ids += after[len(anchor) :] if after[: len(anchor)] == anchor else self._encode([piece], False)[0]
        return encoded

    def encode_rest(self, text: str) -> list[int]:
        """For text that follows other text."""
        return self.encode([_BREAK + text])[0]

    def with_images(self, ids: list[int], images: tuple[bytes, ...]) -> list[int]:
        """Each image's placeholder becomes as many tokens as the model makes of that image."""
        if not images:
            return ids
        self.require_sight()
        if (count := ids.count(self._layout.placeholder)) != len(images):
            raise BadRow(f"has {len(images)} images, but its text has {count} of the model's tokens for an image")
        try:
            return self._layout.expand(ids, images)
        except ValueError as error:
            raise BadRow(f"has an image that the model cannot take: {error}") from None

    def require_sight(self) -> None:
        if not self.takes_images:
            raise BadRow(
                f"has an image, but {self.model.name} is of the type {self._model_type}, and Tandem shows images only "
                f"to {', '.join(FAMILIES)}"
            )

    def check_image(self, file: bytes) -> None:
        """Raises BadRow if the model cannot take it. The first call loads the image processor, which takes a while."""
        self.require_sight()
        self.with_images([self._layout.placeholder], (file,))

    def with_placeholders(self, ids: list[int], images: tuple[bytes, ...]) -> list[int]:
        """The reverse of `with_images`."""
        return self._layout.collapse(ids, images) if images else ids

    def can_add_images(self, ids: list[int], images: tuple[bytes, ...]) -> bool:
        """Not after the model has written its token for an image, since the next image would go there."""
        return self.with_placeholders(ids, images).count(self._layout.placeholder) == len(images)

    @cached_property
    def escape_placeholder(self) -> "Escaper":
        return Escaper([self.own.convert_ids_to_tokens(self._layout.placeholder)])

    def for_server(self, ids: list[int], images: tuple[bytes, ...]) -> TokenPrompt:
        """`ids` begin with those from `with_images`."""
        return ImagePrompt(ids, self.with_placeholders(ids, images), images) if images else ids

    @cached_property
    def _layout(self) -> ImageLayout:
        return ImageLayout(self.model, self.own)

    def _encode(self, texts: list[str], with_bos: bool) -> list[list[int]]:
        if self._backend:
            return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=with_bos)]
        ids: list[list[int]] = self.own(texts, add_special_tokens=with_bos, return_attention_mask=False)["input_ids"]
        return ids

    @cached_property
    def _backend(self) -> Any:
        """Through transformers it would also find each token's place in the text, which takes a quarter longer."""
        self.own("")  # this turns off any padding and truncation that its file asks for
        return getattr(self.own, "backend_tokenizer", None)


class Escaper:
    """Keeps the spellings of some control tokens from becoming those tokens."""

    def __init__(self, tokens: Iterable[str]) -> None:
        spellings = sorted(token for token in tokens if len(token.strip()) > 1)
        self._pattern = re.compile(f"(?=(?:{'|'.join(map(re.escape, spellings)) or '(?!)'}))(.)", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        """A copy of text, or of lists and objects of text, for `Tokenizer.encode` and `as_written`."""
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self(each) for each in value]
        return self._pattern.sub(rf"\1{_BREAK}", value) if isinstance(value, str) else value


def as_written(text: str) -> str:
    return text.replace(_BREAK, "")
