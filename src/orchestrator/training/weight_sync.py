"""Getting the trainer's weights onto the servers. The order of the steps is here, and the means is a transport's."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from orchestrator.servers.fleet import Fleet
from orchestrator.servers.server import Server
from orchestrator.servers.weights import WeightsId


class WeightUpdate:
    """One exported version, on its way to the servers. This base is for weights that they hold already."""

    def needs_pause(self, server: Server) -> bool:
        return False

    async def transfer(self, server: Server) -> None:
        """Put the weights where the server can read them, while it still generates."""

    async def load(self, server: Server) -> None:
        """Make them the ones that it generates with."""


class WeightTransport(Protocol):
    """A way for weights to travel."""

    def queue_export(self, weights: WeightsId) -> None:
        """Ask the trainer now for what `export` will wait for. Call only right after an optimizer step."""

    async def export(self, weights: WeightsId) -> WeightUpdate: ...

    async def prune(self, in_use: set[WeightsId]) -> None:
        """Let go of all other exports."""


@dataclass
class WeightSync:
    """Owns every change of the weights on the servers."""

    fleet: Fleet
    transport: WeightTransport
    handover: Callable[[], AbstractAsyncContextManager[None]] = nullcontext  # of a device that is shared
    check: Callable[[], Awaitable[float | None]] | None = None  # that the servers really hold the weights
    mismatch: float | None = None  # the gap in log-probability that it last found

    async def sync(self, weights: WeightsId) -> None:
        """Export, transfer, pause, load, label and resume. Does nothing if the servers hold these weights already.

        Generation stops only between pause and resume. A server that joins later takes the same steps by itself.
        """
        if weights == self.fleet.target:
            return
        update = await self.transport.export(weights)

        async def deliver(server: Server) -> None:
            await update.transfer(server)
            if update.needs_pause(server):
                await server.pause()
            await update.load(server)
            await server.write_label(weights)
            await server.resume()

        async with self.handover():
            await self.fleet.update(weights, deliver)
        await self.transport.prune({weights, *(each for server in self.fleet.servers for each in server.adapters)})
        if self.check:
            self.mismatch = await self.check()
