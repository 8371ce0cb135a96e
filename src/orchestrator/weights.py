"""`save_weights_for_sampler`, the only way that weights reach the servers, and the folders that it leaves."""

import asyncio
from pathlib import Path

from orchestrator.fleet import Fleet
from orchestrator.server import Weights
from orchestrator.trainer_client import TrainerClient
from shared.files import discard, sync
from shared.layout import KEEP_MARK, RunFolder, is_kept, steps_in


class WeightSync:
    def __init__(self, trainer: TrainerClient, fleet: Fleet, run: RunFolder, attempt: str, own_servers: bool) -> None:
        self._trainer, self._fleet, self._run = trainer, fleet, run
        self._attempt, self._own_servers = attempt, own_servers

    async def save_weights_for_sampler(self) -> None:
        """Generation goes on during the export. Does nothing if the servers hold the trainer's weights already."""
        version, num_loads = self._trainer.version, self._trainer.num_loads
        label = f"{self._attempt}.{num_loads}-v{version}"
        if self._fleet.target and self._fleet.target.label == label:
            return
        if self._own_servers and version == num_loads == 0:
            await self._fleet.install(Weights(version, label, None))
            return
        await self._fleet.install(Weights(version, label, await self._export()))
        await asyncio.to_thread(self._prune, version)

    async def keep(self) -> Path:
        """Have the trainer's weights stay under weights/ for good."""
        target = self._fleet.target
        path = target.path if target and target.path and target.version == self._trainer.version else None
        path = path or await self._export()
        await asyncio.to_thread(_mark_kept, path)
        return path

    async def _export(self) -> Path:
        path = self._run.weights_at(self._trainer.version)
        if not is_kept(path):  # a resume has moved aside the kept weights of any other history
            await self._trainer.export_weights(path)
        return path

    def _prune(self, current: int) -> None:
        for version, path in steps_in(self._run.weights).items():
            if version != current and not is_kept(path):
                discard(path)


def _mark_kept(folder: Path) -> None:
    for path in folder.rglob("*"):
        sync(path)
    (folder / KEEP_MARK).touch()
    sync(folder)
