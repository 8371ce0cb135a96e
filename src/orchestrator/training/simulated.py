"""The trainer's verbs with no model: a step is a sleep, and so is a sync."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.servers.loader import Loader, WeightUpdate
from orchestrator.servers.weights import WeightsId
from shared.config import Config
from shared.errors import InputError
from shared.rpc.samples import Floats, Sample
from shared.rpc.wire import Metrics


@dataclass
class SimulatedTrainer:
    """Like the real trainer, it works on each group as it arrives."""

    config: Config
    step_seconds: float  # for a whole batch
    weights: WeightsId
    cost_of: Callable[[Sample], float] = lambda sample: 1.0  # relative to an average rollout
    min_step_seconds: float = 0.0  # also for a batch that is not whole
    _busy_seconds: float = 0.0

    async def forward_backward(self, samples: list[Sample], temperature: float, loss: str | None = None) -> None:
        await self._work(self.step_seconds * sum(map(self.cost_of, samples)) / self.config.rollouts_per_step)

    async def score(self, samples: list[Sample], temperature: float, *, reference: bool = False) -> list[Floats]:
        raise InputError("the algorithm scores samples, which needs a real trainer, but trainer.simulate is set")

    async def finish_gradient(self) -> None:
        await self._work(max(0.0, self.min_step_seconds - self._busy_seconds))

    async def optim_step(self, lr: float) -> Metrics:
        await self.finish_gradient()
        metrics = {"time/trainer": self._busy_seconds}
        self._busy_seconds = 0.0
        self.weights = replace(self.weights, version=self.weights.version + 1)
        return metrics

    def save_state(self, path: Path) -> Awaitable[object]:
        """The version is the checkpoint's step, and there is nothing else."""
        return asyncio.sleep(0)

    # It has neither weights nor a device.
    def queue_export(self) -> None: ...
    async def yield_device(self) -> None: ...
    async def keep_weights(self, *, is_final: bool = False) -> None: ...

    async def _work(self, seconds: float) -> None:
        self._busy_seconds += seconds
        await asyncio.sleep(seconds)


@dataclass
class SimulatedTransport(WeightUpdate):
    """It is its own update, in which nothing moves. The first sync, and a server that joins, take no time."""

    pause_seconds: float
    export_seconds: float = 0.0  # before the pause, while the servers go on

    async def export(self, weights: WeightsId) -> WeightUpdate:
        await asyncio.sleep(self.export_seconds if weights.version else 0)
        return self

    async def prune(self, in_use: set[WeightsId]) -> None:
        pass

    def needs_pause(self, loader: Loader) -> bool:
        return loader.usage.is_in_service

    async def transfer(self, loader: Loader) -> Path:
        return Path()

    async def load(self, loader: Loader, path: Path) -> None:
        if self.needs_pause(loader):
            await asyncio.sleep(self.pause_seconds)
