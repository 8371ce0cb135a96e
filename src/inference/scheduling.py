"""Which requests the engine works on together."""

from collections import deque
from collections.abc import Sequence

from inference.backend import Engine, Job


class ContinuousBatching:
    """Continuous batching. A request's last digits depend on what else is in its batches."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def has_work(self) -> bool:
        return bool(self._engine.waiting or self._engine.running)

    def add(self, jobs: Sequence[Job]) -> None:
        self._engine.waiting.extend(jobs)

    def step(self) -> Sequence[Job]:
        """Runs on the engine's thread. A pause, reload or sleep comes between two calls."""
        return self._engine.step()


class OneAtATime(ContinuousBatching):
    """Each request runs alone, from an empty cache to its end, so its result depends on it and the weights alone."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._requests: deque[Sequence[Job]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    def add(self, jobs: Sequence[Job]) -> None:
        (self._requests.appendleft if jobs[0].is_urgent else self._requests.append)(jobs)

    def step(self) -> Sequence[Job]:
        jobs = self._requests.popleft()
        self._engine.forget()
        super().add(jobs)
        while super().has_work:
            super().step()
        return jobs
