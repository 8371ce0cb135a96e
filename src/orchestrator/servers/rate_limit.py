"""Spacing out the requests of all servers."""

import asyncio

from shared.runtime.clock import now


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
