"""Which server gets the next rollouts, and how many may be in flight."""

import asyncio
import math
from collections.abc import Callable

from orchestrator.servers.server import Server
from orchestrator.servers.state import ServerState
from shared.config import Config
from shared.runtime.changes import Changes

ROLLOUTS_FOR_A_SERVER = 256


def max_inflight(config: Config, num_servers: int) -> int:
    return config.inference.max_inflight or ROLLOUTS_FOR_A_SERVER * num_servers


class Lease:
    """Room for `size` rollouts on one server."""

    def __init__(self, server: Server, size: int, changes: Changes, *, is_alone: bool = False) -> None:
        self.server, self.size, self._changes = server, size, changes
        self._is_held = True
        server.is_reserved = is_alone
        server.usage.add_load(size)

    def release(self, _: object = None) -> None:
        if self._is_held:
            self.server.usage.add_load(-self.size)
            self._is_held = self.server.is_reserved = False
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

    async def lease(self, size: int, *, among: Callable[[], list[Server]] | None = None, alone: bool = False) -> Lease:
        """With `alone`, it waits for one `among` those that has no other work, and keeps all other work off it."""
        try:
            async with self._queue:
                while not (server := self._pick_among(among(), alone) if among else self._pick(size)):
                    await self._changes.next()
        finally:
            self._changes.announce()
        return Lease(server, size, self._changes, is_alone=alone)

    def _pick_among(self, servers: list[Server], alone: bool) -> Server | None:
        """For a group that is admitted already, so not one that is still on its way to the group's version."""
        ready = [each for each in servers if each.state is ServerState.SERVING and not each.is_reserved]
        best = min(ready, key=lambda server: server.usage.load, default=None)
        return None if best and alone and best.usage.load else best

    def _pick(self, size: int) -> Server | None:
        inflight = sum(server.usage.load for server in self._servers)
        if inflight and inflight + size > self._max_inflight:
            return None
        versions = {each: each.weights.version for each in self._servers if each.weights and not each.is_reserved}
        if not versions:
            return None
        # A server that is still on older weights must not keep work from one that is ahead.
        best = min(versions, key=lambda server: (-versions[server], server.usage.load))
        # Nor may the first one to end its reload take all the work that the new version opens up.
        reloading = [each.usage.load for each in versions if each.state.is_loading and versions[each] < versions[best]]
        return None if reloading and best.usage.load >= min(reloading) + self._fair_share else best
