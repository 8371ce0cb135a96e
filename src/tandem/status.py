"""`tandem status` and `tandem watch`: a run's state and progress, from its folder alone."""

import json
import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from orchestrator.monitor.lines import progress_line
from orchestrator.monitor.metrics_file import is_evaluation, is_step, last_line, read_metrics
from orchestrator.monitor.overview import as_table, progress_text
from shared.config.toml_files import read_last_config
from shared.errors import InputError
from shared.runtime.layout import RunFolder, is_kept, steps_in
from shared.runtime.logs import printable
from shared.runtime.mailbox import existing_run
from shared.runtime.run_status import Overview, RunState, RunStatus, follow

_OF_THE_MOMENT = ("Buffer", "Server", "", "Now")  # rows that mean nothing once the run has ended


@dataclass(frozen=True)
class Snapshot:
    """What a run says of itself, with what its files say."""

    run: RunFolder
    status: RunStatus
    metrics: dict[str, Any] | None  # of the last step
    checkpoint: int | None

    @classmethod
    def of(cls, run: RunFolder, status: RunStatus) -> "Snapshot":
        return cls(run, status, last_line(run.metrics, is_step), max(steps_in(run.checkpoints), default=None))

    @property
    def step(self) -> int:
        return int(self.metrics["step"]) if self.metrics else self.checkpoint or 0

    @property
    def headline(self) -> str:
        return headline_of(str(self.run.root), self.status, f"at step {self.step}")

    @property
    def has_ended_well(self) -> bool:
        """It finished or was stopped, and its last step is in a checkpoint."""
        return self.status.state in (RunState.STOPPED, RunState.FINISHED) and self.step <= (self.checkpoint or 0)

    @property
    def overview(self) -> Overview:
        own = self.status.overview or Overview(self.step, _max_steps(self.run) or self.step, None, [])
        is_running = self.status.state is RunState.RUNNING
        rows = [row for row in own.rows if is_running or row[0] not in _OF_THE_MOMENT]
        rows += [("Changed", f"at step {each['step']}: {each['text']}") for each in read_metrics(self.run.changes)[-5:]]
        rows += [("Checkpoint", "none" if self.checkpoint is None else f"step {self.checkpoint}")]
        return Overview(self.step, own.last_step, own.step_seconds if is_running else None, rows)

    def as_line(self) -> str:
        """While it trains, the line that `rl` prints for a step."""
        if not (self.metrics and self.status.overview and self.status.state is RunState.RUNNING):
            return self.headline
        metrics = {name: math.nan if value is None else value for name, value in self.metrics.items()}
        return printable(progress_line(self.step, self.status.overview.last_step, metrics))

    def as_text(self) -> str:
        overview = self.overview
        rows = [*[("Step", progress_text(overview))] * bool(overview.last_step), *overview.rows]
        return printable("\n".join([self.headline, *(f"{title:<12}{text}" for title, text in rows)]))

    def as_json(self) -> str:
        status, overview = self.status, self.overview
        fields = {
            "state": status.state,
            "live": status.state.is_live,
            "reason": status.reason,
            "host": status.host or None,
            "step": self.step,
            "last_step": status.overview.last_step if status.overview else _max_steps(self.run),
            "seconds_left": overview.seconds_left,
            "checkpoint": self.checkpoint,
            "changes": [
                {key: each[key] for key in ("step", "key", "value")} for each in read_metrics(self.run.changes)
            ],
            "metrics": self.metrics,
            "evaluation": last_line(self.run.metrics, is_evaluation),
        }
        return json.dumps(fields, indent=2)


def headline_of(name: str, status: RunStatus, progress: str) -> str:
    where = f" on {status.host}" if status.state.is_live else ""
    reason = (status.reason or "").removeprefix(f"{status.state} ")
    why = f":\n{reason}" if "\n" in reason else f" ({reason})" if reason else ""
    return printable(f"{name}: {status.state}{where} {progress}{why}")


def statuses(folder: RunFolder) -> Iterator[RunStatus]:
    """Those of a run or a sweep, from now on. There is at least one, and all but the last are live."""
    status = None
    for status in follow(folder):
        yield status
    if not status:
        yield _without_a_status(folder)


def snapshots(run_dir: Path) -> Iterator[Snapshot]:
    run = existing_run(run_dir)
    return (Snapshot.of(run, status) for status in statuses(run))


def watch(run_dir: Path, console: Console) -> RunState:
    """Show the run until it ends: as a live view in a terminal, and anywhere else as a line for each change."""
    last_shown = ""
    with Live(console=console, auto_refresh=False, transient=True) if console.is_interactive else nullcontext() as live:
        for snapshot in snapshots(run_dir):
            if live:
                live.update(Group(Text(snapshot.headline), as_table(snapshot.overview)), refresh=True)
            elif snapshot.status.state.is_live and (line := snapshot.as_line()) != last_shown:
                print(last_shown := line, file=console.file, flush=True)
    print(snapshot.as_text(), file=console.file)
    return snapshot.status.state


def _without_a_status(run: RunFolder) -> RunStatus:
    if run.is_sweep:
        return RunStatus("", "", None, RunState.UNKNOWN, "it has left no status")
    end = _max_steps(run)
    if end and end == max(steps_in(run.checkpoints), default=None) and is_kept(run.weights_at(end)):
        return RunStatus("", "", None, RunState.FINISHED)
    reason = "it has left no status: it is from a mirror, from an earlier release, or of a loop of your own"
    return RunStatus("", "", None, RunState.UNKNOWN, reason)


def _max_steps(run: RunFolder) -> int | None:
    with suppress(InputError):
        return read_last_config(run).get("max_steps")
    return None
