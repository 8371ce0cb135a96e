"""What users' code prints, on its way to the log."""

import asyncio
import codecs
import os
from contextlib import suppress
from pathlib import Path

from shared.runtime.logs import printable
from shared.runtime.teardown import Teardown

PIPE_BYTES = 1 << 20  # no pipe holds more
MAX_LOG_BYTES = 8 << 20


class WorkerOutput:
    """One pipe for all workers. Escaping its far end also covers what their C code and subprocesses write.

    A log that is full gets the suffix `.1`, in place of the one before it, so the newest output is always kept.
    """

    def __init__(self, path: Path, teardown: Teardown) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._log = path.open("ab", buffering=0)
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._reader, self.pipe = os.pipe()
        os.set_blocking(self._reader, False)
        asyncio.get_running_loop().add_reader(self._reader, self._copy)
        teardown.push("closing the workers' log", self._close)

    def _copy(self) -> None:
        with suppress(OSError):  # the pipe is empty, or the disk is full, which the run's own files will report
            text = printable(self._decoder.decode(os.read(self._reader, PIPE_BYTES))).encode()
            if self._log.tell() + len(text) > MAX_LOG_BYTES:
                self.path.replace(f"{self.path}.1")
                full, self._log = self._log, self.path.open("ab", buffering=0)
                full.close()
            self._log.write(text)

    async def _close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._reader)
        self._copy()
        self._log.close()
        os.close(self._reader)
        os.close(self.pipe)
