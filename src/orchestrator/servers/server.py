"""One server of the fleet: its state, the weights that it holds, and what was done to its engine."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.servers import preflight
from orchestrator.servers.calls import OpenCalls
from orchestrator.servers.engine import Engine, Part, Sampling, ServerError
from orchestrator.servers.rate_limit import RateLimiter
from orchestrator.servers.state import ServerEvent, ServerState, transition
from orchestrator.servers.usage import Usage
from orchestrator.servers.weights import INCOMPLETE_LABEL, WeightsId, WeightsKind
from shared.config import Config
from shared.runtime.clock import now

T = TypeVar("T")

RETRY_SECONDS = (0.1, 0.4, 1.6)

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
        self._config, self._rate_limiter = config, rate_limiter
        self._calls = OpenCalls()
        self._requests: Counter[WeightsId] = Counter()
        # What we did to the engine, and have to undo whatever its state:
        self.adapters: list[WeightsId] = []
        self.has_incomplete_weights = False  # a reload began, and is not known to have ended well
        self._is_paused = self._is_asleep = False

    @property
    def needs_restart(self) -> bool:
        return self.error is not None and self.error.needs_restart

    # Requests and routine checks

    async def generate(self, prompt: Any, sampling: Sampling) -> list[Any]:
        for delay in RETRY_SECONDS:
            try:
                return await self._generate_once(prompt, sampling)
            except ServerError as error:
                if error.status in (401, 403, 404) or not self.state.is_in_service:
                    raise
            await asyncio.sleep(delay)
            await self.check_label()  # it may have restarted, on its base weights
        return await self._generate_once(prompt, sampling)

    async def check_health(self) -> None:
        await self._check(self.engine.check_health, self._config.inference.outage_timeout / 2)
        self._on(ServerEvent.ANSWERED)

    async def check_label(self) -> None:
        if self.weights and self.weights.kind is WeightsKind.SIMULATED:
            return
        label = await self._check(self.engine.read_label, self._config.inference.startup_timeout)
        if not (self.weights and self.weights.shares_history_with(label)):
            raise ServerError(f"{self.url} holds the weights {label!r}: it restarted, or another run uses it")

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
        return replies

    async def _generate_with(self, weights: WeightsId, prompt: Any, sampling: Sampling) -> list[Any]:
        adapter = weights.label if weights in self.adapters else None
        return await self.engine.generate(prompt, sampling, cache_salt=weights.label, adapter=adapter)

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
        self.weights = None
        self._on(event)
        self._calls.drop_all(str(error))

    async def close(self) -> None:
        with suppress(ServerError, TimeoutError):
            async with asyncio.timeout(self._config.inference.outage_timeout / 2 if self.weights else 2):
                await self.resume()
                await self._unload(list(self.adapters))
        await self.engine.close()

    def _on(self, event: ServerEvent) -> None:
        self.state = transition(self.state, event)
        self.usage.set_in_service(self.state.is_in_service)

    async def _prepare_to_join(self, weights: WeightsId) -> None:
        """Nothing is assumed of a server that joins: it may have restarted, or have served another run."""
        await self._check_settings(needs_published=weights.kind is WeightsKind.ADAPTER)
        self._is_asleep = False
        if await self.engine.is_sleeping():
            await self.engine.wake()
        self._is_paused = True  # a run that was killed may have left it so
        await self._unload(list(self.adapters))
        await self.write_label(weights, suffix="+")  # should we die in the load, it is not taken for untouched

    async def _check_settings(self, *, needs_published: bool) -> None:
        if self.has_incomplete_weights and self.needs_restart and await self.engine.is_paused():
            raise ServerError(str(self.error), needs_restart=True)
        await preflight.check_settings(self.engine, self._config, needs_published=needs_published)

    # The steps of a weight sync

    async def pause(self) -> None:
        if not self._is_asleep:  # then it is paused already, and resumes only when its KV cache is back
            self._is_paused = True
            self.usage.set_paused(True)
            await self.engine.pause()

    async def load_weights(self, path: Path) -> None:
        self.has_incomplete_weights = True
        try:
            await self.engine.load_weights(path)
        except ServerError as error:
            if error.needs_restart:
                with suppress(ServerError):
                    await self.engine.write_label(INCOMPLETE_LABEL)
            raise
        self.has_incomplete_weights = False

    async def load_adapter(self, weights: WeightsId, path: Path) -> None:
        self.adapters.append(weights)
        await self.engine.load_adapter(weights.label, path)

    async def write_label(self, weights: WeightsId, suffix: str = "") -> None:
        if weights.kind is not WeightsKind.SIMULATED:
            await self.engine.write_label(weights.label + suffix)

    async def resume(self) -> None:
        """Never with half of a reload, which would kill the engine."""
        if self._is_paused and not self.has_incomplete_weights:
            await self.engine.resume()
            self._is_paused = False
            self.usage.set_paused(self._is_asleep)

    async def _unload(self, adapters: list[WeightsId]) -> None:
        for adapter in adapters:
            await self.engine.unload_adapter(adapter.label)
            self.adapters.remove(adapter)

    # Colocation

    async def sleep(self) -> None:
        async with self._calls.open():
            if not self.state.is_in_service:  # it has not joined, but it takes up the device all the same
                await self._check_settings(needs_published=bool(self._config.model.lora))
            self._is_asleep = True
            self.usage.set_paused(True)
            await self.engine.sleep()

    async def wake(self, part: Part) -> None:
        if self._is_asleep:
            async with self._calls.open():
                await self.engine.wake(part)
            self._is_asleep = part != "kv_cache"
            self.usage.set_paused(self._is_asleep)
