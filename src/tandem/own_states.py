"""The states that a loop of the user's own saves: the trainer's files, with a checkpoint's manifest among them."""

import asyncio
from pathlib import Path

from orchestrator.checkpoint.manifest import Origin, has_manifest, model_changes, read_manifest, write_manifest
from orchestrator.training.client import TrainerClient
from shared.config import Config
from shared.errors import InputError, TrainerRefused
from shared.runtime.files import partial_of, publish, remove, writing
from shared.runtime.logs import log


async def save_state(config: Config, trainer: TrainerClient, path: Path) -> None:
    partial, weights = partial_of(path), trainer.weights
    try:
        await trainer.save_state(partial)
        with writing(path):
            await asyncio.to_thread(write_manifest, partial, weights.version, weights.attempt, _origin(config), config)
            await asyncio.to_thread(publish, partial, path)
    finally:
        remove(partial)


async def load_state(config: Config, trainer: TrainerClient, path: Path) -> None:
    """Another [model] whose tensors fit gets only a warning, since it may be the same one under another name."""
    if not path.exists():
        raise InputError(f"{path} holds no saved state")
    manifest = await asyncio.to_thread(read_manifest, path) if has_manifest(path) else None
    try:
        await trainer.load_state(path)
    except TrainerRefused as error:
        raise InputError(str(error)) from None
    for key, before, now in model_changes(manifest.origin, _origin(config)) if manifest else []:
        log.warning(f"{path} was saved with model.{key} = {before!r}, but the config has {now!r}")


def _origin(config: Config) -> Origin:
    return Origin.of(config.model_copy(update={"env": []}), {})
