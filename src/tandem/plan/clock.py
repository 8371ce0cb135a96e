"""An event loop whose time jumps to the next timer whenever nothing is left to do."""

import asyncio
import selectors
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class _Jumper(selectors.SelectSelector):
    time = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("deadlock: every task waits, and no timer is set")
        self.time += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._jumper = _Jumper()
        super().__init__(self._jumper)
        self._clock_resolution = 1e-6  # a smaller jump can be lost in rounding after months of virtual time

    def time(self) -> float:
        return self._jumper.time


def run_virtually(work: Coroutine[Any, Any, T]) -> T:
    """`work` must use no threads, sockets or processes."""
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(work)
