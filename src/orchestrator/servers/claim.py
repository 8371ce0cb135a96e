"""A run's claim on a server, which keeps other runs off it.

The claim is written before the name of the weights in the server's label, the one piece of state that stock vLLM keeps
for its clients: `held:FOLDER.START.RENEWAL/WEIGHTS`. Its holder keeps renewing it. Another run watches the label, so no
clocks are compared: a claim that changes is alive, and one that stays the same for LAPSE_SECONDS has lapsed.

A run writes its claim before it touches the weights, and overwrites only a label that it has just read as its own. So
if the label is still its own after a reply, no other run's weights had a part in that reply.
"""

import asyncio
import hashlib
import re
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from orchestrator.servers.engine import Reloading, ServerError
from shared.errors import InputError
from shared.runtime.logs import log
from shared.runtime.tasks import now

RENEW_SECONDS, LAPSE_SECONDS = 3.0, 30.0
WATCH_SECONDS = 0.25


class Label(NamedTuple):
    """A server's label in parts. With no claim, all but `weights` are empty."""

    folder: str
    start: str
    renewal: str
    weights: str

    @classmethod
    def parse(cls, text: str) -> "Label":
        found = re.fullmatch(r"held:(\w+)\.(\w+)\.(\d+)/(.*)", text)
        return cls(*found.groups()) if found else cls("", "", "", text)

    def __str__(self) -> str:
        return f"held:{self.folder}.{self.start}.{self.renewal}/{self.weights}" if self.start else self.weights


class Claim:
    """All reading and writing of one server's label."""

    def __init__(self, engine: Reloading, run_folder: Path, timeout: float) -> None:
        self._engine, self._timeout = engine, timeout
        self._folder, self._start = _name_of(run_folder), secrets.token_hex(4)
        self._is_held = self._was_held = False
        self._turn = asyncio.Lock()
        self._num_writes, self._written_at = 0, 0.0
        self._num_reads = self._last_good_read = 0
        self._rival: Label | None = None  # another run's claim, as it was last seen
        self._seen_at = self._unchanged_seconds = 0.0

    async def wait_until_free(self, timeout: float) -> None:
        """At the start of a run. Raises InputError if a live run has the server."""
        with suppress(ServerError):  # the checks of a server that joins say what is wrong with it
            first = label = Label.parse(await self._engine.read_label(timeout))
            if not self._is_free(label):
                log.info(
                    f"Another run has claimed {self._engine.url}. Waiting up to {LAPSE_SECONDS:g} s for it to lapse"
                )
            while not self._is_free(label):
                if label != first:
                    raise InputError(f"{self._in_use}: wait for that run to end, or use other servers.")
                await asyncio.sleep(WATCH_SECONDS)
                label = Label.parse(await self._engine.read_label(timeout))

    async def require_free(self) -> Label:
        """Raises ServerError if another run has the server."""
        label = await self._read()
        if not self._is_free(label):
            raise ServerError(self._in_use)
        return label

    async def take(self) -> None:
        async with self._turn:
            await self._write((await self.require_free()).weights)
            self._is_held = self._was_held = True

    async def confirm(self) -> None:
        """Raises ServerError unless the server has been ours from `take` until now. Callers share a read."""
        num_earlier_reads = self._num_reads
        async with self._turn:
            if self._last_good_read <= num_earlier_reads:
                await self._read_own()

    async def name_weights(self, weights: str) -> None:
        async with self._turn:
            await self._read_own()
            await self._write(weights)

    async def renew(self) -> None:
        """Call often."""
        async with self._turn:
            if self._is_held and now() - self._written_at >= RENEW_SECONDS:
                await self._write((await self._read_own()).weights)

    async def release(self) -> None:
        async with self._turn:
            if self._is_held:
                label, self._is_held = await self._read_own(), False
                await self._engine.write_label(label.weights)

    @property
    def is_lost(self) -> bool:
        return self._was_held and not self._is_held

    @property
    def _in_use(self) -> str:
        return f"{self._engine.url} is in use by another run"

    def _is_free(self, label: Label) -> bool:
        """True of no claim, our own, a lapsed one, and that of an earlier start in our folder, whose lock we hold."""
        if label.start in ("", self._start) or (label.folder == self._folder and not self._was_held):
            return True
        # A server that is slow to answer us holds up the renewals too, so a long gap counts as a short one.
        gap = min(now() - self._seen_at, RENEW_SECONDS)
        self._unchanged_seconds = self._unchanged_seconds + gap if label == self._rival else 0
        self._rival, self._seen_at = label, now()
        return self._unchanged_seconds >= LAPSE_SECONDS

    async def _read(self) -> Label:
        """Reads again if the answer was late, as when this process was suspended, since it may be out of date."""
        for _ in range(2):
            asked_at = now()
            text = await self._engine.read_label(self._timeout)
            if now() - asked_at < RENEW_SECONDS:
                break
        return Label.parse(text)

    async def _read_own(self) -> Label:
        self._num_reads += 1
        if (label := await self._read()).start != self._start:
            self._is_held = False
            restarted = f"{self._engine.url} holds the weights {label.weights!r}: it restarted, or another run used it"
            raise ServerError(self._in_use if label.start else restarted)
        self._last_good_read = self._num_reads
        return label

    async def _write(self, weights: str) -> None:
        self._num_writes += 1
        await self._engine.write_label(str(Label(self._folder, self._start, str(self._num_writes), weights)))
        self._written_at = now()


def _name_of(folder: Path) -> str:
    """The same for each start of a run on this machine, and another for a copy of its folder."""
    try:
        found = folder.stat()
    except OSError:
        return secrets.token_hex(6)
    place = (socket.gethostname(), folder.resolve(), found.st_dev, found.st_ino)
    return hashlib.blake2b(repr(place).encode(), digest_size=6).hexdigest()
