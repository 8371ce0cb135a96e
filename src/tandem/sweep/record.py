"""sweep.json: which runs a sweep's folder holds, what each was started with, and which have finished."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from orchestrator.checkpoint.history import has_training
from shared.config.paths import named_files
from shared.config.tables import differences
from shared.errors import InputError
from shared.runtime.files import write_text
from shared.runtime.layout import RunFolder
from tandem.sweep.grid import Point, Values, describe


class Entry(msgspec.Struct):
    """One run."""

    folder: str
    values: Values
    settings: dict[str, Any]
    files: dict[str, str]  # the hash of each file of data or code that its config names, as it was at first
    state: Literal["unfinished", "finished", "failed"] = "unfinished"
    error: str = ""


class Record(msgspec.Struct):
    """The runs of the last command's grid, and those of earlier grids that it leaves out."""

    runs: list[Entry] = []
    other_runs: list[Entry] = []
    metric: str | None = None
    minimize: bool = False

    @classmethod
    def read(cls, root: Path) -> Self:
        if not (path := RunFolder(root).sweep).exists():
            return cls()
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def write(self, root: Path) -> None:
        write_text(RunFolder(root).sweep, msgspec.json.format(msgspec.json.encode(self)).decode() + "\n")

    def take_grid(self, root: Path, args: Sequence[str], points: list[Point]) -> None:
        """Afterwards `runs` has an entry for each point. A run is known by its config, however that was spelt."""
        begun = [each for each in (*self.runs, *self.other_runs) if has_training(RunFolder(root / each.folder))]
        for entry in begun:
            if all(entry.settings != point.settings for point in points):
                _check_same_base(root, entry, args, list(points[0].values))
        self.runs, taken = [], {each.folder for each in begun}
        for point in points:
            if known := next((each for each in begun if each.settings == point.settings), None):
                known.values = point.values
                begun.remove(known)
            entry = known or Entry(_new_name(root, point.values, taken), point.values, point.settings, hashes_of(point))
            self.runs.append(entry)
            taken.add(entry.folder)
        self.other_runs = begun


def hashes_of(point: Point) -> dict[str, str]:
    return {str(path): _hash(path, path.stat().st_mtime_ns) for path in named_files(point.config) if path.is_file()}


@cache
def _hash(path: Path, modified: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _check_same_base(root: Path, entry: Entry, args: Sequence[str], swept: list[str]) -> None:
    """Today's base config with that run's values must give the config that it had."""
    newly_swept = tuple(f"{key}." for key in swept if key not in entry.values)
    changes = [
        f"{key}: {_shown(before)} -> {_shown(now)}"
        for key, before, now in differences(entry.settings, Point.of(args, entry.values).settings)
        if not f"{key}.".startswith(newly_swept)
    ]
    if changes:
        head = f"the config has changed since {describe(entry.values)} ran in {root}, so the runs would not compare:"
        advice = "Change it back, add the key to --over with both values, or choose another output_dir."
        raise InputError("\n  ".join([head, *changes]) + f"\n{advice}")


def _shown(value: Any) -> str:
    return "the default" if value is None else f"{json.dumps(value, ensure_ascii=False):.120}"


def _new_name(root: Path, values: Values, taken: set[str]) -> str:
    """As lr-1e-5_seed-0. It has no =, which Parquet's readers would take for a column."""
    parts = (f"{key.rpartition('.')[2]}-{text[-40:]}" for key, text in values.items())
    name = "_".join(re.sub(r"[^A-Za-z0-9_.+]+", "-", part).strip("-.") for part in parts)[:160] or "run"
    names = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(each for each in names if each not in taken and not has_training(RunFolder(root / each)))
