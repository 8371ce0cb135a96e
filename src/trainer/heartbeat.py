"""Ranks checking on each other. A machine that is preempted or frozen closes no socket, and would be waited for."""

import os
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shared.config import Config
from shared.errors import TandemError
from shared.runtime import exit_reason
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log

BEAT_SECONDS = 0.25


class Heartbeat:
    """A thread that ends this rank when another falls silent. Every rank makes one, and stops it."""

    def __init__(self, config: Config) -> None:
        self._run, self._timeout = RunFolder(config.output_dir), config.trainer.heartbeat_timeout
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=self._timeout))
        self._is_done = False
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Returns when all ranks have called it."""
        self._is_done = True
        self._thread.join()

    def _beat(self) -> None:
        try:
            while True:
                num_working = torch.tensor(int(not self._is_done))
                dist.all_reduce(num_working, group=self._group)
                if not num_working:
                    return
                time.sleep(BEAT_SECONDS)
        except RuntimeError as cause:
            error = TandemError(f"a rank is gone, or was silent for {self._timeout:g} s: {cause}")
            log.error(str(error))
            exit_reason.leave(self._run, error)
            os._exit(error.exit_code)  # the main thread may be in a collective that nothing interrupts
