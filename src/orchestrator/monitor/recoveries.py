"""`recoveries.jsonl`: each time that a run went on after a fault. No rewind removes a line."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shared.runtime.logs import log
from shared.runtime.teardown import Teardown


class RecoveryLog(logging.Handler):
    """Collects the records that are logged with `extra=RECOVERY`."""

    def __init__(self, path: Path, teardown: Teardown) -> None:
        super().__init__()
        self._path = path
        self._early: list[logging.LogRecord] = []
        self._step: Callable[[], int] | None = None
        log.addHandler(self)
        teardown.push("closing the log of recoveries", self._remove)

    def begin(self, step: Callable[[], int]) -> None:
        """Nothing is written until the run has a step, and is sure to start."""
        self._step = step
        for record in self._early:
            self.emit(record)

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "is_recovery", False):
            return
        if not self._step:
            return self._early.append(record)
        line = {"step": self._step(), "time": record.created, "text": record.getMessage().removeprefix("Recovered: ")}
        with suppress(OSError), self._path.open("ab") as file:  # the metrics will report a full disk
            file.write(json.dumps(line).encode() + b"\n")

    async def _remove(self) -> None:
        log.removeHandler(self)
