"""How a server's time is spent."""

from shared.runtime.clock import now


class Usage:
    def __init__(self) -> None:
        self.load = 0  # rollouts being generated
        self.is_paused = False
        self._totals = dict.fromkeys(("tokens", "seconds", "idle", "paused", "load"), 0.0)
        self._time = now()

    def add_load(self, size: int) -> None:
        self._tick()
        self.load += size

    def add_tokens(self, count: int) -> None:
        self._totals["tokens"] += count

    def set_paused(self, is_paused: bool) -> None:
        self._tick()
        self.is_paused = is_paused

    def totals(self) -> dict[str, float]:
        """Generated `tokens`, `seconds` in all, `idle` and `paused`, and `load` as rollouts times seconds."""
        self._tick()
        return dict(self._totals)

    def clock(self) -> float:
        """Seconds that stand still while the server is paused."""
        self._tick()
        return self._time - self._totals["paused"]

    def _tick(self) -> None:
        before, self._time = self._time, now()
        elapsed = self._time - before
        self._totals["seconds"] += elapsed
        self._totals["load"] += elapsed * self.load
        if self.is_paused or not self.load:
            self._totals["paused" if self.is_paused else "idle"] += elapsed
