"""`tandem status` and `tandem stop` on a sweep's folder, where the sweep keeps a status as a run does."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shared.errors import TandemError
from shared.runtime.layout import RunFolder
from shared.runtime.logs import printable
from shared.runtime.run_status import RunState, RunStatus, mailbox_of
from tandem.status import Snapshot, headline_of, snapshots, statuses
from tandem.steer import nothing_to_stop, stop_and_wait
from tandem.sweep.record import Record


@dataclass(frozen=True)
class SweepSnapshot:
    """What a sweep says of itself, with what its runs say."""

    root: Path
    status: RunStatus
    runs: dict[str, Snapshot | None]  # by folder, with None for one that has not begun

    @classmethod
    def of(cls, root: Path, status: RunStatus) -> "SweepSnapshot":
        folders = [RunFolder(root / entry.folder) for entry in Record.read(root).runs]
        runs = {run.root.name: next(snapshots(run.root)) if run.lock.exists() else None for run in folders}
        return cls(root, status, runs)

    def as_text(self) -> str:
        num_finished = sum(run.status.state is RunState.FINISHED for run in self.runs.values() if run)
        head = headline_of(f"The sweep {self.root}", self.status, f"with {num_finished} of {len(self.runs)} runs done")
        lines = [run.headline if run else f"{self.root / name}: not begun" for name, run in self.runs.items()]
        return printable("\n".join([head, *lines]))

    def as_json(self) -> str:
        runs = {name: json.loads(run.as_json()) if run else None for name, run in self.runs.items()}
        state, reason, host = self.status.state, self.status.reason, self.status.host or None
        fields = {"state": state, "live": state.is_live, "reason": reason, "host": host, "runs": runs}
        return json.dumps(fields, indent=2)


def sweep_status(root: Path) -> SweepSnapshot:
    return SweepSnapshot.of(root, next(statuses(RunFolder(root))))


def stop_sweep(root: Path, timeout: float, say: Callable[[str], object]) -> None:
    """Returns once the sweep has ended and its runs have saved, or at once if it had ended before."""
    folder = RunFolder(root)
    first = next(statuses(folder))
    if not first.state.is_live:
        say(nothing_to_stop(folder, first, SweepSnapshot.of(root, first).as_text()))
        return
    before = _last_words(root)
    announcement = "Asked the sweep to stop. Waiting for the checkpoints of its runs."
    if not (last := stop_and_wait(folder, first, announcement, timeout, say)):
        return
    end = SweepSnapshot.of(root, last)
    were_live = {name: end.runs[name] for name, status in _last_words(root).items() if status != before.get(name)}
    if lost := [name for name, run in were_live.items() if run and not run.has_ended_well]:
        raise TandemError(f"{end.as_text()}\nThese did not stop with their last step saved: {', '.join(lost)}.")
    if last.state not in (RunState.STOPPED, RunState.FINISHED):
        raise TandemError(end.as_text())
    say(end.as_text() + "\nThe same `tandem sweep` command goes on from there." * (last.state is RunState.STOPPED))


def _last_words(root: Path) -> dict[str, RunStatus | None]:
    return {entry.folder: mailbox_of(RunFolder(root / entry.folder)).last_reply() for entry in Record.read(root).runs}
