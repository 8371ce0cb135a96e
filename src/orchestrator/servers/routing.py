"""Which server gets the next rollouts, and how many may be in flight."""

import asyncio
import math

from orchestrator.servers.server import Server
from shared.config import Config
from shared.runtime.changes import Changes

ROLLOUTS_FOR_A_SERVER = 256


def max_inflight(config: Config, num_servers: int) -> int:
    return config.inference.max_inflight or ROLLOUTS_FOR_A_SERVER * num_servers


class Lease:
    """Room for `size` rollouts on one server."""

    def __init__(self, server: Server, size: int, changes: Changes) -> None:
        self.server, self.size, self._changes = server, size, changes
        self._is_held = True
        server.usage.add_load(size)

    def release(self) -> None:
        if self._is_held:
            self.server.usage.add_load(-self.size)
            self._is_held = False
            self._changes.announce()


class Router:
    """Picks the least loaded server among those with the newest weights."""

    def __init__(self, servers: list[Server], config: Config, changes: Changes) -> None:
        self._servers, self._changes = servers, changes
        self._max_inflight = max_inflight(config, len(servers))
        groups_for_a_version = config.groups_per_step * config.inference.sync_interval
        self._fair_share = math.ceil(groups_for_a_version / len(servers)) * config.group_size
        self._queue = asyncio.Lock()

    def least_loaded(self, size: int) -> Server | None:
        """The server for `size` more rollouts, if there is room. Those who wait in `lease` go first."""
        return None if self._queue.locked() else self._pick(size)

    async def lease(self, size: int) -> Lease:
        async with self._queue:
            while not (server := self._pick(size)):
                await self._changes.next()
        self._changes.announce()
        return Lease(server, size, self._changes)

    def _pick(self, size: int) -> Server | None:
        inflight = sum(server.usage.load for server in self._servers)
        if inflight and inflight + size > self._max_inflight:
            return None
        if not (versions := {server: server.weights.version for server in self._servers if server.weights}):
            return None
        # A server that is still on older weights must not keep work from one that is ahead.
        best = min(versions, key=lambda server: (-versions[server], server.usage.load))
        # Nor may the first one to end its reload take all the work that the new version opens up.
        reloading = [each.usage.load for each in versions if each.state.is_loading and versions[each] < versions[best]]
        return None if reloading and best.usage.load >= min(reloading) + self._fair_share else best
