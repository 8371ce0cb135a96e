"""The tokens that stand for an image in a prompt. This needs no torch, so the orchestrator knows a prompt's length."""

import json
from collections.abc import Sequence
from typing import Any

from shared.config import ModelConfig
from shared.errors import InputError
from shared.modeling.architecture import load_architecture
from shared.modeling.vision.files import size_of

# By model type. In all of these an image's tokens attend causally, as a prefix tree needs.
_TILED = ("idefics3", "smolvlm")
FAMILIES = (*_TILED, "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_PIXEL_LIMITS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # Qwen-VL has two names for each


def load_image_processor(model: ModelConfig) -> Any:
    """The one built on Pillow, so that the pixels do not depend on whether torchvision is installed."""
    from transformers import AutoImageProcessor

    settings: dict[str, Any] = model.image_args
    try:
        known = AutoImageProcessor.from_pretrained(model.name, backend="pil").valid_kwargs.__annotations__
        if unknown := set(model.image_args) - set(known):
            raise InputError(f"model.image_args.{min(unknown)}: the image processor has only {', '.join(known)}")
        if "max_pixels" in known:
            settings = _with_size_as_pixel_limits(settings)
        return AutoImageProcessor.from_pretrained(model.name, backend="pil", **settings)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: cannot load the image processor of {model.name}: {error}") from None


def with_image_args(files: dict[str, Any], model: ModelConfig) -> dict[str, Any]:
    """The processor's JSON files for an export, which then makes the same tokens of an image as training did."""
    if not model.image_args:
        return files
    settings = json.loads(load_image_processor(model).to_json_string())
    if "max_pixels" in settings or "min_pixels" in settings:  # they would win over `size`
        settings |= {name: settings["size"][edge] for edge, name in _PIXEL_LIMITS.items()}
    files = files | {"preprocessor_config.json": settings}
    if "image_processor" in files.get("processor_config.json", {}):  # it would win over the other file
        files["processor_config.json"] = files["processor_config.json"] | {"image_processor": settings}
    return files


def _with_size_as_pixel_limits(settings: dict[str, Any]) -> dict[str, Any]:
    """vLLM lets `size` override the `max_pixels` of the model's file. transformers would let the file win."""
    size = settings.get("size", {})
    if not isinstance(size, dict) or size.keys() - _PIXEL_LIMITS.keys():
        raise InputError(f"model.image_args.size should be a table of {' or '.join(_PIXEL_LIMITS)}, in pixels of area")
    limits = {_PIXEL_LIMITS[edge]: pixels for edge, pixels in size.items()}
    return limits | {name: value for name, value in settings.items() if name != "size"}


class ImageLayout:
    """A chat template writes one placeholder for an image. The model takes one for each of the image's features."""

    def __init__(self, model: ModelConfig, tokenizer: Any) -> None:
        self._architecture: Any = load_architecture(model)
        self._processor, self._tokenizer = load_image_processor(model), tokenizer
        self.placeholder = int(self._architecture.image_token_id)

    def expand(self, ids: list[int], images: Sequence[bytes]) -> list[int]:
        """Raises ValueError if the placeholders are too few. Any beyond the images are the model's words, and stay."""
        return _replaced(ids, [([self.placeholder], self._tokens_of(image)) for image in images])

    def collapse(self, ids: list[int], images: Sequence[bytes]) -> list[int]:
        return _replaced(ids, [(self._tokens_of(image), [self.placeholder]) for image in images])

    def _tokens_of(self, image: bytes) -> list[int]:
        width, height = size_of(image)
        patches = self._processor.get_number_of_image_patches(height, width, {})
        if self._architecture.model_type not in _TILED:
            return [self.placeholder] * int(patches // self._processor.merge_size**2)
        _, num_rows, num_columns = patches
        pixels_in_a_token = self._architecture.vision_config.patch_size * self._architecture.scale_factor
        side = self._processor.max_image_size["longest_edge"] // pixels_in_a_token
        tile = self._tokenizer.convert_ids_to_tokens(self.placeholder) * side**2
        rows = [
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(num_columns)) + "\n"
            for row in range(num_rows)
        ]
        text = "".join(rows) + "\n" * bool(rows) + f"{_AROUND}{_WHOLE}{tile}{_AROUND}"
        return list(self._tokenizer.encode(text, add_special_tokens=False))


def _replaced(ids: list[int], changes: list[tuple[list[int], list[int]]]) -> list[int]:
    """Each change is made once, after the one before it."""
    done, start = [], 0
    for old, new in changes:
        try:
            place = ids.index(old[0], start)
            while ids[place : place + len(old)] != old:
                place = ids.index(old[0], place + 1)
        except ValueError:
            raise ValueError(f"the prompt has no place for each of its {len(changes)} images") from None
        done += ids[start:place] + new
        start = place + len(old)
    return done + ids[start:]
