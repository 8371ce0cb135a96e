"""Noticing a trainer that is stuck: a rank that has fallen silent, or a pass that does not get on.

A machine that is preempted or frozen closes no socket, and would be waited for.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shared.config import Config
from shared.errors import TandemError
from shared.runtime import exit_reason
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log

BEAT_SECONDS = 0.25
POLL_SECONDS = 0.25
NUM_FRAMES = 8  # the innermost ones


class Heartbeat:
    """A thread that ends this rank when another falls silent. Every rank makes one, and stops it."""

    def __init__(self, config: Config) -> None:
        self._run, self._timeout = RunFolder(config.output_dir), config.trainer.heartbeat_timeout
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=self._timeout))
        self._is_done = False
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Returns when all ranks have called it."""
        self._is_done = True
        self._thread.join()

    def _beat(self) -> None:
        try:
            while True:
                num_working = torch.tensor(int(not self._is_done))
                dist.all_reduce(num_working, group=self._group)
                if not num_working:
                    return
                time.sleep(BEAT_SECONDS)
        except RuntimeError as cause:
            error = TandemError(f"a rank is gone, or was silent for {self._timeout:g} s: {cause}")
            log.error(str(error))
            exit_reason.leave(self._run, error)
            os._exit(error.exit_code)  # the main thread may be in a collective that nothing interrupts


class StallWatch:
    """Warns when `progress` keeps its value for too long. The limit then doubles, since a pass may just be slow."""

    def __init__(self, seconds: float, progress: Callable[[], object], warn: Callable[[str], None]) -> None:
        self._limit, self._progress, self._warn = seconds, progress, warn

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the thread that runs the block."""
        is_over = threading.Event()
        threading.Thread(target=self._watch, args=[threading.get_ident(), is_over], name="stalls", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def _watch(self, thread: int, is_over: threading.Event) -> None:
        last, since = self._progress(), time.monotonic()
        while not is_over.wait(POLL_SECONDS):
            if (progress := self._progress()) != last:
                last, since = progress, time.monotonic()
            elif time.monotonic() - since > self._limit:
                stack = "".join(traceback.format_stack(sys._current_frames()[thread], NUM_FRAMES)).rstrip()
                self._warn(f"has been at one pass or update for {self._limit:g} s. It is here:\n{stack}")
                self._limit *= 2
