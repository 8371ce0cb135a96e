"""Starting `trainer.ranks` ranks on this machine, and watching them."""

import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack

from shared.config import Config
from shared.config.handover import popen_with_config
from shared.errors import TandemError, describe_exit
from shared.runtime import exit_reason
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log
from shared.runtime.processes import is_child, kill_group, stop_signals
from trainer.world import STORE_VARIABLE

FOLLOW_SECONDS = 3  # for the other ranks to end once one has failed


class _RankKilled(TandemError):
    """By a signal, and not by an error that it would meet again."""


def run_ranks(config: Config, num_ranks: int) -> int:
    """Under `rl`, it is `rl` that starts them again."""
    for _ in range(0 if is_child() else config.ckpt.max_restarts):
        try:
            return _run_once(config, num_ranks)
        except _RankKilled as error:
            log.warning(f"Starting the ranks again: {error}")
    return _run_once(config, num_ranks)


def _run_once(config: Config, num_ranks: int) -> int:
    """Ranks meet through a file, where torchrun's own rendezvous would listen on every interface."""
    with tempfile.TemporaryDirectory(prefix="tandem-ranks-") as scratch, ExitStack() as stack:
        env = {STORE_VARIABLE: f"{scratch}/store", "WORLD_SIZE": str(num_ranks), "LOCAL_WORLD_SIZE": str(num_ranks)}
        processes = []
        for rank in map(str, range(num_ranks)):
            processes.append(popen_with_config("trainer", config, env | {"RANK": rank, "LOCAL_RANK": rank}))
            stack.callback(processes[-1].wait)
            stack.callback(kill_group, processes[-1].pid)  # callbacks run from the last to the first
        return _watch(processes, RunFolder(config.output_dir))


def _watch(processes: list[subprocess.Popen[bytes]], run: RunFolder) -> int:
    """torchrun would answer a dead rank with SIGTERM to the others, which they take for a preemption."""

    def forward(signum: int, frame: object) -> None:
        if signum == signal.SIGINT and not is_child():
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C ends the ranks at once
        processes[0].send_signal(signum)

    for signum in stop_signals():
        signal.signal(signum, forward)
    deadline = float("inf")
    while True:
        codes = [process.poll() for process in processes]
        for rank, code in enumerate(codes):
            if code is not None and code < 0:  # this explains whatever the other ranks report
                error = _RankKilled(f"rank {rank} {describe_exit(code)}")
                exit_reason.leave(run, error, overrule=True)
                raise error
        if any(codes):
            deadline = min(deadline, time.monotonic() + FOLLOW_SECONDS)
        if None not in codes or time.monotonic() > deadline:
            return next((code for code in codes if code), 0)
        time.sleep(0.05)
