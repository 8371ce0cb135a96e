"""Which server gets the next rollouts, when there is room for them, and which servers are kept for an evaluation."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

from orchestrator.servers.engine import Settings
from orchestrator.servers.server import Server, ServerState
from shared.runtime.tasks import Changes, together

T = TypeVar("T")

STRAGGLER_WEIGHT = 2  # how many times a rollout counts on a server that has a group of the oldest batch

_lease_in_use: ContextVar["Lease | None"] = ContextVar("lease_in_use", default=None)


class Lease:
    """Room for `size` rollouts on one server."""

    def __init__(self, router: "Router", server: Server, size: int, *, is_alone: bool = False) -> None:
        self.router, self.server, self.size = router, server, size
        self._num_left = size
        if is_alone:
            router.reserved.add(server)
        server.usage.add_load(size)
        router.num_leases[server] += 1

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside the block, `play_episodes` frees its places one by one."""
        token = _lease_in_use.set(self)
        try:
            yield
        finally:
            _lease_in_use.reset(token)

    def free_one(self) -> None:
        """The last place stays until `release`."""
        if self._num_left > 1:
            self._free(1)

    def release(self, _: object = None) -> None:
        if self._num_left:
            self.router.reserved.discard(self.server)
            self.router.num_leases[self.server] -= 1
            self._free(self._num_left)

    def _free(self, count: int) -> None:
        self._num_left -= count
        self.server.usage.add_load(-count)
        self.router.changes.announce()


async def play_episodes(episodes: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run a group's episodes side by side. Each that ends makes room for another rollout."""

    async def play(episode: Coroutine[Any, Any, T]) -> T:
        result = await episode
        if lease := _lease_in_use.get():
            lease.free_one()
        return result

    return await together(map(play, episodes))


class Router:
    """Picks the least loaded of its servers among those with the newest weights."""

    def __init__(
        self,
        fleet: list[Server],
        settings: Settings,
        changes: Changes,
        reserved: set[Server],
        is_own: Callable[[Server], bool],
    ) -> None:
        self.changes = changes
        self.reserved = reserved  # the servers on which a group runs alone, whichever of the fleet's routers sent it
        self.num_leases: Counter[Server] = Counter()
        self.fleet, self._is_own = fleet, is_own
        self._max_inflight = settings.inference.max_inflight
        self._groups_per_step, self._inference = settings.groups_per_step, settings.inference
        self._group_size = settings.group_size
        self._queue = asyncio.Lock()

    @property
    def servers(self) -> list[Server]:
        return list(filter(self._is_own, self.fleet))

    @property
    def has_waiters(self) -> bool:
        return self._queue.locked()

    def has_room(self, server: Server, size: int) -> bool:
        return self._is_within_its_limit(server, size) and self._is_within_the_cap(size)

    def least_loaded(self, size: int) -> Server | None:
        """The server for `size` more rollouts, if there is room. Those who wait in `lease` go first."""
        return None if self.has_waiters else self._pick(size)

    async def lease(self, size: int, *, among: Callable[[], list[Server]] | None = None, alone: bool = False) -> Lease:
        """Wait for room, on a server of `among` if given. With `alone`, wait for an idle one, and reserve it."""
        try:
            async with self._queue:
                while not (server := self._pick_among(among(), alone) if among else self._pick(size)):
                    await self.changes.next()
        finally:
            self.changes.announce()
        return Lease(self, server, size, is_alone=alone)

    def _pick_among(self, servers: list[Server], alone: bool) -> Server | None:
        """For a group that has its version already. It skips a server that is updating, and may be behind that."""
        ready = [each for each in servers if each.state is ServerState.SERVING and each not in self.reserved]
        best = min(ready, key=lambda server: server.usage.load, default=None)
        return None if best and alone and best.usage.load else best

    def _pick(self, size: int) -> Server | None:
        versions = {each: each.weights.version for each in self.servers if each.weights and each not in self.reserved}
        if not (versions and self._is_within_the_cap(size)):
            return None
        # A server that is still on older weights must not keep work from one that is ahead.
        newest = max(versions.values())
        choices = [each for each in versions if versions[each] == newest and self._is_within_its_limit(each, size)]
        if not choices:
            return None
        best = _least_loaded(choices)
        # Nor may the first one to end its reload take all the work that the new version opens up.
        reloading = [each.capacity.occupancy for each in versions if each.state.is_loading and versions[each] < newest]
        groups_for_a_version = self._groups_per_step * self._inference.sync_interval
        fair_share = math.ceil(groups_for_a_version / len(self.fleet)) * self._group_size
        return None if reloading and best.capacity.occupancy >= min(reloading) + fair_share else best

    def _is_within_its_limit(self, server: Server, size: int) -> bool:
        return bool(self._max_inflight) or _fits(server.capacity.occupancy, size, server.capacity.limit)

    def _is_within_the_cap(self, size: int) -> bool:
        """`inference.max_inflight` is for the whole fleet, and a router gets its servers' share of it."""
        if not (cap := self._max_inflight):
            return True
        shares = ((self.fleet, cap), (own := self.servers, cap * len(own) / len(self.fleet)))
        return all(_fits(sum(each.capacity.occupancy for each in servers), size, limit) for servers, limit in shares)


def _fits(occupancy: int, size: int, limit: float) -> bool:
    return not occupancy or occupancy + size <= limit


def _least_loaded(servers: list[Server]) -> Server:
    """A server with a group of the oldest batch gets less work, since the trainer waits for that group."""
    oldest = min(server.capacity.oldest_batch for server in servers)
    return min(
        servers,
        key=lambda each: each.capacity.occupancy * (STRAGGLER_WEIGHT if each.capacity.oldest_batch == oldest else 1),
    )


class PinnedServersLost(Exception):
    """Every server that held the weights has failed."""


class PinnedServers:
    """The servers that keep their weights for an evaluation while training goes on, with a router of their own."""

    def __init__(self, router: Router, settings: Settings, on_release: Callable[[], None]) -> None:
        self.servers: list[Server] = []
        self.withheld: set[Server] = set()  # from the fleet's `router`: these, and unpinned ones that are still behind
        self.router = Router(router.fleet, settings, router.changes, router.reserved, lambda each: each in self.servers)
        self._others, self._on_release = router, on_release

    def begin(self) -> bool:
        """Pin half of the servers that are in service. Returns False if that is none."""
        in_service = [server for server in self._others.servers if server.weights]
        in_service.sort(key=lambda server: server.capacity.occupancy)
        self.servers = in_service[: len(in_service) // 2]
        self.withheld.update(self.servers)
        return bool(self.servers)

    async def watch(self) -> NoReturn:
        """Unpin the servers that are done or have failed, but keep one that works. Raises if none does."""
        while any(server.weights for server in self.servers):
            for server in [each for each in self.servers if not self.router.num_leases[each]]:
                has_other = any(each.weights for each in self.servers if each is not server)
                if not server.weights or (has_other and not self.router.has_waiters):
                    self.servers.remove(server)
                    self._on_release()
            await self.router.changes.next()
        raise PinnedServersLost

    def readmit(self, server: Server) -> None:
        """Give a server back to the fleet's router, unless it is pinned. Call once it has caught up, or has failed."""
        if server in self.withheld and server not in self.servers:
            self.withheld.remove(server)
            self.router.changes.announce()

    def end(self) -> None:
        self.servers = []
        self._on_release()
