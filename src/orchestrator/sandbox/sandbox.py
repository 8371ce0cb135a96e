"""`Sandbox`: a place for the model's code, with no network, none of the user's files or variables, and limits.

    Sandbox --socket--> bubblewrap or a container --> inside/supervisor.py, as process 1 --> commands

A backend only starts the supervisor, so every method works the same in all of them.
"""

import io
import marshal
import os
import site
import socket
import subprocess
import tarfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from types import CodeType
from typing import IO, Any, Self

from orchestrator.sandbox import bubblewrap, container
from orchestrator.sandbox.defaults import TABLE
from orchestrator.sandbox.launch import SOCKET, Launch
from shared.config.sandbox import SandboxConfig
from shared.errors import SandboxError, SandboxStartError

__all__ = ["Outcome", "Sandbox", "SandboxError", "require_sandbox"]

PATIENCE_SECONDS = 120  # for the supervisor to start, to answer after a command's time is up, or to end
_BOOT = """import marshal, os, sys
code, size = b"", int(sys.argv[1])
while len(code) < size: code += os.read(0, size - len(code)) or sys.exit()
exec(marshal.loads(code))"""
_SHELL = """while IFS= read -r -d '' -u 100 __command; do
for __once in 1; do eval "$__command" 100<&- 101>&-; done; __code=$?; set +e; builtin echo $__code >&101; done"""
_WRITE = """import os, sys
path, _, data = sys.stdin.buffer.read().partition(b"\\0")
os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
with open(path, "wb") as file: file.write(data)"""
_READ = "import sys; sys.stdout.buffer.write(open(sys.stdin.buffer.read(), 'rb').read())"
_VARIABLES = {"LANG": "C.UTF-8", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Outcome:
    """How a command ended."""

    exit_code: int  # negative for a signal
    stdout: str
    stderr: str
    limit: str | None = None  # that it passed: "time", "memory", "processes", "disk" or "output"
    ends_session: bool = False  # the next call to `bash` or `python` starts anew

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and not self.limit


class Sandbox:
    """Takes the keys of [env.sandbox]. In a reward or a tool, that table gives the defaults.

    What a command does never raises: see its `Outcome`. `SandboxError` means that the sandbox itself has failed.
    With `relay`, a port and a Unix socket, what connects to that port on the loopback inside reaches the socket.
    With `program`, one of this machine's is brought along, and the attribute `program` has the words that start it.
    In an image, the attribute `user` is who runs the next commands. It starts as the image's USER.
    """

    def __init__(self, *, relay: tuple[int, Path] | None = None, program: Path | None = None, **settings: Any) -> None:
        hidden = [*TABLE.get("hidden", []), *settings.get("hidden", [])]
        self.settings = SandboxConfig.model_validate(TABLE | settings | {"hidden": hidden})
        self._turn = threading.Lock()
        backend = container.launch if self.settings.image else bubblewrap.launch
        try:
            launch = backend(self.settings, relay[1] if relay else None, program)
            self.program, self.user = launch.program, launch.image.user if launch.image else None
            self._start(launch)
            if relay:
                self.transfer(_source("relay"), f"{relay[0]} {SOCKET}".encode(), "open its port")
        except (SandboxError, OSError) as error:
            raise SandboxStartError(str(error)) from None

    def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes = b"",
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> Outcome:
        """A line for bash, or a program and its arguments. What it starts in the background goes on."""
        program = ["bash", "-c", command] if isinstance(command, str) else list(map(str, command))
        return self._outcome(program, stdin, timeout, env={**(env or {})}, cwd=cwd)

    def bash(self, command: str, *, timeout: float | None = None) -> Outcome:
        """In one shell, which keeps its folder and variables until it exits or passes a limit."""
        return self._in_session(["bash", "-c", _SHELL], command, timeout)

    def python(self, code: str, *, timeout: float | None = None) -> Outcome:
        """In one interpreter, in the same way. The value of a final expression is printed."""
        return self._in_session(["python3", "-u", "-c", _source("interpreter")], code, timeout)

    def run_script(self, source: str, *, stdin: str | bytes = b"", timeout: float | None = None) -> Outcome:
        """Python of your own, in a fork of the supervisor. That saves an interpreter's start, and works in any image.

        No other process can read the memory or the descriptors of the script, or of its forks.
        """
        return self._outcome(_compiled(source), stdin, timeout)

    def write(self, path: str, content: str | bytes) -> None:
        """Makes its folders too. Raises OSError if the file cannot be written."""
        self.transfer(_WRITE, os.fsencode(path) + b"\0" + _as_bytes(content), f"write {path}")

    def read(self, path: str) -> bytes:
        """Raises OSError if the file cannot be read."""
        return self.transfer(_READ, os.fsencode(path), f"read {path}")

    def copy_in(self, folder: str | Path, to: str = ".") -> None:
        """What a folder of this machine holds, with its modes and links."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path in sorted(Path(folder).iterdir()):
                tar.add(path, path.name, filter=_without_owner)
        self.transfer(_source("unpack"), os.fsencode(to) + b"\n" + archive.getvalue(), f"copy {folder} to {to}")

    def transfer(self, source: str, stdin: bytes, action: str) -> bytes:
        """`run_script` for moving bytes in and out. If it fails, an OSError says that it cannot do the `action`."""
        most = self.settings.disk_mb << 20
        code, limit, stdout, stderr = self._request(_compiled(source), stdin, None, max_output=most)
        if code or limit:
            why = f"it passed the limit on {limit}" if limit else _as_text(stderr).strip().rpartition("\n")[2]
            kind = FileNotFoundError if why.startswith("FileNotFoundError") else OSError
            raise kind(f"the sandbox cannot {action}: {why:.300}")
        return stdout

    def end_processes(self) -> bool:
        """Kill all of them, wherever they are. The files stay. Returns whether the sandbox is now as it began."""
        return self._ask(PATIENCE_SECONDS, _frame(marshal.dumps({"program": None})))[0] == 0

    def close(self) -> None:
        """Returns once nothing of it is left. Another thread may call this during a command."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _start(self, launch: Launch) -> None:
        supervisor = marshal.dumps(_compiled(_source("supervisor")))
        settings = marshal.dumps(_for_supervisor(self.settings, launch))
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        try:
            process = subprocess.Popen(
                [*launch.command, "-s", "-S", "-P", "-B", "-X", "utf8", "-c", _BOOT, str(len(supervisor))],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                env=launch.env,
                pass_fds=launch.descriptors,
                start_new_session=True,
            )
        except OSError as error:
            raise SandboxError(f"the sandbox did not start: {error}") from None
        finally:
            theirs.close()
            for descriptor in launch.descriptors:
                os.close(descriptor)
        self._close = weakref.finalize(self, _end, os.getpid(), process, self._socket, self._replies)
        self._ask(0, supervisor + _frame(settings))

    def _in_session(self, program: list[str], text: str, timeout: float | None) -> Outcome:
        if "\0" in text:  # that ends a command
            return Outcome(1, "", "a command cannot hold a null character\n")
        return self._outcome(program, text + "\0", timeout, session=program[0])

    def _outcome(self, program: object, stdin: str | bytes, timeout: float | None, **options: Any) -> Outcome:
        code, limit, stdout, stderr = self._request(program, _as_bytes(stdin), timeout, **options)
        ends_session = "session" in options and (limit == "session" or code < 0)
        return Outcome(code, _as_text(stdout), _as_text(stderr), None if limit == "session" else limit, ends_session)

    def _request(
        self, program: object, stdin: bytes, timeout: float | None, **options: Any
    ) -> tuple[int, str | None, bytes, bytes]:
        timeout = self.settings.timeout if timeout is None else float(timeout)
        usual: dict[str, Any] = {
            "session": "",
            "env": {},
            "cwd": None,
            "max_output": int(self.settings.max_output_mb * 2**20),
        }
        request = {**usual, **options, "program": program, "timeout": timeout, "user": self.user}
        return self._ask(timeout, _frame(marshal.dumps(request)) + _frame(stdin))

    def _ask(self, seconds: float, message: bytes) -> tuple[int, str | None, bytes, bytes]:
        with self._turn:
            if not self._close.alive:
                raise SandboxError("the sandbox is closed")
            try:
                self._socket.settimeout(min(seconds, 1e9) + PATIENCE_SECONDS)
                self._socket.sendall(message)
                code, limit, *sizes = self._replies.readline(100).decode().split()
                stdout, stderr = (self._replies.read(int(size)) for size in sizes)
                if [len(stdout), len(stderr)] != list(map(int, sizes)):
                    raise ConnectionResetError
                return int(code), None if limit == "-" else limit, stdout, stderr
            except (OSError, ValueError):
                complaint = self._close() or "it ended, or gave no answer"
                raise SandboxError(
                    f"the sandbox failed: {complaint} {bubblewrap.advice_on(complaint)}".strip()
                ) from None
            except BaseException:  # its answer would be taken for that to the next command
                self._close()
                raise


def require_sandbox(table: dict[str, Any]) -> None:
    """Raises SandboxError, with what to do about it, unless a sandbox with these settings runs a program."""
    with Sandbox(**table) as sandbox:
        if not (outcome := sandbox.run(["bash", "-c", ":"], timeout=PATIENCE_SECONDS)).ok:
            raise SandboxError(f"bash does not run in the sandbox: {outcome.limit or outcome.stderr.strip()}")


def _for_supervisor(settings: SandboxConfig, launch: Launch) -> dict[str, Any]:
    memory, disk = settings.memory_mb << 20, settings.disk_mb << 20
    rlimits = {"RLIMIT_DATA": memory, "RLIMIT_FSIZE": disk, "RLIMIT_NOFILE": 1024, "RLIMIT_CORE": 0}
    rlimits |= {"RLIMIT_NPROC": settings.max_processes + 1} if launch.counts_own_processes else {}
    common = {
        **{"memory": memory, "disk": disk, "processes": settings.max_processes, "rlimits": rlimits},
        **{"user": launch.user, "folder": launch.folder, "disks": launch.disks},
        **{"env": _VARIABLES | settings.env, "site_packages": site.getsitepackages()},
    }
    if not launch.image:
        return common
    return common | {
        **{"env": _VARIABLES | launch.image.variables | settings.env, "site_packages": []},
        **{"for_images": [_compiled(_source(name)) for name in ("layer", "users")], "launched": time.time() - 1},
    }


def _end(owner: int, process: subprocess.Popen[bytes], connection: socket.socket, replies: IO[bytes]) -> str:
    """Returns what the backend or the supervisor last complained of."""
    if os.getpid() != owner:  # a fork of the owner is ending
        return ""
    with connection, replies:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        try:  # standard error closes when the sandbox is gone, which is quicker to wait for than an exit
            return _as_text(process.communicate(timeout=PATIENCE_SECONDS)[1][-500:]).strip()
        except subprocess.TimeoutExpired:
            process.kill()
            return ""


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """This machine's users do not exist inside."""
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def _frame(data: bytes) -> bytes:
    return len(data).to_bytes(8, "big") + data


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content


def _as_text(data: bytes) -> str:
    return data.decode(errors="replace")


@cache
def _source(name: str) -> str:
    return (files("orchestrator.sandbox.inside") / f"{name}.py").read_text()


@lru_cache(maxsize=32)
def _compiled(source: str) -> CodeType:
    return compile(source, "<script>", "exec", dont_inherit=True, optimize=0)
