"""Sending metrics to Weights & Biases and TensorBoard. No failure or hang of theirs reaches the run."""

import asyncio
import importlib.util
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from orchestrator.monitor.metrics_file import is_step
from shared.config import Config
from shared.errors import describe, missing_extra
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log
from shared.runtime.teardown import Teardown

CLOSE_SECONDS, HURRIED_CLOSE_SECONDS = 60, 5


class Tracker(Protocol):
    """A service that takes metrics. Its methods may block."""

    def write(self, step: int, metrics: dict[str, float]) -> None: ...
    def close(self, *, has_failed: bool) -> None: ...


class WeightsAndBiases:
    """One run there for all starts of a run here."""

    def __init__(self, config: Config, run_id: str) -> None:
        import wandb

        assert config.log.wandb
        self._run: Any = wandb.init(
            **config.log.wandb.model_dump(exclude={"name"}),
            name=config.log.wandb.name or config.output_dir.name,
            id=run_id,
            resume="allow",
            dir=config.output_dir,
            config=config.without_secrets(),
            # Its metadata would hold the command line and the git remote's URL, either of which may have a secret.
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True, disable_git=True),
        )
        self._run.define_metric("*", step_metric="step")  # its own counter drops steps that a resume runs again

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self, *, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


class TensorBoard:
    """Writes event files, with no torch."""

    def __init__(self, config: Config, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._writer = Event, EventFileWriter(str(RunFolder(config.output_dir).tensorboard))
        self._forget = SessionLog(status=SessionLog.START)  # all from its step on, which a rewind has undone
        self._add(first_step, session_log=self._forget)
        self._last_step = first_step - 1

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if is_step(metrics):
            if step <= self._last_step:
                self._add(step, session_log=self._forget)
            self._last_step = step
        self._add(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in metrics.items()]})

    def close(self, *, has_failed: bool) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class TrackerThread:
    """A thread that makes one tracker and feeds it."""

    def __init__(self, name: str, make: Callable[[], Tracker], teardown: Teardown) -> None:
        self._name, self._teardown = name, teardown
        self._queue: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._deliver, args=[make], name=name, daemon=True)
        self._thread.start()
        teardown.push(f"closing {name}", self._close)

    def on_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if self._thread.is_alive():
            self._queue.put((step, {name: value for name, value in metrics.items() if math.isfinite(value)}))

    def _deliver(self, make: Callable[[], Tracker]) -> None:
        try:
            tracker = make()
            while item := self._queue.get():
                tracker.write(*item)
            tracker.close(has_failed=self._teardown.failure is not None)
        except Exception as error:
            log.warning(f"{self._name} failed, and the run goes on without it: {error}")
            log.debug(describe(error))

    async def _close(self) -> None:
        self._queue.put(None)
        start = time.monotonic()
        while self._thread.is_alive():
            if time.monotonic() - start > (HURRIED_CLOSE_SECONDS if self._teardown.failure else CLOSE_SECONDS):
                log.warning(f"{self._name} has not taken the last metrics. They are all in metrics.jsonl.")
                return
            await asyncio.sleep(0.02)


def check_installed(config: Config) -> None:
    for name in ("wandb", "tensorboard"):
        if getattr(config.log, name) and not importlib.util.find_spec(name):
            raise missing_extra(f"log.{name}", name, name)


def start_trackers(config: Config, run_id: str, first_step: int, teardown: Teardown) -> list[TrackerThread]:
    threads = []
    if config.log.wandb:
        threads.append(TrackerThread("Weights & Biases", lambda: WeightsAndBiases(config, run_id), teardown))
    if config.log.tensorboard:
        threads.append(TrackerThread("TensorBoard", lambda: TensorBoard(config, first_step), teardown))
    return threads
