"""Writing `metrics.jsonl`, `rollouts/` and `images/`, in order and off the event loop."""

import asyncio
import os
from collections.abc import Callable

import msgspec

from orchestrator.buffer.buffer import Buffer
from orchestrator.buffer.groups import Group
from orchestrator.monitor.image_log import ImageLog
from orchestrator.monitor.rollout_log import write_rollouts
from orchestrator.rollouts.evaluation import Results
from shared.config import Config
from shared.errors import TandemError
from shared.runtime.layout import RunFolder
from shared.runtime.teardown import Teardown

Listener = Callable[[int, dict[str, float]], None]  # called for each step and evaluation


class RunLog:
    """Records each step and evaluation in the run folder, and tells its listeners."""

    def __init__(self, config: Config, buffer: Buffer, teardown: Teardown) -> None:
        self.listeners: list[Listener] = []
        self._config, self._buffer, self._teardown = config, buffer, teardown
        self._run = RunFolder(config.output_dir)
        half = config.diffusion.max_images_gb * 1e9 / 2 if config.diffusion else 0
        self._train_images, self._eval_images = (
            ImageLog(self._run.train_images, half),
            ImageLog(self._run.eval_images, half),
        )
        self._last_write: asyncio.Task[None] | None = None

    def write_step(self, step: int, groups: list[Group], metrics: dict[str, float]) -> None:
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
        groups = [
            (f"{env}_{index}", env, index, each) for env, own in results.items() for index, each in enumerate(own)
        ]
        self._queue(lambda: self._eval_images.write(step, groups))

    def write_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        self._queue(lambda: self._append(step, metrics))
        self._announce(step, metrics)

    async def flush(self) -> None:
        """Returns once all that was written so far is on disk, and raises if any of it is not."""
        if self._last_write:
            await asyncio.shield(self._last_write)

    def _announce(self, step: int, metrics: dict[str, float]) -> None:
        for listener in self.listeners:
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
        with self._run.metrics.open("ab") as file:
            file.write(msgspec.json.encode({"step": step, **metrics}) + b"\n")  # NaN becomes null
            file.flush()
            os.fsync(file.fileno())
