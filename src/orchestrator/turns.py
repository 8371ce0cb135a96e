"""Who has the device. With a device each, trainer and servers never wait for it; with one, they take turns."""

from orchestrator.fleet import Fleet
from orchestrator.server import Weights
from orchestrator.trainer_client import TrainerClient
from shared.wire import Sample


class SeparateDevices:
    def __init__(self, trainer: TrainerClient, fleet: Fleet, temperature: float) -> None:
        self._trainer, self._fleet, self._temperature = trainer, fleet, temperature

    async def feed(self, samples: list[Sample]) -> None:
        """Have these in the pending gradient by the end of the next `for_update`."""
        await self._trainer.forward_backward(samples, self._temperature)

    async def for_model(self) -> None:
        """Make the trainer ready to score or export."""

    async def for_update(self) -> None:
        """Make the trainer ready for `optim_step`."""

    async def for_servers(self, weights: Weights | None = None) -> None:
        """Let the servers generate, with new weights if there are any."""
        if weights:
            await self._fleet.install(weights)


class SharedDevice(SeparateDevices):
    """Starts with the trainer offloaded. The order of each hand-over keeps the peak of memory low."""

    def __init__(self, trainer: TrainerClient, fleet: Fleet, temperature: float) -> None:
        super().__init__(trainer, fleet, temperature)
        self._batch: list[Sample] = []
        self._is_trainers_turn = False

    async def feed(self, samples: list[Sample]) -> None:
        self._batch += samples

    async def for_model(self) -> None:
        if not self._is_trainers_turn:
            await self._fleet.sleep()
            await self._trainer.place(model=True, optimizer=False)
            self._is_trainers_turn = True

    async def for_update(self) -> None:
        await self.for_model()
        batch, self._batch = self._batch, []
        await super().feed(batch)
        await self._trainer.place(model=True, optimizer=True)

    async def for_servers(self, weights: Weights | None = None) -> None:
        if not self._is_trainers_turn:
            return await super().for_servers(weights)
        await self._trainer.place(model=True, optimizer=False)
        await self._fleet.wake("weights")
        await super().for_servers(weights)
        await self._trainer.place(model=False, optimizer=False)
        await self._fleet.wake("kv_cache")
        self._is_trainers_turn = False
        await self._fleet.settle()  # servers that are not in service join only now
