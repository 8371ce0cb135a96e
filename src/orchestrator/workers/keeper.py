"""A parent for the process that runs users' code, which sees to it that nothing is left when that process ends.

    orchestrator --spawn--> keeper --fork--> worker --> whatever the user's code starts

A process that loses its parent, such as a daemon, becomes the keeper's child, and so stays within its reach.
"""

import ctypes
import os
import resource
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

import psutil

from shared.runtime.processes import has_lost_parent, stop_signals

GRACE_SECONDS = 1  # for a worker to end by itself, once it gets no more calls
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def fork_under_keeper() -> None:
    """Returns in the new process alone. That is killed soon after the other end of standard input has closed."""
    adopt_orphans()
    if not (worker := os.fork()):
        return die_with_parent()
    outlive_stop_signals()
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGCONT)  # a keeper that was stopped is woken up to notice
    threading.Thread(target=_kill_when_dismissed, args=[worker], daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    kill_all_below()
    _exit_as(os.waitstatus_to_exitcode(ended[1]))


def has_company() -> bool:
    """In a worker: whether any process that its code started is still there."""
    return len(psutil.Process(os.getppid()).children(recursive=True)) > 1


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def kill_all_below() -> None:
    with suppress(ChildProcessError):  # none is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
                os.waitpid(-1, 0)


def outlive_stop_signals() -> None:
    """For a process with clearing up to do, since a scheduler signals all at once. Its children do not inherit this."""
    signals, parent, masks = stop_signals(), os.getpid(), threading.local()
    before = {signum: signal.signal(signum, _do_nothing) for signum in signals}

    def block() -> None:  # or a child that is signalled right after the fork would still ignore that
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def unblock() -> None:
        for signum in signals if os.getpid() != parent else []:
            if signal.getsignal(signum) is _do_nothing:
                signal.signal(signum, before[signum])
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)


def exit_if_forked(pid: int, error: BaseException | None) -> None:
    """A child of `os.fork` that leaves the user's function ends there, as it would at the end of a script."""
    if os.getpid() == pid:
        return
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        os._exit(error.code or 0)
    if error:
        sys.excepthook(type(error), error, error.__traceback__)
    os._exit(1 if error else 0)


def _do_nothing(signum: int, frame: object) -> None:
    """Unlike SIG_IGN, this does not pass to a program that the process starts."""


def _kill_when_dismissed(worker: int) -> None:
    hang_up = select.poll()
    hang_up.register(0, select.POLLHUP)
    while not (hang_up.poll(100) or has_lost_parent()):
        pass
    time.sleep(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


def _exit_as(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(abs(code))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
