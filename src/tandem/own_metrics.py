"""`metrics.jsonl` for a loop of the user's own."""

import time
from collections.abc import Mapping

from orchestrator.monitor.metrics_file import append_line, move_lines
from shared.errors import InputError
from shared.runtime.layout import RunFolder

_RESERVED = ("step", "time/step", "time/eval")


class OwnMetrics:
    """Once the loop goes back to an earlier step, the lines that this undoes move to superseded/."""

    def __init__(self, run: RunFolder, attempt: int) -> None:
        self._run, self._aside = run, run.superseded(attempt).root
        self._last_step: int | None = None  # that was written since the start
        self._num_rewinds = 0
        self._step_start = time.perf_counter()

    def write_step(self, step: int, metrics: Mapping[str, float]) -> None:
        start, self._step_start = self._step_start, time.perf_counter()
        self._go_back_to(step - 1)
        self._write(step, {**metrics, "time/step": self._step_start - start})

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if name := next((repr(name) for name in metrics if name in _RESERVED or not isinstance(name, str)), None):
            raise InputError(f"a metric cannot be named {name}: a name is text, other than {', '.join(_RESERVED)}")
        self._go_back_to(step)
        self._write(step, metrics)

    def _go_back_to(self, step: int) -> None:
        if self._last_step is None or step < self._last_step:
            self._num_rewinds += 1
            is_new_start = self._last_step is None and step == 0
            aside = self._aside / f"metrics_{self._num_rewinds}.jsonl"
            move_lines(self._run.metrics, lambda line: is_new_start or line["step"] > step, aside)

    def _write(self, step: int, metrics: Mapping[str, float]) -> None:
        append_line(self._run.metrics, {"step": step, **metrics})
        self._last_step = step
