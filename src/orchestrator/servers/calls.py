"""Ending the calls that wait on a server which will never answer."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from orchestrator.servers.engine import ServerError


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

    def drop_all(self, why: str) -> None:
        self._why_dropped = why
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)
