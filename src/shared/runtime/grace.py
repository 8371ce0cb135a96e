"""The time that a process has to stop, once it is told to by SIGTERM."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from shared.runtime.files import PARTIAL
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log

POLL_SECONDS = 0.2


def end_after_grace(run: RunFolder, seconds: float, before_exit: Callable[[], object] = lambda: None) -> None:
    """Exit in `seconds`, whatever the other threads do. The time starts anew whenever a checkpoint grows.

    A save that is getting on is never cut short: whoever cannot wait for it sends SIGKILL.
    """

    def wait_and_exit() -> None:
        start = time.monotonic()
        size, deadline = _size_of_saves(run), start + seconds
        while time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            before, size = size, _size_of_saves(run)
            if size > before:  # reading it back for its checksums can take as long as writing it did
                deadline = (now := time.monotonic()) + seconds + (now - start)
        log.error(f"The run has not stopped within ckpt.grace_period = {seconds:g} s of SIGTERM, so it is ended now")
        before_exit()
        os._exit(128 + signal.SIGTERM)

    threading.Thread(target=wait_and_exit, name="grace", daemon=True).start()


def _size_of_saves(run: RunFolder) -> int:
    with suppress(OSError):  # it was committed meanwhile
        return sum(path.stat().st_size for path in run.checkpoints.glob(f"*{PARTIAL}/trainer/*"))
    return 0
