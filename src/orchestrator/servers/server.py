"""One server of the fleet: which weights it holds, and the steps that change them."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.servers import preflight
from orchestrator.servers.engine import Completion, Connection, Sampling, ServerError
from orchestrator.servers.rate_limit import RateLimiter
from orchestrator.servers.usage import Usage
from shared.config import Config
from shared.runtime.clock import now

RETRY_SECONDS = (0.1, 0.4, 1.6)


@dataclass(frozen=True)
class Weights:
    version: int
    label: str  # a version alone names no weights, since rewinds and other runs reuse it
    path: Path | None  # None for the model that a server of our own started with
    simulated_seconds: float | None = None  # if set, nothing is loaded or labelled: a sync only pauses for this long


class Server:
    """It is in service while `weights` is set: `install` sets that, and `mark_down` clears it."""

    def __init__(self, connection: Connection, config: Config, rate_limiter: RateLimiter) -> None:
        self.connection, self.url, self.usage = connection, connection.url, Usage()
        self.weights: Weights | None = None  # what it is known to hold
        self.error: ServerError | None = None  # why it is out of service
        self.joined_at: float | None = None  # when it last came into service
        self.is_reachable = False  # it answered the last health check
        self.is_installing = False
        self.is_torn = False  # a reload began, and is not known to have ended well
        self.adapters: list[Weights] = []  # loaded, so their folders must stay
        self._config, self._rate_limiter = config, rate_limiter
        self._model = config.model.name  # the name that it serves the model under
        self._requests: Counter[Weights] = Counter()
        self._is_paused = self._is_asleep = False  # by us

    @property
    def needs_restart(self) -> bool:
        return self.error is not None and self.error.needs_restart

    async def complete(self, prompt: list[int], sampling: Sampling) -> list[Completion]:
        for delay in RETRY_SECONDS:
            try:
                return await self._complete_once(prompt, sampling)
            except ServerError as error:
                if error.status in (401, 403, 404) or self.weights is None:
                    raise
            await asyncio.sleep(delay)
            await self.check_label()  # it may have restarted, on its base weights
        return await self._complete_once(prompt, sampling)

    async def _complete_once(self, prompt: list[int], sampling: Sampling) -> list[Completion]:
        await self._rate_limiter.wait()
        if (weights := self.weights) is None:
            raise ServerError(str(self.error))
        self._requests[weights] += 1
        try:
            replies = await self.connection.complete(self._name_for(weights), weights.label, prompt, sampling)
        finally:
            self._requests[weights] -= 1
            if not self._requests[weights]:
                del self._requests[weights]
        self.usage.add_tokens(sum(len(reply.ids) for reply in replies))
        return replies

    async def ask(self, route: str, timeout: float) -> Any:
        """A routine check. One broken connection is no reason to give up all that the server is generating."""
        for delay in RETRY_SECONDS[:2]:
            start = now()
            try:
                return await self.connection.control("GET", route, timeout=timeout)
            except ServerError:
                if self.weights is None or now() - start > timeout / 2:
                    raise
            await asyncio.sleep(delay)
        return await self.connection.control("GET", route, timeout=timeout)

    async def check_label(self) -> None:
        if self.weights and self.weights.simulated_seconds is not None:
            return
        label = (await self.ask("/weight_info", self._config.inference.startup_timeout)).get("weight_version")
        if not (self.weights and str(label).rpartition("-")[0] == self.weights.label.rpartition("-")[0]):
            raise ServerError(f"{self.url} holds the weights {label!r}: it restarted, or another run uses it")

    async def install(self, weights: Weights) -> None:
        """Raises InputError if the server is joining and its settings do not fit the run."""
        if is_joining := self.weights is None:
            await self._prepare(weights)
        if weights.simulated_seconds is None:
            await self._load(weights, is_joining=is_joining)
        elif not is_joining:
            await self._pause()
            await asyncio.sleep(weights.simulated_seconds)
        await self._unpause()
        if is_joining and weights.simulated_seconds is None:
            await preflight.check_logprobs(self.connection, self._name_for(weights), weights.label, self._config)
        if self.weights is None:
            self.joined_at = now()
        self.weights, self.error = weights, None
        await self._unload([each for each in self.adapters if each is not weights and not self._requests[each]])

    async def sleep(self) -> None:
        if self.weights is None:  # it has not joined, but it takes up the device all the same
            await self._check_settings(needs_published=bool(self._config.model.lora))
        self._is_asleep = True
        self.usage.set_paused(True)
        await self._call("POST", "/sleep?level=1&mode=keep")  # the default mode aborts requests

    async def wake(self, tag: str) -> None:
        if self._is_asleep:
            await self._call("POST", f"/wake_up?tags={tag}")
            self._is_asleep = tag != "kv_cache"
            self.usage.set_paused(self._is_asleep)

    def mark_down(self, error: ServerError) -> None:
        """The first error stays, but for one that needs a restart, and that it was not up yet explains nothing."""
        if not self.needs_restart and (error.needs_restart or self.error is None or self.joined_at is None):
            self.error = error
        self.weights = None
        self.connection.drop_calls(str(error))

    async def close(self) -> None:
        with suppress(ServerError, TimeoutError):
            async with asyncio.timeout(self._config.inference.outage_timeout / 2 if self.weights else 2):
                await self._unpause()
                await self._unload(list(self.adapters))
        await self.connection.close()

    async def _prepare(self, weights: Weights) -> None:
        """Nothing is assumed of a server that joins: it may have restarted, or have served another run."""
        await self._check_settings(needs_published=weights.label.startswith(preflight.ON_PUBLISHED))
        self._is_asleep = False
        if (await self._call("GET", "/is_sleeping")).get("is_sleeping"):
            await self._call("POST", "/wake_up")
        self._is_paused = True  # a run that was killed may have left it so
        await self._unload(list(self.adapters))

    async def _load(self, weights: Weights, *, is_joining: bool) -> None:
        if is_joining:  # should we die in the load, it is not taken for untouched
            await self._relabel(f"{weights.label}+")
        if weights.path:
            await (self._add_adapter(weights) if self._config.model.lora else self._reload(weights))
        await self._relabel(weights.label)

    async def _check_settings(self, *, needs_published: bool) -> None:
        if self.is_torn and self.needs_restart and (await self._call("GET", "/is_paused")).get("is_paused"):
            raise ServerError(str(self.error), needs_restart=True)
        self._model = await preflight.check_settings(self.connection, self._config, needs_published=needs_published)

    async def _relabel(self, label: str) -> None:
        await self._call("POST", "/update_weight_version", {"new_version": label})

    async def _reload(self, weights: Weights) -> None:
        """Running requests freeze, and go on with the new weights."""
        if not self._is_asleep:  # then it is paused already, and resumes only when its KV cache is back
            await self._pause()
        self.is_torn = True
        try:
            with preflight.explaining_unseen(weights.path):
                arguments = {"weights_path": str(weights.path)}
                await self._call("POST", "/collective_rpc", {"method": "reload_weights", "kwargs": arguments})
        except ServerError as error:
            if error.needs_restart:  # otherwise only the connection broke, and the reload is made again
                with suppress(ServerError):
                    await self._relabel(preflight.TORN)
            raise
        self.is_torn = False

    async def _add_adapter(self, weights: Weights) -> None:
        """Under a new name, so that running requests finish on theirs and nothing has to pause."""
        self.adapters.append(weights)
        with preflight.explaining_unseen(weights.path):
            await self._call(
                "POST", "/v1/load_lora_adapter", {"lora_name": weights.label, "lora_path": str(weights.path)}
            )

    async def _unload(self, adapters: list[Weights]) -> None:
        for adapter in adapters:
            try:
                await self._call("POST", "/v1/unload_lora_adapter", {"lora_name": adapter.label})
            except ServerError as error:
                if error.status != 404:  # after a restart it has none
                    raise
            self.adapters.remove(adapter)

    async def _pause(self) -> None:
        self._is_paused = True
        self.usage.set_paused(True)
        await self._call("POST", "/pause?mode=keep")

    async def _unpause(self) -> None:
        if self._is_paused and not self.is_torn:
            await self._call("POST", "/resume")
            self._is_paused = False
            self.usage.set_paused(self._is_asleep)

    def _name_for(self, weights: Weights) -> str:
        return weights.label if weights in self.adapters else self._model

    async def _call(self, method: str, route: str, body: Any = None) -> Any:
        return await self.connection.control(method, route, body, timeout=self._config.inference.startup_timeout)
