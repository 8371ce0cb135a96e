"""Seeded faults. Every call that the orchestrator makes passes through `Faults.around`, and may meet one."""

import asyncio
from collections import Counter

from shared.runtime.tasks import now


class Killed(Exception):
    """The orchestrator got a SIGKILL. Nothing that it does afterwards has an effect."""


class Faults:
    def __init__(self, rng, budget, trace):
        self.rng, self.budget, self._trace = rng, budget, trace
        self.rate = rng.choice([0.003, 0.01, 0.05])
        self.slowness = rng.choice([0, 0.05, 0.3]) if budget else 0
        self.strikes = {}  # by name, what can happen at any moment, to any part
        self.counts = Counter()

    def note(self, text):
        self._trace(f"{now():9.3f}  {text}")

    def happens(self, name, factor=1):
        if not self.budget or self.rng.random() >= self.rate * factor:
            return False
        self.budget -= 1
        self.counts[name.split(":")[0]] += 1
        self.note(f"FAULT {name}")
        return True

    async def strike(self, where):
        """The fault comes a few turns of the event loop later, so it also lands between the orchestrator's tasks."""
        name = self.rng.choice(sorted(self.strikes))
        if self.happens(f"{name}: at {where}"):
            _after_turns(self.rng.randrange(6), self.strikes[name])
        await asyncio.sleep(self.rng.expovariate(2) if self.rng.random() < self.slowness else 0)

    async def around(self, where, call):
        await self.strike(f"the start of {where}")
        result = await call()
        await self.strike(f"the end of {where}")
        return result


def _after_turns(count, call):
    asyncio.get_running_loop().call_soon(*((_after_turns, count - 1, call) if count else (call,)))
