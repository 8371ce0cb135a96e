"""One server of the fleet: its state, the weights that it holds, and what was done to its engine."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.rollouts.generation import Sampling
from orchestrator.servers import preflight
from orchestrator.servers.calls import OpenCalls
from orchestrator.servers.capacity import Capacity
from orchestrator.servers.claim import Claim
from orchestrator.servers.engine import Engine, Part, RequestFailed, ServerError
from orchestrator.servers.progress import ProgressWatch
from orchestrator.servers.rate_limit import RateLimiter
from orchestrator.servers.state import Restart, ServerEvent, ServerState, transition
from orchestrator.servers.usage import Usage
from orchestrator.servers.weights import INCOMPLETE_LABEL, WeightsId, WeightsKind
from shared.config import Config
from shared.runtime.clock import now

T = TypeVar("T")

RETRY_SECONDS = (0.1, 0.4, 1.6, 5.0)  # the last repeats for as long as a server says that it is busy
MAX_TRIES = 4

Deliver = Callable[["Server"], Awaitable[None]]  # the weight sync's steps for one server


class Server:
    """An engine, with all that the orchestrator knows about it."""

    def __init__(self, engine: Engine, config: Config, rate_limiter: RateLimiter) -> None:
        self.engine = engine
        self.url = engine.url
        self.state = ServerState.UNREACHABLE
        self.weights: WeightsId | None = None  # set exactly while it is in service
        self.error: ServerError | None = None  # why it is out of service
        self.joined_at: float | None = None  # when it last came into service
        self.usage = Usage()
        self.capacity = Capacity(engine, self.usage, config.group_size)
        self.progress = ProgressWatch(engine, self.usage, config.inference.stall_timeout)
        self.claim = Claim(engine, config.output_dir, config.inference.startup_timeout)
        self.is_stuck = False  # it stopped generating, and must generate something before it rejoins
        self.is_reserved = False  # for one group that runs alone
        self.is_pinned = False  # it was kept on its weights for an evaluation, and has not caught up since
        self.num_groups = 0  # that it has finished
        self.num_failures = 0  # times that it left service or hung as it joined, since the last of them
        self.num_handed_on = 0  # groups since then that it failed and another server did not
        self.failed_at = 0.0  # when it last left service
        self.is_restartable = False  # it is one of our own
        self.restart: Restart | None = None
        self._config, self._rate_limiter = config, rate_limiter
        self._calls = OpenCalls()
        self._requests: Counter[WeightsId] = Counter()
        self._needs_claim = True  # unless its weights stay as they are, as a teacher's do
        # What we did to the engine, and have to undo whatever its state:
        self.adapters: list[WeightsId] = []
        self.has_incomplete_weights = False  # a reload began, and is not known to have ended well
        self._is_paused = self._is_asleep = False

    @property
    def needs_restart(self) -> bool:
        return self.error is not None and self.error.needs_restart

    @property
    def needs_new_process(self) -> bool:
        return self.needs_restart or self.is_stuck or not self.state.is_reachable

    # Requests and routine checks

    async def generate(self, prompt: Any, sampling: Sampling) -> list[Any]:
        """Raises RequestFailed if the fault may be the request's, and ServerError if it is the server's."""
        num_failures, start = 0, self.usage.clock()
        for delay in itertools.chain(RETRY_SECONDS, itertools.repeat(RETRY_SECONDS[-1])):
            try:
                return await self._generate_once(prompt, sampling)
            except ServerError as error:
                if error.status in (401, 403, 404) or not self.state.is_in_service:
                    raise
                if error.status == 429:
                    self.progress.note_progress()
                    if self.usage.clock() - start > self._config.inference.stall_timeout:
                        raise RequestFailed(str(error), is_turned_away=True) from None
                num_failures += error.status != 429
                if num_failures >= MAX_TRIES and await self._generates():
                    raise RequestFailed(str(error)) from None
            with self.progress.request():
                await asyncio.sleep(delay)
                await self.check_label()  # it may have restarted, on its base weights
        raise AssertionError("the delays never end")

    async def _generates(self) -> bool:
        """False if it is too busy to tell. Raises ServerError if it fails on any request at all."""
        try:
            async with self._calls.open():
                with self.progress.request():
                    await self.engine.generate_anything()
        except ServerError as error:
            if error.is_busy:
                return False
            raise ServerError(str(error), error.status, is_stuck=error.status is not None) from None
        return True

    async def prove(self) -> None:
        """Have a stuck server generate something, while nothing waits for it."""
        # Otherwise it must load first, since this run or one that was killed may have left half of a reload.
        if self.joined_at is not None and not self.has_incomplete_weights:
            try:
                async with self._calls.open(), asyncio.timeout(self._config.inference.stall_timeout):
                    await self._take()
                    await self._wake_up()
                    await self.resume()
                    await self.engine.generate_anything()
            except TimeoutError:
                raise ServerError(f"{self.url} still generates nothing", is_stuck=True) from None
        self.is_stuck = False

    async def check_health(self) -> None:
        await self._check(self.engine.check_health, self._config.inference.outage_timeout / 2)
        self._on(ServerEvent.ANSWERED)

    async def check_label(self) -> None:
        """Raises ServerError if the server has restarted, or another run has had it, since it joined."""
        await self._confirm_claim()
        if not self.weights:
            raise ServerError(str(self.error))

    async def _confirm_claim(self) -> None:
        if self._needs_claim:
            await self._check(lambda _: self.claim.confirm(), self._config.inference.startup_timeout)

    async def _generate_once(self, prompt: Any, sampling: Sampling) -> list[Any]:
        await self._rate_limiter.wait()
        if (weights := self.weights) is None:
            raise ServerError(str(self.error))
        self._requests[weights] += 1
        try:
            async with self._calls.open():
                replies = await self._generate_with(weights, prompt, sampling)
        finally:
            self._requests[weights] -= 1
            if not self._requests[weights]:
                del self._requests[weights]
        self.usage.add_tokens(sum(reply.size for reply in replies))
        if self._config.deterministic and (failure := next(filter(None, (each.failure for each in replies)), None)):
            raise RequestFailed(failure)
        return replies

    async def _generate_with(self, weights: WeightsId, prompt: Any, sampling: Sampling) -> list[Any]:
        adapter = weights.label if weights in self.adapters else None
        with self.progress.request():
            with self.capacity.request(sampling):
                replies = await self.engine.generate(prompt, sampling, cache_salt=weights.label, adapter=adapter)
            await self._confirm_claim()  # or they may be of another run's weights
        self.progress.note_reply()
        return replies

    async def _check(self, ask: Callable[[float], Awaitable[T]], timeout: float) -> T:
        """One broken connection is no reason to give up all that the server is generating."""
        async with self._calls.open():
            for delay in RETRY_SECONDS[:2]:
                start = now()
                try:
                    return await ask(timeout)
                except ServerError:
                    if not self.state.is_in_service or now() - start > timeout / 2:
                        raise
                await asyncio.sleep(delay)
            return await ask(timeout)

    # Changes of state

    async def update(self, weights: WeightsId, deliver: Deliver) -> None:
        """Raises InputError if the server is joining and its settings do not fit the run."""
        self._on(ServerEvent.UPDATE_BEGAN)
        is_joining = self.state is ServerState.JOINING
        async with self._calls.open():
            if is_joining:
                await self._prepare_to_join(weights)
            await deliver(self)
            if is_joining and weights.kind is not WeightsKind.SIMULATED:
                await preflight.check_logprobs(self.url, partial(self._generate_with, weights), self._config)
            if self.state.is_loading:
                self.weights = weights
                await self._unload([each for each in self.adapters if each != weights and not self._requests[each]])
        if not self.state.is_loading:  # it was marked down just as its last call came back
            raise ServerError(str(self.error))
        self.error = None
        self.joined_at = now() if is_joining else self.joined_at
        self._on(ServerEvent.UPDATE_ENDED)

    def mark_down(self, error: ServerError, event: ServerEvent = ServerEvent.FAILED) -> None:
        """The first error is the one that stays, unless a later one needs a restart or the server never joined."""
        if not self.needs_restart and (error.needs_restart or self.error is None or self.joined_at is None):
            self.error = error
        self.failed_at = now() if self.weights else self.failed_at
        self.num_failures += bool(self.weights) or (error.is_stuck and self.state.is_loading)  # either holds work up
        self.is_stuck |= error.is_stuck
        self.weights = None
        self._on(event)
        self._calls.drop_all(str(error))

    def forget_process(self, cause: Exception) -> None:
        """Before a new one starts. What was done to the old one is gone with it, and so are its late answers."""
        self.error = None
        self.mark_down(ServerError(str(cause)), ServerEvent.WENT_SILENT)
        self.is_stuck = self.has_incomplete_weights = False

    async def close(self) -> None:
        self.progress.stop()
        with suppress(ServerError, TimeoutError):
            async with asyncio.timeout(self._config.inference.outage_timeout / 2 if self.weights else 2):
                await self.resume()
                await self._unload(list(self.adapters))
        with suppress(ServerError, TimeoutError):  # otherwise the claim lapses
            async with asyncio.timeout(2):
                await self.claim.release()
        await self.engine.close()

    def _on(self, event: ServerEvent) -> None:
        self.state = transition(self.state, event)
        self.usage.set_in_service(self.state.is_in_service)

    async def _prepare_to_join(self, weights: WeightsId) -> None:
        """Nothing is assumed of a server that joins: it may have restarted, or have served another run."""
        self._needs_claim = weights.kind is not WeightsKind.SIMULATED
        await self._check_settings(needs_published=weights.kind is WeightsKind.ADAPTER)
        with self.progress.command():
            await self._take()
            await self._wake_up()
        await self._unload(list(self.adapters))
        await self.write_label(weights, suffix="+")  # should we die in the load, it is not taken for untouched

    async def _take(self) -> None:
        await (self.claim.take() if self._needs_claim else self.claim.require_free())

    async def _wake_up(self) -> None:
        self._is_asleep = False
        if await self.engine.is_sleeping():
            await self.engine.wake()
        self._is_paused = True  # a run that was killed may have left it so

    async def _check_settings(self, *, needs_published: bool) -> None:
        if self.has_incomplete_weights and self.needs_restart and await self.engine.is_paused():
            raise ServerError(str(self.error), needs_restart=True)
        await preflight.check_settings(self.engine, self.claim, self._config, needs_published=needs_published)

    # The steps of a weight sync

    async def pause(self) -> None:
        with self.progress.command():
            await self._confirm_claim()
        if not self._is_asleep:  # then it is paused already, and resumes only when its KV cache is back
            self._is_paused = True
            with self.progress.command():
                self.usage.set_paused(True)
                await self.engine.pause()

    async def load_weights(self, path: Path) -> None:
        self.has_incomplete_weights = True
        try:
            await self.progress.in_usual_time("loads weights", self.engine.load_weights(path))
        except ServerError as error:
            if error.needs_restart:
                with suppress(ServerError):
                    await self.claim.name_weights(INCOMPLETE_LABEL)
            raise
        self.has_incomplete_weights = False

    async def load_adapter(self, weights: WeightsId, path: Path) -> None:
        self.adapters.append(weights)
        await self.progress.in_usual_time("loads an adapter", self.engine.load_adapter(weights.label, path))

    async def write_label(self, weights: WeightsId, suffix: str = "") -> None:
        if weights.kind is not WeightsKind.SIMULATED:
            with self.progress.command():
                await self.claim.name_weights(weights.label + suffix)

    async def resume(self) -> None:
        """Never with half of a reload, ours or another run's, which would kill the engine."""
        if self._is_paused and not (self.has_incomplete_weights or self.claim.is_lost):
            with self.progress.command():
                await self.engine.resume()
            self._is_paused = False
            self.usage.set_paused(self._is_asleep)

    async def _unload(self, adapters: list[WeightsId]) -> None:
        for adapter in adapters:
            with self.progress.command():
                await self.engine.unload_adapter(adapter.label)
            self.adapters.remove(adapter)

    # Colocation

    async def sleep(self) -> None:
        async with self._calls.open():
            if not self.state.is_in_service:  # it has not joined, but it takes up the device all the same
                await self._check_settings(needs_published=bool(self._config.model.lora))
                await self._take()
            await self._confirm_claim()
            self._is_asleep = True
            self.usage.set_paused(True)
            await self.progress.in_usual_time("goes to sleep", self.engine.sleep())

    async def wake(self, part: Part) -> None:
        if self._is_asleep:
            async with self._calls.open():
                await self.progress.in_usual_time(f"wakes its {part}", self.engine.wake(part))
            self._is_asleep = part != "kv_cache"
            self.usage.set_paused(self._is_asleep)
