"""`tandem stop` and `tandem set`: asking something of a live run through its folder, and waiting for the outcome."""

import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from shared.config.cli import split_args
from shared.config.live_keys import LIVE_KEYS, check_can_change
from shared.errors import InputError, TandemError
from shared.runtime.layout import RunFolder
from shared.runtime.run_status import Request, RunState, RunStatus, mailbox_of
from tandem.status import Snapshot, snapshots

Seen = TypeVar("Seen", Snapshot, RunStatus)


def stop(run_dir: Path, timeout: float, say: Callable[[str], object]) -> None:
    """Returns once the run has ended with its last step in a checkpoint, or at once if it had ended before."""
    following = snapshots(run_dir)
    first = last = next(following)
    if first.status.state in (RunState.FROZEN, RunState.UNKNOWN):
        raise TandemError(f"the run does not answer, so it was not stopped. {first.headline}")
    if not first.status.state.is_live:
        say(f"There is nothing to stop. {first.headline}")
        return
    post(first.run, first.status, stop=True)
    say(f"Asked the run to stop at step {first.step}. Waiting for its checkpoint.")
    for last in within(timeout, following, "the run has not stopped yet, and goes on stopping"):
        if last.status.launch != first.status.launch:
            say("The run has ended, and another has started in its folder.")
            return
    saved = "It has no checkpoint" if last.checkpoint is None else f"Its last checkpoint is of step {last.checkpoint}"
    if not last.has_ended_well:
        raise TandemError(f"{last.headline}\n{saved}.")
    hint = ". Continue it with --ckpt.resume-step latest" * (last.status.state is RunState.STOPPED)
    say(f"{last.headline}\n{saved}{hint}.")


def set_keys(run_dir: Path, args: list[str], timeout: float, say: Callable[[str], object]) -> None:
    """`args` are flags, as `rl` takes them. Returns once the run has stored all of them, and raises if it took none."""
    files, flags = split_args(args) if args and args[0].startswith("--") else ([], [])
    if files or not flags:
        raise InputError(
            f"name each key as a flag, such as --trainer.optim.lr 2e-5. These can change: {', '.join(LIVE_KEYS)}."
        )
    check_can_change(dict(flags))
    following = snapshots(run_dir)
    first = last = next(following)
    if first.status.state.is_live:
        request = post(first.run, first.status, settings=dict(flags))
        if first.status.state is RunState.STARTING:
            say("The run is starting. Waiting until it can take the change.")
        for last in within(timeout, following, "the run has not answered yet, and may still take the change"):
            if answer := last.status.answers.get(request.id):
                if answer.is_refusal:
                    raise InputError(answer.text)
                say(answer.text)
                return
            if last.status.launch != request.launch:
                raise TandemError("the run ended before it took the change, and another has started in its folder")
    raise TandemError(f"no live run took the change. Give these flags to a resume instead.\n{last.headline}")


def post(run: RunFolder, to: RunStatus, *, stop: bool = False, settings: dict[str, str] | None = None) -> Request:
    request = Request(to.launch, secrets.token_hex(8), stop, settings or {})
    mailbox_of(run).post([msgspec.json.encode(request).decode()])
    return request


def within(timeout: float, following: Iterator[Seen], otherwise: str) -> Iterator[Seen]:
    deadline = time.monotonic() + timeout
    for seen in following:
        yield seen
        status = seen if isinstance(seen, RunStatus) else seen.status
        if status.state.is_live and time.monotonic() > deadline:
            raise TandemError(f"after {timeout:g} s {otherwise}")
