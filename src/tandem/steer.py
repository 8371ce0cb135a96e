"""`tandem stop` and `tandem set`: asking something of a live run through its folder, and waiting for the outcome."""

import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from shared.config.cli import split_args
from shared.config.live_keys import LIVE_KEYS, check_can_change
from shared.errors import InputError, TandemError
from shared.runtime.layout import RunFolder
from shared.runtime.mailbox import existing_run
from shared.runtime.run_status import Request, RunState, RunStatus, mailbox_of
from tandem.status import Snapshot, snapshots, statuses


def stop(run_dir: Path, timeout: float, say: Callable[[str], object]) -> None:
    """Returns once the run has ended with its last step in a checkpoint, or at once if it had ended before."""
    first = next(snapshots(run_dir))
    if not first.status.state.is_live:
        say(nothing_to_stop(first.run, first.status, first.headline))
        return
    announcement = f"Asked the run to stop at step {first.step}. Waiting for its checkpoint."
    if not (status := stop_and_wait(first.run, first.status, announcement, timeout, say)):
        return
    last = Snapshot.of(first.run, status)
    saved = "It has no checkpoint" if last.checkpoint is None else f"Its last checkpoint is of step {last.checkpoint}"
    if not last.has_ended_well:
        raise TandemError(f"{last.headline}\n{saved}.")
    hint = ". Continue it with --ckpt.resume-step latest" * (last.status.state is RunState.STOPPED)
    say(f"{last.headline}\n{saved}{hint}.")


def nothing_to_stop(folder: RunFolder, status: RunStatus, description: str) -> str:
    """What to say of a run or sweep that is not live. Raises unless it is known to have ended."""
    if status.state in (RunState.FROZEN, RunState.UNKNOWN):
        raise TandemError(f"the {_kind_of(folder)} does not answer, so it was not stopped. {description}")
    return f"There is nothing to stop. {description}"


def stop_and_wait(
    folder: RunFolder, live: RunStatus, announcement: str, timeout: float, say: Callable[[str], object]
) -> RunStatus | None:
    """The last status of the run or sweep, or None if another has started in its folder by then."""
    _post(folder, live, stop=True)
    say(announcement)
    kind = _kind_of(folder)
    for status in _statuses_within(timeout, folder, f"the {kind} has not stopped yet, and goes on stopping"):
        if status.launch != live.launch:
            say(f"The {kind} has ended, and another has started in its folder.")
            return None
    return status


def set_keys(run_dir: Path, args: list[str], timeout: float, say: Callable[[str], object]) -> None:
    """`args` are flags, as `rl` takes them. Returns once the run has stored all of them, and raises if it took none."""
    files, flags = split_args(args) if args and args[0].startswith("--") else ([], [])
    if files or not flags:
        raise InputError(
            f"name each key as a flag, such as --trainer.optim.lr 2e-5. These can change: {', '.join(LIVE_KEYS)}."
        )
    check_can_change(dict(flags))
    run = existing_run(run_dir)
    status = next(statuses(run))
    if status.state.is_live:
        request = _post(run, status, settings=dict(flags))
        if status.state is RunState.STARTING:
            say("The run is starting. Waiting until it can take the change.")
        for status in _statuses_within(timeout, run, "the run has not answered yet, and may still take the change"):
            if answer := status.answers.get(request.id):
                if answer.is_refusal:
                    raise InputError(answer.text)
                say(answer.text)
                return
            if status.launch != request.launch:
                raise TandemError("the run ended before it took the change, and another has started in its folder")
    headline = Snapshot.of(run, status).headline
    raise TandemError(f"no live run took the change. Give these flags to a resume instead.\n{headline}")


def _post(run: RunFolder, to: RunStatus, *, stop: bool = False, settings: dict[str, str] | None = None) -> Request:
    request = Request(to.launch, secrets.token_hex(8), stop, settings or {})
    mailbox_of(run).post([msgspec.json.encode(request).decode()])
    return request


def _statuses_within(timeout: float, folder: RunFolder, otherwise: str) -> Iterator[RunStatus]:
    deadline = time.monotonic() + timeout
    for status in statuses(folder):
        yield status
        if status.state.is_live and time.monotonic() > deadline:
            raise TandemError(f"after {timeout:g} s {otherwise}")


def _kind_of(folder: RunFolder) -> str:
    return "sweep" if folder.is_sweep else "run"
