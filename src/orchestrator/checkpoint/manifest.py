"""A checkpoint's manifest: what it was made from, and how to tell that it is whole."""

import os
from pathlib import Path
from typing import Any

import msgspec

from shared.config import Config
from shared.config.tables import differences
from shared.errors import InputError

FORMAT = 1
_NAME = "manifest.json"


class BrokenCheckpoint(InputError):
    pass


class Origin(msgspec.Struct):
    """What the weights and the buffer were made from."""

    model: dict[str, Any]
    model_from_run: str | None  # a model folder's path from the run folder, so that the two can move together
    data: dict[str, str]  # each environment's fingerprint
    temperature: float  # of the buffer's rollouts
    is_simulated: bool = False  # then there are no weights

    @classmethod
    def of(cls, config: Config, data: dict[str, str]) -> "Origin":
        name = config.model.name
        relative = os.path.relpath(name, config.output_dir) if Path(name).is_absolute() else None
        adapter = {"rank", "alpha", "target_modules"}
        return cls(
            config.model.model_dump(mode="json", include={"name": True, "overrides": True, "lora": adapter}),
            relative,
            data,
            config.sampling.temperature,
            config.trainer.simulate is not None,
        )


class Manifest(msgspec.Struct):
    format: int
    step: int
    attempt: int
    origin: Origin
    files: dict[str, int]  # each file's size in bytes


class _AnyFormat(msgspec.Struct):
    format: int


def write_manifest(folder: Path, step: int, attempt: int, origin: Origin) -> None:
    files = {str(path.relative_to(folder)): path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()}
    text = msgspec.json.encode(Manifest(FORMAT, step, attempt, origin, files))
    (folder / _NAME).write_bytes(msgspec.json.format(text) + b"\n")


def read_manifest(folder: Path) -> Manifest:
    """Raises BrokenCheckpoint unless every file is there, at its full size."""
    try:
        text = (folder / _NAME).read_bytes()
        if (found := msgspec.json.decode(text, type=_AnyFormat).format) > FORMAT:
            raise InputError(f"{folder} has format {found}, and this Tandem reads up to {FORMAT}: upgrade Tandem")
        manifest = msgspec.json.decode(text, type=Manifest)
        for name, size in manifest.files.items():
            if (actual := (folder / name).stat().st_size) != size:
                raise BrokenCheckpoint(f"{folder} is broken: {name} has {actual} bytes instead of {size}")
    except (FileNotFoundError, msgspec.DecodeError) as error:
        raise BrokenCheckpoint(f"{folder} is broken: {error}") from None
    return manifest


def check_same_origin(saved: Origin, now: Origin, *, new_buffer: bool) -> None:
    if saved.is_simulated != now.is_simulated:
        kinds = ("simulated, so it has no weights", "real") if saved.is_simulated else ("real", "simulated")
        raise InputError(
            f"trainer.simulate: the checkpoint is of a run that was {kinds[0]}, and this run is {kinds[1]}. "
            "Choose another output_dir."
        )
    has_moved = saved.model_from_run is not None and saved.model_from_run == now.model_from_run
    for key, before, after in differences(saved.model, now.model):
        if not (key == "name" and has_moved):
            raise InputError(
                f"model.{key} is {after!r}, but the checkpoint was made with {before!r}. "
                "Set it back to resume, or start a new run with another output_dir."
            )
    for env, before, after in [] if new_buffer else differences(saved.data, now.data):
        change = "is new" if before is None else "is gone" if after is None else "has other data"
        raise InputError(
            f"env {env} {change} since the checkpoint. Put it back as it was, or add --buffer.from-scratch "
            "to keep the weights and optimizer and start a new buffer."
        )
