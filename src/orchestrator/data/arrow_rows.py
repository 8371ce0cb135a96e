"""Rows from Parquet and `datasets`, made like those from JSON Lines."""

from pathlib import Path
from typing import Any

import datasets

from orchestrator.data.binary import pack_image
from orchestrator.data.columns import Row
from orchestrator.data.files import MAX_ROW_BYTES
from orchestrator.data.image_files import ImageFiles


def undecoded(dataset: Any) -> Any:
    """With images and other media as their files' bytes. The decoded objects have no JSON form."""
    for name, feature in dataset.features.items():
        if getattr(inner := getattr(feature, "feature", feature), "decode", False) and _is_file(inner):
            raw = type(inner)(decode=False)
            dataset = dataset.cast_column(name, raw if inner is feature else datasets.List(raw))
    return dataset


def image_columns(features: Any) -> list[str]:
    return [name for name, each in features.items() if isinstance(getattr(each, "feature", each), datasets.Image)]


def tidied(row: Row, images: list[str], template_columns: set[str], files: ImageFiles) -> Row:
    """Arrow gives each object every field that any object of its column has, so the template gets no null fields."""
    changed = {name: _without_nulls(row[name]) for name in template_columns}
    return row | changed | {name: _packed(row[name], files) for name in images}


def _is_file(feature: Any) -> bool:
    return "bytes" in getattr(getattr(feature, "pa_type", None), "names", ())


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _packed(image: Any, files: ImageFiles) -> Any:
    """A path is from the working directory, as `datasets` takes it, or else from the data's folder."""
    if isinstance(image, list):
        return [_packed(each, files) for each in image]
    if not image or image["bytes"]:
        return image and pack_image(image["bytes"])
    name = image["path"] or ""
    with files.open(str(Path(name).absolute()) if Path(name).is_file() else name) as file:
        return pack_image(file.read(MAX_ROW_BYTES))  # packed, that much is over the limit
