"""A modelled reward behind the production triage. Some replies crash it, and its service goes down by a seed."""

import asyncio
import random
import zlib
from functools import partial

from orchestrator.workers.failures import FLOOR, Triage
from orchestrator.workers.results import LATE, Result
from shared.runtime.tasks import now

TIMEOUT = 5


class Service:
    """Outlives the orchestrator. It has a generator of its own, so that it changes no seed that it leaves alone."""

    def __init__(self, seed, faults):
        self.is_fragile = seed % 4 == 2
        self._rng, self._faults = random.Random(f"reward {seed}"), faults
        self._outages_left = 3 if self.is_fragile and faults.budget else 0
        self._back_at, self._hangs = 0, False

    def true_rewards(self, key):
        """Of a group's two replies. None for one that crashes the reward."""
        number = zlib.crc32(key)
        if not self.is_fragile:
            return [0, number % 5]
        return [number % 3 - 1, None if number % 7 < 2 else number % 5 - 2]

    async def call(self, reward):
        if self._outages_left and now() > self._back_at and self._rng.random() < 0.03:
            self._outages_left -= 1
            self._back_at, self._hangs = now() + self._rng.choice([0.01, 3, 40, 150, 300]), self._rng.random() < 0.3
            self._faults.counts["reward goes down"] += 1
            self._faults.note(f"FAULT the reward goes down until {self._back_at:.3f}")
        if now() < self._back_at:
            await asyncio.sleep(TIMEOUT if self._hangs else 0.1)
            return Result(failure=f"{LATE} {TIMEOUT} s" if self._hangs else "raised ConnectionError")
        if self.is_fragile:
            await asyncio.sleep(0.05)
        return Result(failure="raised ValueError") if reward is None else Result(reward)


class Reward:
    def __init__(self, service, *, is_deterministic):
        self._service, self._triage = service, Triage("the reward", is_deterministic, score_of=float)

    async def score(self, key):
        """A reward and a failure for each reply."""
        rewards = self._service.true_rewards(key)
        if not self._service.is_fragile:
            return [(reward, None) for reward in rewards]
        calls = [partial(self._service.call, reward) for reward in rewards]

        async def first():
            return [await call() for call in calls]

        results = await self._triage.run_all(calls, first)
        return [(FLOOR if each.failure else each.value, each.failure) for each in results]
