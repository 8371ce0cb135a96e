"""`save_weights_for_sampler`, the only way that weights reach the servers, and the folders that it leaves."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from orchestrator.agreement import Agreement
from orchestrator.fleet import Fleet
from orchestrator.preflight import LORA_PREFIX
from orchestrator.server import Weights
from orchestrator.trainer_client import TrainerClient
from orchestrator.turns import SeparateDevices
from shared.config import Config
from shared.files import discard, sync
from shared.layout import KEEP_MARK, RunFolder, is_kept, steps_in


@dataclass
class WeightSync:
    config: Config
    trainer: TrainerClient
    fleet: Fleet
    turns: SeparateDevices
    agreement: Agreement
    attempt: str  # names this start of this run

    async def after_step(self) -> None:
        """Sync if `inference.sync_interval` says so. Either way, the servers go on."""
        target = self.fleet.target
        if target is None or self.trainer.version - target.version >= self.config.inference.sync_interval:
            await self.save_weights_for_sampler()
        await self.turns.for_servers()

    async def save_weights_for_sampler(self) -> None:
        """Generation goes on during the export. Does nothing if the servers hold the trainer's weights already."""
        if self.fleet.target and self.fleet.target.label == self._label:
            return
        is_held_from_start = not self.config.inference.urls and self.trainer.version == self.trainer.num_loads == 0
        path = None if is_held_from_start else await self._export()
        await self.turns.for_servers(Weights(self.trainer.version, self._label, path))
        needed = {path, *(adapter.path for server in self.fleet.servers for adapter in server.adapters)}
        await asyncio.to_thread(self._prune, needed)
        await self.agreement.after_sync()

    async def keep(self, *, is_final: bool = False) -> Path:
        """Have the trainer's weights stay under weights/ for good."""
        target, lora = self.fleet.target, self.config.model.lora
        path = (target.path if target and target.label == self._label else None) or await self._export()
        await self.turns.for_servers()
        await asyncio.to_thread(_mark_kept, path)
        if is_final and lora and lora.merge and not (path / "merged").exists():
            await self.trainer.merge_adapter(path)
        return path

    @property
    def _label(self) -> str:
        kind = LORA_PREFIX if self.config.model.lora else ""
        return f"{kind}{self.attempt}.{self.trainer.num_loads}-v{self.trainer.version}"

    async def _export(self) -> Path:
        path = RunFolder(self.config.output_dir).weights_at(self.trainer.version)
        if not is_kept(path):  # a resume has moved aside the kept weights of any other history
            await self.turns.for_model()
            await self.trainer.export_weights(path)
        return path

    def _prune(self, needed: set[Path | None]) -> None:
        for path in steps_in(RunFolder(self.config.output_dir).weights).values():
            if path not in needed and not is_kept(path):
                discard(path)


def _mark_kept(folder: Path) -> None:
    for path in folder.rglob("*"):
        sync(path)
    (folder / KEEP_MARK).touch()
    sync(folder)
