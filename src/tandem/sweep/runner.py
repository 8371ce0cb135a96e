"""Running a sweep's unfinished runs, each as an `rl` process in a free slot."""

import asyncio
import fcntl
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shared.config import Config
from shared.config.handover import spawn_with_config
from shared.errors import InputError, Stopped, describe_exit
from shared.runtime.beacon import Beacon
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log
from shared.runtime.processes import stop_signals
from shared.runtime.run_status import RunState
from shared.runtime.tasks import together
from tandem.sweep.grid import describe
from tandem.sweep.record import Entry
from tandem.sweep.slots import Slot


@contextmanager
def claim(root: Path) -> Iterator[tuple[int, Beacon]]:
    """Hold the folder against other sweeps. Yields a descriptor for the runs to inherit, and the sweep's status.

    Runs outlive a sweep that is killed, for as long as they take to save. Their lock makes the next sweep wait.
    """
    try:
        root.mkdir(parents=True, exist_ok=True)
        own, of_runs = (root / ".sweep.lock").open("w"), (root / ".runs.lock").open("w")
    except OSError as error:
        raise InputError(f"output_dir: cannot write in {root}: {error.strerror}") from None
    with own, of_runs:
        if not _try_lock(own.fileno()):
            raise InputError(f"a live sweep is using {root}. Stop it, or choose another output_dir.")
        with Beacon(RunFolder(root)) as beacon:  # it turns `tandem stop` into a SIGTERM
            if not _try_lock(of_runs.fileno()):
                log.info("Waiting for the runs of the last sweep to save and stop")
                fcntl.flock(of_runs, fcntl.LOCK_EX)
            yield of_runs.fileno(), beacon


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


class Runner:
    """Sets each entry's state, and calls `on_end` after it. A signal goes on to the runs, which then save."""

    def __init__(self, runs: list[tuple[Entry, Config]], lock: int, beacon: Beacon, on_end: Callable[[], None]) -> None:
        self._waiting, self._lock, self._beacon, self._on_end = deque(runs), lock, beacon, on_end
        self._processes: list[asyncio.subprocess.Process] = []
        self._signals: list[int] = []

    async def run(self, slots: list[Slot]) -> None:
        for signum in stop_signals():
            asyncio.get_running_loop().add_signal_handler(signum, self._on_signal, signum)
        self._beacon.update(state=RunState.RUNNING)
        await together(map(self._work_in, slots))
        if self._signals:
            raise Stopped(self._signals[0])

    async def _work_in(self, slot: Slot) -> None:
        while self._waiting and not self._signals:
            await self._train(*self._waiting.popleft(), slot)
            self._on_end()

    async def _train(self, entry: Entry, config: Config, slot: Slot) -> None:
        name, output = describe(entry.values), RunFolder(config.output_dir).log("rl")
        log.info(f"Running {name} on {slot}, in {config.output_dir}")
        start = output.stat().st_size if output.exists() else 0
        process = await spawn_with_config("tandem.launcher", config, slot.variables, output, pass_fds=[self._lock])
        self._processes.append(process)
        with suppress(ProcessLookupError):
            slot.confine(process.pid)
            for signum in self._signals[:1]:  # it came while the process was starting
                process.send_signal(signum)
        code = await process.wait()
        if code == 0:
            entry.state, entry.error = "finished", ""
            log.info(f"Finished {name}")
        elif self._signals or code - 128 in stop_signals():
            entry.state, entry.error = "unfinished", ""
            log.info(f"Stopped {name}")
        else:
            entry.state, entry.error = "failed", _last_error(output, start) or f"rl {describe_exit(code)}"
            log.warning(f"Failed {name}: {entry.error}\nIts output is in {output}")

    def _on_signal(self, signum: int) -> None:
        if not self._signals:
            log.info("Stopping the runs, each with a checkpoint. The same command goes on from there.")
        self._signals.append(signum)
        self._beacon.update(state=RunState.STOPPING)
        for process in self._processes:
            with suppress(ProcessLookupError):
                process.send_signal(signum)


def _last_error(output: Path, start: int) -> str:
    """Its first line, and its last, which in a traceback names the exception."""
    text = output.read_bytes()[start:].decode(errors="replace") if output.exists() else ""
    *before, message = re.split(r"(?m)^(?:[\d:]+ )?error: ", text)
    lines = message.strip().splitlines() if before else []
    return " ... ".join(dict.fromkeys(line.strip()[:300] for line in lines[:1] + lines[-1:]))
