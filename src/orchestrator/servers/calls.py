"""Calls to a server: spacing them out, repeating a failed check, and ending those that it will never answer."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from orchestrator.servers.engine import ServerError
from shared.runtime.tasks import now

RETRY_SECONDS = (0.1, 0.4, 1.6, 5.0)  # the last repeats for as long as a server says that it is busy


class OpenCalls:
    """The calls to one server that are under way."""

    def __init__(self) -> None:
        self._calls: dict[asyncio.Timeout, None] = {}  # in order, so that a seeded schedule repeats
        self._why_dropped = ""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """The block ends with a ServerError if `drop_all` is called meanwhile."""
        call = asyncio.timeout(None)
        try:
            async with call:
                self._calls[call] = None
                yield
        except TimeoutError:
            if call.expired():
                raise ServerError(self._why_dropped) from None
            raise
        finally:
            self._calls.pop(call, None)

    async def check(self, ask: Callable[[], Awaitable[None]], timeout: float, may_retry: Callable[[], bool]) -> None:
        """Ask up to three times if it fails quickly, so that one broken connection does not cost a server its work."""
        async with self.open():
            for delay in RETRY_SECONDS[:2]:
                start = now()
                try:
                    return await ask()
                except ServerError:
                    if not may_retry() or now() - start > timeout / 2:
                        raise
                await asyncio.sleep(delay)
            await ask()

    def drop_all(self, why: str) -> None:
        self._why_dropped = why
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)


class RateLimiter:
    """Holds requests to `inference.max_requests_per_second`."""

    def __init__(self, per_second: float | None) -> None:
        self._gap = 1 / per_second if per_second else 0.0
        self._next = 0.0

    async def wait(self) -> None:
        turn = max(start := now(), self._next)
        self._next = turn + self._gap
        if turn > start:
            await asyncio.sleep(turn - start)
