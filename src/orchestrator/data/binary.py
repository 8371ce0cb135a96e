"""Bytes and images in JSON, on their way from a row to the user's code."""

import base64
import io
from typing import Any

PREFIX = "$tandem."
_BYTES, _IMAGE = f"{PREFIX}bytes", f"{PREFIX}image"


def pack_bytes(data: bytes) -> dict[str, str]:
    return {_BYTES: base64.b64encode(data).decode()}


def pack_image(file: bytes) -> dict[str, str]:
    return {_IMAGE: base64.b64encode(file).decode()}


def is_packed_image(value: Any) -> bool:
    return isinstance(value, dict) and _IMAGE in value


def unpack(value: dict[str, Any]) -> Any:
    """An `object_hook` for `json.loads`."""
    if _IMAGE in value:
        from PIL import Image, ImageOps

        return ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(value[_IMAGE]))))  # as `datasets` does
    return base64.b64decode(value[_BYTES]) if _BYTES in value else value
