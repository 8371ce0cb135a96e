"""Talking to a live run through its folder: commands add lines to one file, and the run keeps rewriting another.

A run is taken to be alive while that second file changes, as timed by the reader's own clock. So this works between
machines that share nothing but the folder.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from shared.errors import InputError
from shared.runtime.files import publishing, writing
from shared.runtime.layout import RunFolder

Reply = TypeVar("Reply")
POLL_SECONDS, SILENCE_SECONDS = 0.05, 15.0


def existing_run(run_dir: Path) -> RunFolder:
    run = RunFolder(run_dir)
    if run.lock.exists() or run.identity.exists():
        return run
    if run.is_sweep:
        names = sorted(path.name for path in run_dir.iterdir() if RunFolder(path).identity.exists())
        raise InputError(
            f"{run_dir} holds a sweep, which only `status`, `stop` and `report` take as a whole. "
            f"Name one of the runs in it: {', '.join(names) or 'none has begun'}"
        )
    raise InputError(f"{run_dir} is not a run folder")


@dataclass(frozen=True)
class Mailbox(Generic[Reply]):
    """The two files. Each reply must differ from the one before it."""

    requests_file: Path
    reply_file: Path
    kind: type[Reply]

    def post(self, lines: list[str]) -> None:
        with writing(self.requests_file), self.requests_file.open("a", encoding="utf-8") as file:
            file.write("".join(f"\n{line}" for line in lines))  # one write, and a line of its own after any ending

    def requests(self) -> list[str]:
        try:
            return self.requests_file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        except FileNotFoundError:
            return []

    def reply(self, reply: Reply) -> None:
        with publishing(self.reply_file, durable=False) as partial:
            partial.write_bytes(msgspec.json.encode(reply))

    def last_reply(self) -> Reply | None:
        """A power cut may have left an empty file, which counts as none."""
        try:
            return msgspec.json.decode(self.reply_file.read_bytes(), type=self.kind)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def new_replies(self, may_come: Callable[[], bool] = lambda: True) -> Iterator[Reply]:
        """Each that is written from now on, until none comes for too long or `may_come` knows that none will."""
        last, changed_at, is_open = self.last_reply(), time.monotonic(), True
        while is_open:
            is_open = may_come() and time.monotonic() - changed_at < SILENCE_SECONDS
            time.sleep(POLL_SECONDS)
            if (reply := self.last_reply()) and reply != last:
                yield reply
                last, changed_at, is_open = reply, time.monotonic(), True
