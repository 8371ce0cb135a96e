"""Where a step's time goes, on the trainer's side and on the servers'."""

from collections.abc import Awaitable
from typing import TypeVar

from orchestrator.servers.fleet import Fleet
from shared.runtime.clock import now

T = TypeVar("T")
_PARTS = ("wait_rollouts", "wait_sync", "sync")


class StepTimer:
    def __init__(self, fleet: Fleet) -> None:
        self.waits: set[str] = set()  # the parts that are under way
        self._servers = fleet.servers
        self.restart()

    def restart(self) -> None:
        self._start, self._parts, self._usage = now(), dict.fromkeys(_PARTS, 0.0), self._total_usage()

    async def wait(self, part: str, work: Awaitable[T]) -> T:
        start = now()
        self.waits.add(part)
        try:
            return await work
        finally:
            self.waits.remove(part)
            if part in _PARTS:
                self._parts[part] += now() - start

    def step_timings(self) -> dict[str, float]:
        """The metrics since the last call. Those of the servers are means over them, but for the tokens."""
        seconds, usage = now() - self._start, self._total_usage()
        used = {name: value - self._usage[name] for name, value in usage.items()}
        metrics = {f"time/{name}": value for name, value in ({"step": seconds} | self._parts).items()} | {
            "time/servers_idle": used["idle"] / len(self._servers),
            "time/servers_paused": used["paused"] / len(self._servers),
            "servers/load": used["load"] / len(self._servers) / seconds if seconds else 0.0,
            "servers/in_service": sum(server.weights is not None for server in self._servers),
            "tokens/generated": used["tokens"],
        }
        self._start, self._parts, self._usage = now(), dict.fromkeys(_PARTS, 0.0), usage
        return metrics

    def _total_usage(self) -> dict[str, float]:
        totals = [server.usage.totals() for server in self._servers]
        return {name: sum(each[name] for each in totals) for name in totals[0]}
