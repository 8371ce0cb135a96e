"""How many rollouts a server is generating, and how many it should, both from what it reports.

A request for n rollouts returns with the longest of them. With varied lengths most are done long before, and only the
server's own count tells that their places are free.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from orchestrator.rollouts.generation import Sampling
from orchestrator.servers.engine import Activity, Engine
from orchestrator.servers.throughput_curve import ThroughputCurve
from orchestrator.servers.usage import Usage
from shared.runtime.changes import Changes

FIRST_LIMIT, MAX_LIMIT = 256, 4096  # rollouts
MIN_PERIOD = 0.25  # seconds from one reading to the next, while the server is full
PERIODS_IN_A_REQUEST = 100  # in the time that one takes on average
PERIODS_WITH_ROOM = 5  # from one reading to the next, while it is not
READ_TIMEOUT = 5.0


class _Reading(NamedTuple):
    activity: Activity
    clock: float  # the server's
    num_arrived: int  # requests that had been sent a period earlier


class Capacity:
    """One server's places for rollouts. One that reports nothing has FIRST_LIMIT, each taken until its request ends."""

    def __init__(self, engine: Engine, usage: Usage, group_size: int) -> None:
        self.limit = FIRST_LIMIT
        self.oldest_batch = math.inf  # the lowest priority among its requests for training
        self._engine, self._usage, self._group_size = engine, usage, group_size
        self._overall, self._decoding = ThroughputCurve(), ThroughputCurve()
        self._open: dict[int, int] = {}  # the rollouts of each request, by its number
        self._num_sent = 0
        self._batches: Counter[int] = Counter()  # the open requests of each batch of training
        self._new_request = Changes()
        self._last: _Reading | None = None
        self._num_finished = 0  # rollouts of the open requests that the last reading covered
        self._request_seconds = 0.0  # a running mean

    @property
    def occupancy(self) -> int:
        """The rollouts that it was given, and is not known to have finished."""
        return max(0, self._usage.load - self._num_finished)

    @contextmanager
    def request(self, sampling: Sampling) -> Iterator[None]:
        start, number, size = self._usage.clock(), self._num_sent, sampling.n
        self._num_sent += 1
        self._count_batch(sampling.priority, 1)
        self._open[number] = size
        self._new_request.announce()
        try:
            yield
        finally:
            del self._open[number]
            self._count_batch(sampling.priority, -1)
            if self._last and number < self._last.num_arrived:  # in doubt, all but one had been counted as finished
                self._num_finished = max(0, self._num_finished - (size - 1))
            self._request_seconds += (self._usage.clock() - start - self._request_seconds) / 10

    async def track(self, is_full: Callable[[], bool], on_change: Callable[[], None]) -> NoReturn:
        """Read the server's counts for as long as it has requests of ours."""
        while True:
            await self._new_request.until(lambda: self._open)
            num_arrived = self._num_sent
            for _ in range(PERIODS_WITH_ROOM):
                await asyncio.sleep(max(MIN_PERIOD, self._request_seconds / PERIODS_IN_A_REQUEST))
                if is_full():
                    break
            activity = await self._engine.read_activity(READ_TIMEOUT) if self._open else None
            # Until its count of tokens moves, its other counts may be as old as its last pass.
            if activity and not (self._last and activity.tokens == self._last.activity.tokens):
                before = self._num_finished, self.limit
                self._note(_Reading(activity, self._usage.clock(), num_arrived))
                if (self._num_finished, self.limit) != before:
                    on_change()

    def _count_batch(self, priority: int, change: int) -> None:
        if priority > 0:
            self._batches += Counter({priority: change})  # this drops a count of 0
            self.oldest_batch = min(self._batches, default=math.inf)

    def _note(self, reading: _Reading) -> None:
        last, self._last = self._last, reading
        if last is None:
            return
        arrived = [size for number, size in self._open.items() if number < reading.num_arrived]
        self._num_finished = max(0, sum(arrived) - max(reading.activity.unfinished, len(arrived)))
        before, after, seconds = last.activity, reading.activity, reading.clock - last.clock
        if after.unfinished and after.tokens > before.tokens and seconds > 0:
            is_only_decoding = self._num_sent == last.num_arrived and not (before.waiting or after.waiting)
            for curve in (self._overall, self._decoding) if is_only_decoding else (self._overall,):
                curve.add((before.unfinished + after.unfinished) / 2, after.tokens - before.tokens, seconds)
            self.limit = min(self._next_limit(), MAX_LIMIT)

    def _next_limit(self) -> int:
        """Prompts take time and yield no tokens, which makes large batches look slow. Only decoding can lower it."""
        (overall, _), (decoding, levels_off) = self._overall.next_batch(), self._decoding.next_batch()
        wanted = math.ceil(max(overall, decoding)) + self._group_size
        return wanted if levels_off else max(self.limit, wanted)
