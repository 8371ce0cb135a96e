"""Weights that travel as files, on a disk that the trainer and the servers share."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from orchestrator.servers.server import Server
from orchestrator.servers.weights import WeightsId, WeightsKind
from orchestrator.training.client import TrainerClient
from orchestrator.training.weight_sync import WeightUpdate
from shared.config import Config
from shared.runtime.files import discard
from shared.runtime.layout import RunFolder, is_kept, steps_in


@dataclass
class _ModelFolder(WeightUpdate):
    path: Path

    def needs_pause(self, server: Server) -> bool:
        return True

    async def load(self, server: Server) -> None:
        await server.load_weights(self.path)


@dataclass
class _AdapterFolder(WeightUpdate):
    """It is loaded under a new name, so running requests finish on their own adapter and nothing has to pause."""

    path: Path
    weights: WeightsId

    async def load(self, server: Server) -> None:
        await server.load_adapter(self.weights, self.path)


def _update_from(path: Path, weights: WeightsId) -> WeightUpdate:
    return _AdapterFolder(path, weights) if weights.kind is WeightsKind.ADAPTER else _ModelFolder(path)


@dataclass
class FileTransport:
    """The trainer exports to weights/step_N in the run folder, and the servers read that."""

    config: Config
    trainer: TrainerClient

    def queue_export(self, weights: WeightsId) -> None:
        self.trainer.queue_export()

    async def export(self, weights: WeightsId) -> WeightUpdate:
        if not self.config.inference.urls and weights.version == weights.num_loads == 0:
            return WeightUpdate()  # servers of our own started with these
        return _update_from(await self.trainer.export(), weights)

    async def prune(self, in_use: set[WeightsId]) -> None:
        def discard_the_rest() -> None:
            for version, path in steps_in(RunFolder(self.config.output_dir).weights).items():
                if version not in versions and not is_kept(path):
                    discard(path)

        versions = {weights.version for weights in in_use}
        await asyncio.to_thread(discard_the_rest)


@dataclass
class SavedWeights:
    """The transport where there is no trainer: a folder that exists already, or else what the servers hold."""

    path: Path | None = None

    def queue_export(self, weights: WeightsId) -> None:
        pass

    async def export(self, weights: WeightsId) -> WeightUpdate:
        return _update_from(self.path, weights) if self.path else WeightUpdate()

    async def prune(self, in_use: set[WeightsId]) -> None:
        pass
