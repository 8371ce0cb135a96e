"""The pictures of a diffusion run's report, small enough to lie in the page itself."""

import base64
import io
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from orchestrator.monitor.image_log import Picture, read_index
from shared.runtime.layout import RunFolder, steps_in

T = TypeVar("T")

MAX_STEPS, MAX_SEEDS, NUM_EXTREMES, MAX_SIDE = 8, 12, 4, 256


def evaluation_grid(run: RunFolder) -> dict[str, Any] | None:
    """A row for each of some prompts and seeds, and a column for each of some steps."""
    folders = dict(_spread(list(steps_in(run.eval_images).items()), MAX_STEPS))
    indexes = {step: {each.file: each for each in read_index(folder)} for step, folder in folders.items()}
    if not any(indexes.values()):
        return None
    rows = []
    for row in _spread(list(next(filter(None, reversed(indexes.values()))).values()), MAX_SEEDS):
        found = {step: index.get(row.file) for step, index in indexes.items()}
        # A resume may have other held-out data.
        cells = [
            _shown(folders[step], each) if each and each.prompt == row.prompt else None for step, each in found.items()
        ]
        rows.append({"picture": row, "cells": cells})
    return {"steps": list(folders), "rows": rows}


def extremes(run: RunFolder) -> list[dict[str, Any]]:
    """The best and the worst samples of the first step and of the last."""
    sections = []
    for step, folder in _spread(list(steps_in(run.train_images).items()), 2):
        ranked = sorted(
            (each for each in read_index(folder) if each.reward is not None), key=lambda each: each.reward or 0
        )
        ends = {"best": ranked[::-1][:NUM_EXTREMES], "worst": ranked[:NUM_EXTREMES]}
        sections.append({"step": step} | {end: [_shown(folder, each) for each in own] for end, own in ends.items()})
    return sections


def _spread(items: list[T], count: int) -> list[T]:
    """At most `count` of them, evenly from the first to the last."""
    places = {round(place * (len(items) - 1) / (count - 1)) for place in range(count)}
    return [item for place, item in enumerate(items) if place in places]


def _shown(folder: Path, picture: Picture) -> dict[str, Any] | None:
    try:
        with Image.open(folder / Path(picture.file).name) as image:
            kind = "png" if max(image.size) <= MAX_SIDE // 2 else "jpeg"
            image.thumbnail((MAX_SIDE, MAX_SIDE))
            image.convert("RGB").save(file := io.BytesIO(), kind, quality=90)
    except OSError:  # a live run has thinned it out
        return None
    return {"source": f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}", "picture": picture}
