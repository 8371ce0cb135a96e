"""What the orchestrator asks of one server, whatever carries it: HTTP, or the planner's model."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from shared.rpc.wire import Floats, Ints

T = TypeVar("T")

BAD_REPLY = "the server sent missing or invalid log-probabilities"


class ServerError(Exception):
    """This server cannot work at present. Another may."""

    def __init__(self, message: str, status: int | None = None, *, needs_restart: bool = False) -> None:
        super().__init__(message)
        self.status, self.needs_restart = status, needs_restart


class RequestRefused(Exception):
    """No server would take this request."""


@dataclass(frozen=True)
class Sampling:
    n: int
    temperature: float
    max_tokens: int
    seed: int
    stop_token_ids: tuple[int, ...] = ()
    purpose: str = "rollout"  # for the server's logs
    top_p: float = 1.0  # these two are for evaluation alone, since the trainer does not apply them
    top_k: int = 0


@dataclass(frozen=True)
class Completion:
    text: str
    ids: Ints
    logprobs: Floats
    finish_reason: str
    failure: str | None


def seed_for(*parts: object) -> int:
    """A request's n samples use the seeds from this one up, so related requests need seeds that lie far apart."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


class Connection(ABC):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._calls: dict[asyncio.Timeout, None] = {}  # in order, so that a seeded schedule repeats
        self._why_dropped = ""

    async def complete(self, model: str, salt: str, prompt: list[int], sampling: Sampling) -> list[Completion]:
        return await self._until_dropped(self._complete(model, salt, prompt, sampling))

    async def control(self, method: str, route: str, body: Any = None, *, timeout: float) -> Any:
        return await self._until_dropped(self._call(method, route, body, timeout))

    def drop_calls(self, why: str) -> None:
        """End the calls that wait on a server which will never answer."""
        self._why_dropped = why
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _complete(self, model: str, salt: str, prompt: list[int], sampling: Sampling) -> list[Completion]: ...

    @abstractmethod
    async def _call(self, method: str, route: str, body: Any, timeout: float) -> Any: ...

    async def _until_dropped(self, work: Coroutine[Any, Any, T]) -> T:
        call = asyncio.timeout(None)
        try:
            async with call:
                self._calls[call] = None
                return await work
        except TimeoutError:
            if call.expired():
                raise ServerError(self._why_dropped) from None
            raise
        finally:
            self._calls.pop(call, None)
