"""Writing `metrics.jsonl`, `rollouts/`, `evaluations/` and `images/`, in order and off the event loop."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from orchestrator.buffer.buffer import Buffer
from orchestrator.buffer.groups import Group
from orchestrator.envs.environment import Environment
from orchestrator.monitor.evaluation_log import EvaluationLog
from orchestrator.monitor.image_log import ImageLog
from orchestrator.monitor.metrics_file import append_line
from orchestrator.monitor.rollout_log import write_rollouts
from orchestrator.scheduling.evaluation import Results
from shared.config import Config
from shared.errors import TandemError
from shared.runtime.layout import RunFolder
from shared.runtime.teardown import Teardown

Listener = Callable[[int, dict[str, float]], None]  # called for each step and evaluation


class Recorder(Protocol):
    """Where the loop's steps go: the run folder's log, or the planner's memory."""

    def write_step(self, step: int, groups: list[Group], metrics: dict[str, float]) -> None: ...
    async def flush(self) -> None: ...


class RunLog:
    """Records each step and evaluation in the run folder, and tells its listeners."""

    def __init__(
        self,
        config: Config,
        buffer: Buffer,
        teardown: Teardown,
        eval_envs: Mapping[str, Environment],
        task_hashes: tuple[dict[str, int], dict[str, int]],
        listeners: Sequence[Listener] = (),
    ) -> None:
        """`task_hashes` go into the line of each step, and of each evaluation."""
        self._config, self._buffer, self._teardown, self._listeners = config, buffer, teardown, listeners
        self._run, (self._step_hashes, self._eval_hashes) = RunFolder(config.output_dir), task_hashes
        self._train_images = ImageLog.half_of(config, self._run.train_images)
        self._evaluations = EvaluationLog(config, self._run, eval_envs)
        self._last_write: asyncio.Task[None] | None = None

    def write_step(self, step: int, groups: list[Group], metrics: dict[str, float]) -> None:
        metrics = metrics | self._step_hashes
        rules = {"max_staleness": self._config.buffer.max_staleness, "first_draw": self._buffer.contents.first_draw}

        def write() -> None:
            self._train_images.write(
                step, ((each.id, each.draw.env, each.draw.problem_id, each.rollouts) for each in groups)
            )
            write_rollouts(self._run.rollouts_at(step), step, groups, **rules)
            self._append(step, metrics)

        self._queue(write)
        self._announce(step, metrics)

    def write_eval_rollouts(self, step: int, results: Results) -> None:
        self._queue(lambda: self._evaluations.write(step, results))

    def write_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        metrics = metrics | self._eval_hashes
        self._queue(lambda: self._append(step, metrics))
        self._announce(step, metrics)

    async def flush(self) -> None:
        """Returns once all that was written so far is on disk, and raises if any of it is not."""
        if self._last_write:
            await asyncio.shield(self._last_write)

    def _announce(self, step: int, metrics: dict[str, float]) -> None:
        for listener in self._listeners:
            listener(step, metrics)

    def _queue(self, write: Callable[[], None]) -> None:
        async def after(earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await earlier
            try:
                await asyncio.to_thread(write)
            except OSError as error:
                raise TandemError(f"cannot write the metrics and rollouts in {self._run.root}: {error}") from None

        self._last_write = self._teardown.spawn(after(self._last_write))

    def _append(self, step: int, metrics: dict[str, float]) -> None:
        append_line(self._run.metrics, {"step": step, **metrics})
