"""How a server's time is spent."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from shared.runtime.tasks import now


class Usage:
    """Running totals for one server. One that is out of service is neither idle nor paused."""

    def __init__(self) -> None:
        self.load = 0  # rollouts being generated
        self.is_paused = self.is_in_service = False
        self._totals = dict.fromkeys(("tokens", "sync_bytes", "seconds", "in_service", "idle", "paused", "load"), 0.0)
        self._time = now()

    def add_load(self, size: int) -> None:
        self._tick()
        self.load += size

    def add_tokens(self, count: int) -> None:
        self._totals["tokens"] += count

    def add_sync_bytes(self, count: int) -> None:
        self._totals["sync_bytes"] += count

    def set_paused(self, is_paused: bool) -> None:
        self._tick()
        self.is_paused = is_paused

    def set_in_service(self, is_in_service: bool) -> None:
        self._tick()
        self.is_in_service = is_in_service

    def totals(self) -> dict[str, float]:
        """`tokens`, `sync_bytes`; `seconds`, those `in_service`, `idle` and `paused`; `load` in rollout-seconds."""
        self._tick()
        return dict(self._totals)

    def clock(self) -> float:
        """Seconds that stand still while the server is paused."""
        self._tick()
        return self._time - self._totals["paused"]

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Like `asyncio.timeout`, by this server's clock."""

        loop, deadline = asyncio.get_running_loop(), self.clock() + seconds
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left := deadline - self.clock()) > 0:
                timer = loop.call_later(max(left, seconds / 100), check)
            else:
                limit.reschedule(0)

        timer = loop.call_later(seconds, check)
        async with asyncio.timeout(None) as limit:
            try:
                yield
            finally:
                timer.cancel()

    def _tick(self) -> None:
        elapsed = now() - self._time
        self._time += elapsed
        self._totals["seconds"] += elapsed
        self._totals["load"] += elapsed * self.load
        self._totals["in_service"] += elapsed * self.is_in_service
        if self.is_in_service and (self.is_paused or not self.load):
            self._totals["paused" if self.is_paused else "idle"] += elapsed
