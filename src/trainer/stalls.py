"""Saying where the trainer is when it has stopped getting on, as in a loss that blocks."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

POLL_SECONDS = 0.25
NUM_FRAMES = 8  # the innermost ones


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
