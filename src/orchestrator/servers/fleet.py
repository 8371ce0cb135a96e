"""The servers together: which one gets the next request, and keeping each on the current weights."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from orchestrator.changes import Changes
from orchestrator.servers.connection import Connection, RequestRefused, ServerError
from orchestrator.servers.server import Pacer, Server, Weights
from shared.config import Config
from shared.errors import InputError, TandemError
from shared.logs import log
from shared.teardown import Teardown

T = TypeVar("T")

CHECK_SECONDS = 1.0
STARTUP_CHECK_SECONDS = 0.1
FIRST_ANSWER_SECONDS = 2
ROLLOUTS_FOR_A_SERVER = 256
MAX_LOST_SERVERS = 5  # a request that meets this many failing servers may be what makes them fail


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


class Fleet:
    def __init__(self, connections: Sequence[Connection], config: Config, teardown: Teardown) -> None:
        pacer = Pacer(config.inference.max_requests_per_second)
        self.servers, self.changes = [Server(each, config, pacer) for each in connections], Changes()
        self.check_seconds = CHECK_SECONDS
        self.target: Weights | None = None
        self._config, self._teardown = config.inference, teardown
        self._max_inflight = config.inference.max_inflight or ROLLOUTS_FOR_A_SERVER * len(connections)
        groups_for_a_version = config.groups_per_step * config.inference.sync_interval
        self._fair_share = math.ceil(groups_for_a_version / len(connections)) * config.group_size
        self._queue = asyncio.Lock()
        self._new_target = Changes()
        self._reachable: set[Server] = set()
        self._installing: set[Server] = set()
        self._outage_start: float | None = None
        self._has_started = self._is_asleep = False
        self._num_targets = 0

    async def start(self, *, wait_for_all: bool) -> None:
        """Returns when a server answers, or all do. The others join as they come up."""
        tasks = [self._teardown.spawn(tend(each)) for each in self.servers for tend in (self._ping, self._supply)]
        self._teardown.push("unpausing the servers", lambda: self._stop(tasks))
        try:
            async with asyncio.timeout(self._config.startup_timeout):
                await self.changes.until(lambda: len(self._reachable) >= (len(self.servers) if wait_for_all else 1))
        except TimeoutError:
            raise TandemError(
                f"the servers did not come up within {self._config.startup_timeout:g} s: {self._errors()}"
            ) from None
        with suppress(TimeoutError):  # or the quickest to answer would get all the first groups
            async with asyncio.timeout(FIRST_ANSWER_SECONDS):
                await self.changes.until(lambda: all(each in self._reachable or each.error for each in self.servers))
        self._has_started = True

    async def install(self, weights: Weights) -> None:
        self.target = weights
        self._num_targets += 1
        self._new_target.announce()
        await self.settle()

    async def settle(self) -> None:
        """Returns when every server that works holds the target, and none is reading other weights.

        At least one must, unless the fleet is asleep: then no server can join.
        """

        def is_settled() -> bool:
            held = {server.weights for server in self.servers} - {None}
            return not self._installing and (held == {self.target} or (not held and self._is_asleep))

        await self.changes.until(is_settled)

    async def reinstall(self, server: Server, why: str) -> None:
        """Give a server the current weights again. Returns when it is back, or known to be down."""
        self.lose(server, ServerError(why))
        self._new_target.announce()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._config.outage_timeout):
                await self.changes.until(lambda: server.weights)

    async def sleep(self) -> None:
        """Free the servers' device. Requests are held meanwhile."""
        self._is_asleep = True
        await self.changes.until(lambda: not self._installing)
        await self._on_all(Server.sleep)

    async def wake(self, tag: str) -> None:
        await self._on_all(lambda server: server.wake(tag))
        if tag == "kv_cache":
            self._is_asleep = False
            self._new_target.announce()

    async def _on_all(self, call: Callable[[Server], Awaitable[None]]) -> None:
        async def on_one(server: Server) -> None:
            try:
                await call(server)
            except (ServerError, InputError) as error:
                self._set_aside(server, error)

        await asyncio.gather(*(on_one(server) for server in self._reachable if not server.is_torn))

    def least_loaded(self, size: int) -> Server | None:
        """The server for `size` more rollouts, if there is room. Those who wait in `lease` go first."""
        return None if self._queue.locked() else self._pick(size)

    async def lease(self, size: int) -> Lease:
        async with self._queue:
            while not (server := self._pick(size)):
                await self.changes.next()
        self.changes.announce()
        return Lease(server, size, self.changes)

    async def use(self, lease: Lease, work: Callable[[Server], Awaitable[T]]) -> T:
        """Run one episode on the leased server. A ServerError means that it should run again elsewhere."""
        try:
            async with asyncio.timeout(self._config.episode_timeout):
                result = await work(lease.server)
        except TimeoutError:
            raise RequestRefused(
                f"it took over inference.episode_timeout = {self._config.episode_timeout:g} s"
            ) from None
        except ServerError as error:
            if lease.server.weights:
                self.lose(lease.server, error)
            raise
        finally:
            lease.release()
        self._outage_start = None
        return result

    async def use_any(self, lease: Lease, work: Callable[[Server], Awaitable[T]]) -> T:
        """Like `use`, but moves on to another server when one is lost."""
        for _ in range(MAX_LOST_SERVERS - 1):
            with suppress(ServerError):
                return await self.use(lease, work)
            lease = await self.lease(lease.size)
        return await self.use(lease, work)

    def _pick(self, size: int) -> Server | None:
        inflight = sum(server.usage.load for server in self.servers)
        if inflight and inflight + size > self._max_inflight:
            return None
        # A server that is still on older weights must not keep work from one that is ahead.
        serving = (
            (-each.weights.version, each.usage.load, index) for index, each in enumerate(self.servers) if each.weights
        )
        if not (best := min(serving, default=None)):
            return None
        # Nor may the first one to end its reload take all the work that the new version opens up.
        reloading = [each.usage.load for each in self._installing if each.weights and each.weights.version < -best[0]]
        return None if reloading and best[1] >= min(reloading) + self._fair_share else self.servers[best[2]]

    async def _ping(self, server: Server) -> None:
        """Apart from `_supply`, so that a server that freezes in the middle of a reload is noticed too."""
        while True:
            try:
                await server.ask("/health", self._config.outage_timeout / 2)
            except ServerError as error:
                self._reachable.discard(server)
                self.lose(server, error)
            else:
                if server not in self._reachable:
                    self._reachable.add(server)
                    self.changes.announce()
            await asyncio.sleep(self.check_seconds if self._has_started else STARTUP_CHECK_SECONDS)

    async def _supply(self, server: Server) -> None:
        while True:
            target = self.target
            if target and server in self._reachable and (server.weights or not self._is_asleep):
                try:
                    await self._bring_up_to_date(server, target)
                except (ServerError, InputError) as error:
                    self._set_aside(server, error)
            if target is self.target:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.check_seconds):
                        await self._new_target.next()

    async def _bring_up_to_date(self, server: Server, target: Weights) -> None:
        if server.weights is target:
            await server.check_label()
            return
        self._installing.add(server)
        try:
            is_returning = server.weights is None and server.joined_at is not None
            await server.install(target)
            if is_returning:
                log.info(f"{server.url} is back, with version {target.version}")
        finally:
            self._installing.discard(server)
            self.changes.announce()

    def _set_aside(self, server: Server, error: ServerError | InputError) -> None:
        """A server that only its owner can mend stops the run at its start. Later, the others go on without it."""
        if isinstance(error, InputError):
            error = ServerError(str(error), needs_restart=True)
        if error.needs_restart and self._num_targets <= 1:
            raise InputError(str(error)) from None
        self.lose(server, error)

    def lose(self, server: Server, error: ServerError) -> None:
        now = asyncio.get_running_loop().time()
        if server.weights and not server.usage.load and now - (server.joined_at or 0) > self._config.outage_timeout:
            self._outage_start = None  # it has long been back, and only had no request to show it with
        if server.weights or (error.needs_restart and not server.needs_restart):
            log.warning(f"Taking a server out of service: {error}")
        if server.joined_at is None and not server.needs_restart:
            server.error = None  # that it was not up yet explains nothing
        server.mark_down(error)
        self.changes.announce()
        if not self._has_started or any(each.weights or each in self._installing for each in self.servers):
            return
        self._outage_start = self._outage_start or now
        is_hopeless = all(each.needs_restart for each in self.servers)
        if is_hopeless or now - self._outage_start > self._config.outage_timeout:
            self._teardown.fail(TandemError(f"no server is working: {self._errors()}"))

    def _errors(self) -> str:
        return "; ".join(str(server.error or f"{server.url} did not answer") for server in self.servers)

    async def _stop(self, tasks: list[asyncio.Task[None]]) -> None:
        is_simulated = self.target and self.target.simulated_seconds is not None
        self.target, self._has_started = None, False
        if not is_simulated:  # a reload that is cut short leaves a server torn
            await self.changes.until(lambda: not self._installing)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for server in self.servers:
            await server.close()
