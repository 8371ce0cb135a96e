"""The trainer's verbs as a training loop sees them, with the turns on a shared device and the weights' way hidden."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from orchestrator.servers.fleet import Fleet
from orchestrator.servers.preflight import ON_PUBLISHED
from orchestrator.servers.server import Weights
from orchestrator.training.colocation import Turns
from orchestrator.training.connection import TrainerConnection
from orchestrator.training.logprob_check import LogprobCheck
from shared.config import Config
from shared.rpc.wire import ForwardBackward, Metrics, Sample
from shared.runtime.files import discard, sync
from shared.runtime.layout import KEEP_MARK, RunFolder, is_kept, steps_in


class Trainer(Protocol):
    """What the loop needs, of the real trainer or the simulated one."""

    @property
    def version(self) -> int: ...
    async def forward_backward(self, samples: list[Sample], temperature: float) -> None: ...
    async def finish_gradient(self) -> None: ...
    async def optim_step(self, lr: float) -> Metrics: ...
    async def save_weights_for_sampler(self) -> None: ...
    async def yield_device(self) -> None: ...
    def save_state(self, path: Path) -> Awaitable[object]: ...
    async def keep_weights(self, *, is_final: bool = False) -> Path | None: ...


@dataclass
class TrainerClient:
    config: Config
    link: TrainerConnection
    fleet: Fleet
    turns: Turns
    agreement: LogprobCheck
    attempt: str  # names this start of this run

    @property
    def version(self) -> int:
        return self.link.version

    async def forward_backward(self, samples: list[Sample], temperature: float, loss: str | None = None) -> None:
        await self.turns.feed(ForwardBackward(samples, temperature, loss))

    async def finish_gradient(self) -> None:
        """The part of `optim_step` that can be long, and can be interrupted."""
        await self.turns.for_update()

    async def optim_step(self, lr: float) -> Metrics:
        await self.finish_gradient()
        return await self.link.optim_step(lr)

    async def yield_device(self) -> None:
        """Let servers that share the trainer's device go on, with the weights that they have."""
        await self.turns.for_servers()

    async def save_weights_for_sampler(self) -> None:
        """Generation goes on during the export. Does nothing if the servers hold the trainer's weights already."""
        if self.fleet.target and self.fleet.target.label == self._label:
            return
        is_held_from_start = not self.config.inference.urls and self.version == self.link.num_loads == 0
        path = None if is_held_from_start else await self._export()
        await self.turns.for_servers(Weights(self.version, self._label, path))
        needed = {path, *(adapter.path for server in self.fleet.servers for adapter in server.adapters)}
        await asyncio.to_thread(self._prune, needed)
        await self.agreement.after_sync()

    def save_state(self, path: Path) -> Awaitable[object]:
        """The state as of this call. Training can go on while it is written."""
        return self.link.save_state(path)

    async def load_state(self, path: Path) -> None:
        await self.link.load_state(path)
        self.turns.discard_batch()

    async def save_model(self, path: Path) -> None:
        await self.turns.for_model()
        await self.link.export_weights(path)
        await self._finish_model(path, is_final=True)

    async def keep_weights(self, *, is_final: bool = False) -> Path | None:
        """Have the trainer's weights stay under weights/ for good."""
        target = self.fleet.target
        path = (target.path if target and target.label == self._label else None) or await self._export()
        await self._finish_model(path, is_final=is_final)
        return path

    async def _finish_model(self, path: Path, *, is_final: bool) -> None:
        lora = self.config.model.lora
        await self.turns.for_servers()
        await asyncio.to_thread(_mark_kept, path)
        if is_final and lora and lora.merge and not (path / "merged").exists():
            await self.link.merge_adapter(path)

    @property
    def _label(self) -> str:
        kind = ON_PUBLISHED if self.config.model.lora else ""
        return f"{kind}{self.attempt}.{self.link.num_loads}-v{self.version}"

    async def _export(self) -> Path:
        path = RunFolder(self.config.output_dir).weights_at(self.version)
        if not is_kept(path):  # a resume has moved aside the kept weights of any other history
            await self.turns.for_model()
            await self.link.export_weights(path)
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
