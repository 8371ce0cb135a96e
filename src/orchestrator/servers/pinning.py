"""Keeping some servers on their weights for an evaluation, while training goes on with the others."""

from collections.abc import Callable
from typing import NoReturn

from orchestrator.servers.routing import Router
from orchestrator.servers.server import Server
from shared.config import Config
from shared.runtime.changes import Changes


class PinnedServersLost(Exception):
    """Every server that held the weights has failed."""


class PinnedServers:
    """The servers that take no updates at present, with a router of their own.

    One that is let go keeps `is_pinned` until the fleet has brought it up to date, so that neither router uses it.
    """

    def __init__(self, fleet: list[Server], config: Config, changes: Changes, on_release: Callable[[], None]) -> None:
        self.servers: list[Server] = []
        self.router = Router(fleet, config, changes, lambda server: server in self.servers)
        self._fleet, self._changes, self._on_release = fleet, changes, on_release

    def begin(self) -> bool:
        """Pin half of the servers that are in service. Returns False if that is none."""
        in_service = [server for server in self._fleet if server.weights and not server.is_pinned]
        in_service.sort(key=lambda server: server.capacity.occupancy)
        self.servers = in_service[: len(in_service) // 2]
        for server in self.servers:
            server.is_pinned = True
        return bool(self.servers)

    async def watch(self) -> NoReturn:
        """Unpin those that are done or have failed, but for one that works. Raises if none does."""
        while any(server.weights for server in self.servers):
            for server in [each for each in self.servers if not self.router.num_leases[each]]:
                has_other = any(each.weights for each in self.servers if each is not server)
                if not server.weights or (has_other and not self.router.has_waiters):
                    self.servers.remove(server)
                    self._on_release()
            await self._changes.next()
        raise PinnedServersLost

    def end(self) -> None:
        self.servers = []
        self._on_release()
