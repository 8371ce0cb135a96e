"""Waiting for a condition on state that other tasks change."""

import asyncio
from collections.abc import Callable


class Changes:
    """A condition variable for tasks of one event loop, which need no lock."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def announce(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def next(self) -> None:
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next()
