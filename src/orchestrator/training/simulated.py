"""The trainer's verbs with no model: a step is a sleep, and so is a sync."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.servers.fleet import Fleet
from orchestrator.servers.server import Weights
from shared.config import Config
from shared.rpc.wire import Metrics, Sample


@dataclass
class SimulatedTrainer:
    fleet: Fleet
    attempt: str
    seconds_for: Callable[[list[Sample]], float]  # to compute their gradient
    min_step_seconds: float
    sync_seconds: float  # for which the servers are paused
    export_seconds: float = 0.0  # before that, while they go on
    version: int = 0
    _busy_seconds: float = 0.0

    @classmethod
    def of(cls, config: Config, fleet: Fleet, attempt: str, version: int) -> Self:
        """Like the real one, it works on each group as it arrives. The sleeps of a step add up to `step_seconds`."""
        own = config.trainer.simulate
        assert own
        each = own.step_seconds / config.rollouts_per_step
        return cls(fleet, attempt, lambda samples: each * len(samples), own.step_seconds, own.sync_seconds, 0, version)

    async def forward_backward(self, samples: list[Sample], temperature: float) -> None:
        await self._work(self.seconds_for(samples))

    async def finish_gradient(self) -> None:
        await self._work(max(0.0, self.min_step_seconds - self._busy_seconds))

    async def optim_step(self, lr: float) -> Metrics:
        await self.finish_gradient()
        metrics, self._busy_seconds = {"time/trainer": self._busy_seconds}, 0.0
        self.version += 1
        return metrics

    async def save_weights_for_sampler(self) -> None:
        if (held := self.fleet.target) is None or held.version != self.version:
            await asyncio.sleep(self.export_seconds if held else 0)
            label = f"simulated-{self.attempt}-v{self.version}"
            await self.fleet.install(Weights(self.version, label, None, simulated_seconds=self.sync_seconds))

    async def yield_device(self) -> None:
        pass

    def save_state(self, path: Path) -> Awaitable[object]:
        """The version is the checkpoint's step, and there is nothing else."""
        return asyncio.sleep(0)

    async def keep_weights(self, *, is_final: bool = False) -> Path | None:
        return None

    async def _work(self, seconds: float) -> None:
        self._busy_seconds += seconds
        await asyncio.sleep(seconds)
