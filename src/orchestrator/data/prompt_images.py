"""A prompt's images, from its content parts and from `image_column`. In the messages, each becomes the text <image>."""

import base64
from contextlib import suppress
from typing import Any

from orchestrator.data.binary import PREFIX
from orchestrator.data.columns import BadRow, shown, unquoted
from orchestrator.data.image_files import ImageFiles
from orchestrator.data.messages import Messages
from shared.modeling.vision.files import MAX_BYTES, from_data_url, normalized

IMAGE_MARK = "<image>"  # as in verl's and LLaVA's data
MAX_IMAGES = 64

_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")


def split_images(messages: list[Any]) -> tuple[list[Any], list[Any]]:
    """The messages with a mark for each image part. If there is any: what each mark names, or None if nothing."""
    sources: list[Any] = []
    has_parts = False

    def marked(part: Any) -> Any:
        nonlocal has_parts
        if isinstance(part, dict) and part.get("type") in _PART_TYPES:
            sources.append(part if any(part.get(key) for key in _SOURCE_KEYS) else None)
            has_parts = True
            return IMAGE_MARK
        sources.extend([None] * str(part.get("text") if isinstance(part, dict) else part).count(IMAGE_MARK))
        return part

    def with_marks(message: Any) -> Any:
        if not (isinstance(message, dict) and (content := message.get("content"))):
            return message
        return message | {"content": list(map(marked, content)) if isinstance(content, list) else marked(content)}

    changed = [with_marks(unquoted(message)) for message in messages]
    return (changed, sources) if has_parts else (messages, [])


def with_images(
    messages: Messages, sources: list[Any], from_column: list[Any], files: ImageFiles
) -> tuple[Messages, tuple[bytes, ...]]:
    """The column fills the marks that name nothing. With no marks, its images go before the user's first words."""
    if not (sources or from_column):
        return messages, ()
    if not (num_marks := sum(message["content"].count(IMAGE_MARK) for message in messages)):
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        marked = messages[first] | {"content": IMAGE_MARK * len(from_column) + messages[first]["content"]}
        messages, num_marks = [*messages[:first], marked, *messages[first + 1 :]], len(from_column)
    sources = (sources + [None] * num_marks)[:num_marks]
    if (num_open := sources.count(None)) != len(from_column):
        raise BadRow(f"has a prompt with places for {num_open} images, but image_column gives {len(from_column)}")
    if num_marks > MAX_IMAGES:
        raise BadRow(f"has {num_marks} images, and the limit is {MAX_IMAGES}")
    rest = iter(from_column)
    given, images = zip(*(_load(next(rest) if source is None else source, files) for source in sources), strict=True)
    if sum(map(len, images)) <= MAX_BYTES:
        return messages, images
    if (total := sum(map(len, given))) <= MAX_BYTES:  # only encoding them again made them too large
        with suppress(ValueError):
            return messages, tuple(normalized(file, len(file) + (MAX_BYTES - total) // len(given)) for file in given)
    raise BadRow(f"has images that together are larger than the limit of {MAX_BYTES >> 20} MB")


def _load(source: Any, files: ImageFiles) -> tuple[bytes, bytes]:
    """The file as it is given, and normalized."""
    while isinstance(source, dict) and (key := next((key for key in _SOURCE_KEYS if source.get(key)), None)):
        source = source[key]
    name = f" {source[:200]!r}" if isinstance(source, str) and not source.startswith("data:") else ""
    try:
        return (file := _read(source, files)), normalized(file)
    except (OSError, ValueError) as error:
        raise BadRow(f"has an image{name} that cannot be used: {getattr(error, 'strerror', None) or error}") from None


def _read(source: Any, files: ImageFiles) -> bytes:
    if isinstance(source, dict) and len(source) == 1 and next(iter(source)).startswith(PREFIX):
        return base64.b64decode(*source.values())
    if not isinstance(source, str):
        raise ValueError(f"{shown(source)} is no path, data URL or bytes")
    if source.startswith("data:"):
        return from_data_url(source)
    with files.open(source) as file:
        return file.read(MAX_BYTES + 1)
