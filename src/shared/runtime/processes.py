"""Starting Tandem's processes, and making sure that none outlives its parent."""

import asyncio
import ctypes
import gc
import io
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NoReturn

from shared.errors import Stopped, describe, exit_code_of
from shared.runtime.logs import log_to_terminal, printable

PARENT_VARIABLE = "_TANDEM_PARENT"
_PARENT = os.environ.pop(PARENT_VARIABLE, None)  # removed, so that no grandchild takes it for its own
_signal_without_parent = signal.SIGKILL
SAME_HASHES = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}  # a set then has one order in every process


def module_command(module: str) -> list[str]:
    # -P keeps the working directory off sys.path, where a user's `trainer.py` would shadow ours.
    return [sys.executable, "-P", "-m", module]


async def spawn(
    module: str, env: Mapping[str, str], log_path: Path | None = None, *, inherits: bool = True, **options: Any
) -> asyncio.subprocess.Process:
    """Start a module in a session of its own, so that Ctrl-C reaches only the process that the user started.

    It gets the variables in `env`, over those of this process if it `inherits`.
    """
    env = {**os.environ, **env} if inherits else env
    if log_path:
        log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("ab") if log_path else nullcontext() as output:
        return await asyncio.create_subprocess_exec(
            *module_command(module),
            env={**env, PARENT_VARIABLE: str(os.getpid()), "PYTHONUNBUFFERED": "1"},
            start_new_session=True,
            **{"stdin": asyncio.subprocess.DEVNULL, "stdout": output, "stderr": output, **options},
        )


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies
        os.killpg(pid, signal.SIGKILL)


async def kill(process: asyncio.subprocess.Process) -> None:
    """End a child from `spawn`, with whatever it started."""
    kill_group(process.pid)
    await process.wait()


def is_child() -> bool:
    """Whether Tandem started this process. A signal can then come twice: from a scheduler, and passed on."""
    return _PARENT is not None


def has_lost_parent() -> bool:
    return is_child() and str(os.getppid()) != _PARENT


def stop_signals() -> list[signal.Signals]:
    """Those that ask for an orderly stop, as schedulers do with SIGUSR1. Under nohup, SIGHUP does not."""
    is_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, *([] if is_nohup else [signal.SIGHUP])]


class _FinderWithoutTorch(PathFinder):
    @classmethod
    def find_spec(cls, fullname: str, *args: Any, **options: Any) -> ModuleSpec | None:
        # Also torchvision, torchcodec and the like, which libraries import if they find them.
        return None if fullname.startswith("torch") else super().find_spec(fullname, *args, **options)


def without_torch() -> None:
    """Make this process look as if torch were not installed. Its children, which run users' code, do see torch.

    transformers would load it just for a tokenizer, which costs seconds and half a gigabyte. None in `sys.modules`
    would block it too, but libraries take any entry there to mean that torch is loaded.
    """
    sys.meta_path[:] = [_FinderWithoutTorch if finder is PathFinder else finder for finder in sys.meta_path]


@contextmanager
def large_imports() -> Iterator[None]:
    """Keep the garbage collector away from what the block makes. It would walk all of that again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_rarely() -> None:
    """For a process that makes many small objects, and must not hold its event loop."""
    gc.set_threshold(20_000, 10, 100)


def _follow_parent() -> None:
    """End this process and its own children when its parent ends, even by SIGKILL."""
    if sys.platform == "linux":  # a process that was stopped is woken up to notice
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGCONT)
    while not has_lost_parent():
        time.sleep(0.1)
    os.killpg(0, _signal_without_parent)


def stop_with_parent(signum: signal.Signals) -> None:
    """From now on, the end of the parent brings this signal in place of SIGKILL."""
    global _signal_without_parent
    _signal_without_parent = signum


def run_program(main: Callable[[], int | None], *, outlive_sigterm_as_child: bool = False) -> NoReturn:
    """The frame of every entry point: turn the way that `main` ends into a message and an exit code."""

    def stop(signum: int, frame: object) -> None:
        if not (is_child() and outlive_sigterm_as_child):
            raise KeyboardInterrupt(signum)  # no library's `except Exception` can swallow this one

    if is_child():
        threading.Thread(target=_follow_parent, name="follow-parent", daemon=True).start()
    for signum in stop_signals():
        signal.signal(signum, stop)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for text that the locale cannot show
    log_to_terminal()
    with suppress(ValueError, OSError):  # each request in flight holds a socket
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536) if hard > 0 else 65536), hard))
    try:
        code = main() or 0
    except BrokenPipeError:  # as in `rl --help | head`
        code = 128 + signal.SIGPIPE
    except (Exception, KeyboardInterrupt) as caught:
        error = Stopped(caught.args[0] if caught.args else 2) if isinstance(caught, KeyboardInterrupt) else caught
        with suppress(OSError):  # the terminal may be gone
            print(printable(f"{'' if isinstance(error, Stopped) else 'error: '}{describe(error)}"), file=sys.stderr)
        code = exit_code_of(error)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)  # everything is closed by now; a thread stuck on a dead peer must not hold the exit
