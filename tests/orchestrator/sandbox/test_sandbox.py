"""`tandem.Sandbox`: what it runs, and its guards. Each guard is tried on files and servers that the test made."""

import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from orchestrator.sandbox import bubblewrap
from orchestrator.sandbox.reuse import sandbox_as_new
from tandem import Sandbox, SandboxError

pytestmark = pytest.mark.sandbox


@pytest.fixture(autouse=True, params=["as it is", "in a user namespace"])
def identity(request, monkeypatch):
    """Root and other users take different ways, and root can try both."""
    if request.param == "in a user namespace":
        if not bubblewrap._is_real_root():
            pytest.skip("the same as the other")
        monkeypatch.setattr(bubblewrap, "_is_real_root", lambda: False)
    return request.param


@pytest.fixture
def box():
    with Sandbox(memory_mb=128, disk_mb=4, max_processes=16, max_output_mb=2) as sandbox:
        yield sandbox


def processes_with(marker):
    return [each for each in psutil.process_iter(["cmdline"]) if marker in (each.info["cmdline"] or [])]


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def test_a_command_gets_its_input_and_gives_its_output_and_exit_code(box):
    text = "é\0" * 300_000  # more than a pipe holds, both ways
    assert box.run(["cat"], stdin=text).stdout == text
    outcome = box.run("echo $A $PWD; printf '\\xff' >&2; exit 3", env={"A": "b"}, cwd="/tmp", stdin=text)
    assert (outcome.exit_code, outcome.stdout, outcome.stderr, outcome.ok) == (3, "b /tmp\n", "\ufffd", False)
    assert box.run("kill -SEGV $$").exit_code == -signal.SIGSEGV
    assert box.run(["no-such-program"]).exit_code == 127
    assert box.run("yes | head -1").stderr == ""


def test_python_is_tandems_own_with_its_packages(box):
    code = "import sys, psutil; print(sys.prefix, psutil.__version__)"
    assert box.run(["python", "-c", code]).stdout == f"{sys.prefix} {psutil.__version__}\n"


def test_sessions_keep_their_state_until_they_end(box):
    box.bash("cd /tmp; a=1")
    box.python("def f(): return 2")
    for mistake in "echo 'open", "continue", "read line", "a\0b", "exec 3>f 4>g":
        assert box.bash(mistake).limit is None
    assert box.python("1 / 0").stderr.endswith("ZeroDivisionError: division by zero\n")
    assert box.python("import os; child = os.fork()").exit_code == 0
    assert (box.bash("echo $a $PWD").stdout, box.python("f()").stdout) == ("1 /tmp\n", "2\n")
    assert [box.bash(each).ok for each in ("exec >log 2>&1", "echo lost")] == [True, True]
    assert (box.bash("exit 4").exit_code, box.python("exit(5)").exit_code) == (4, 5)
    assert (box.bash("echo $a $PWD").stdout, box.python("f").exit_code) == ("/sandbox\n", 1)


def test_files_go_in_and_out(box, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "run.sh").write_text("#!/bin/sh\ncat a/b")
    (tmp_path / "in" / "run.sh").chmod(0o700)
    box.write("a/b", b"\0\xff")
    box.copy_in(tmp_path, "/app")
    assert box.run("/app/in/run.sh > c").ok and box.read("c") == b"\0\xff"
    with pytest.raises(FileNotFoundError):
        box.read("d")
    with pytest.raises(OSError, match="Read-only"):
        box.write("/usr/d", "")


def test_it_sees_none_of_the_users_files_or_variables(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("x")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MY_KEY", "open-sesame")
    monkeypatch.chdir(tmp_path)
    with Sandbox() as box:
        assert not box.run(["cat", tmp_path / "secret"]).ok and not box.run(["cat", __file__]).ok
        seen = box.run("env; cat /proc/*/environ /proc/*/cmdline").stdout
        assert "HOME=/sandbox" in seen and "open-sesame" not in seen and "pytest" not in seen
        assert box.run(f"mkdir -p {tmp_path}; echo x > {tmp_path}/new").ok
    assert os.listdir(tmp_path) == ["secret"]  # noqa: PTH208


def test_a_shown_folder_cannot_be_changed_and_lacks_what_is_hidden(tmp_path):
    shown = tmp_path / "project"
    for name in "lib.py", "data.jsonl", "run/log", "bin/activate":
        (shown / name).parent.mkdir(parents=True, exist_ok=True)
        (shown / name).write_text(name + "\n")
    shown.chmod(0o777)
    (link := tmp_path / "link").symlink_to(shown)
    with Sandbox(read_only=[shown, link, shown / "bin"], hidden=[link / "data.jsonl", shown / "run"]) as box:
        for folder in shown, link:
            assert box.run("cat lib.py data.jsonl run/*", cwd=str(folder)).stdout == "lib.py\n"
            assert not any(box.run(["touch", folder / name]).ok for name in ("new", "run/new"))
        assert box.run(["cat", shown / "bin/activate"]).stdout == ""


def test_nothing_that_a_later_script_would_load_can_be_replaced(box):
    paths = {Path(os.__file__), Path(psutil.__file__), Path("/lib"), Path("/etc/ld.so.cache")}
    for path in {each for file in paths for each in (file, *file.parents[:-1])}:
        assert not box.run(["mv", path, f"{path}.old"]).ok, path
    assert not box.run("touch /etc/ld.so.preload").ok


def test_it_has_a_loopback_of_its_own_and_no_other_network(box):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind("")
        abstract.listen()
        box.python("from socket import *")
        assert box.python("[name for _, name in if_nameindex()]").stdout == "['lo']\n"
        for family, listener in ("AF_INET", server), ("AF_UNIX", abstract):
            assert "ConnectionRefused" in box.python(f"socket({family}).connect({listener.getsockname()!r})").stderr
    assert "not supported" in box.python("socket(AF_VSOCK)").stderr
    assert box.python("own = create_server(('localhost', 0)); create_connection(own.getsockname())").ok


def test_it_has_no_rights_and_cannot_get_any(box):
    assert box.run("grep CapEff /proc/self/status").stdout.split() == ["CapEff:", "0" * 16]
    assert "not permitted" in box.run("unshare --user true").stderr
    assert box.python("import ctypes; ctypes.CDLL('librt.so.1').mq_open(b'/q', 0o102, 0o600, None)").stdout == "-1\n"
    in_memory = "import ctypes; ctypes.CDLL(None, use_errno=True).memfd_create(b'x', 0), ctypes.get_errno()"
    assert box.python(in_memory).stdout == f"(-1, {errno.ENOSYS})\n"  # conda-forge's Python has no `os.memfd_create`
    assert (
        box.python("from threading import *; (t := Thread(target=print, args='a')).start(); t.join()").stdout == "a\n"
    )


def test_the_supervisor_and_its_scripts_are_out_of_reach(box):
    assert not box.run("echo 0 - 0 0 > /proc/1/fd/1").ok and not box.run("exec 3< /proc/1/mem").ok
    box.run("for s in INT TERM STOP KILL; do kill -$s 1; done; kill -KILL -1")
    script = "import os; os.system(f'echo forged > /proc/{os.getpid()}/fd/1; cat /proc/{os.getpid()}/mem')"
    outcome = box.run_script(script)
    assert outcome.stdout == "" and outcome.stderr.count("Permission denied") == 2


def test_a_script_has_no_input_or_output_in_its_memory_but_what_it_reads(box):
    script = """
import ctypes, re, sys
def is_in_memory():
    lines = [line.split() for line in open("/proc/self/maps")]
    spans = [[int(end, 16) for end in line[0].split("-")] for line in lines if line[1] == "rw-p"]
    return any(re.search(b"(?:xq){40}", (ctypes.c_char * (b - a)).from_address(a)) for a, b in spans)
print(is_in_memory(), bool(kept := sys.stdin.read()), is_in_memory())
"""
    for size in 50, 1000, 200_000:
        assert box.run("tee /dev/stderr", stdin="xq" * size).stderr == "xq" * size
        assert box.run_script(script, stdin="xq" * size).stdout == "False True True\n"


@pytest.mark.parametrize(
    "change",
    [
        *(f"touch {folder}/f" for folder in ("", ".", "/tmp", "/dev/shm")),
        "mkdir d; rmdir d",
        "chmod 700 .",
        "mv /sandbox /other",
        "prlimit --pid 1 --stack=99999999",
        "renice 5 1",
        "python -c 'from socket import *; s = create_server((\"localhost\", 0)); create_connection(s.getsockname())'",
        "python -c 'import os; os.sched_setscheduler(1, os.SCHED_IDLE, os.sched_param(0))'",
    ],
)
def test_a_sandbox_is_used_again_only_if_nothing_is_left_of_its_last_use(change):
    with sandbox_as_new() as first:
        first.run("setsid sleep 600 &")
    with sandbox_as_new() as second:
        assert second is first and "sleep" not in second.run("cat /proc/[0-9]*/comm").stdout
        assert second.run(change).ok
    with pytest.raises(SandboxError, match="closed"):
        second.run("true")


def test_a_set_has_the_same_order_in_every_sandbox(box):
    with Sandbox() as other:
        assert len({each.run_script("print(set('abcdefghijklmnop'))").stdout for each in (box, other)}) == 1


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("trap '' TERM; sleep 600", "time"),
        ("yes", "output"),
        ("for i in 1 2 3; do python -c \"a = b'x' * (60 << 20); import time; time.sleep(600)\" & done; wait", "memory"),
        ('python -c "import mmap; m = mmap.mmap(-1, 2**28)\nwhile 1: m[::4096] = bytes(2**16)"', "memory"),
        ("for i in $(seq 40); do sleep 600 & done; wait", "processes"),
        ("for d in . /tmp /dev/shm; do head -c 2M /dev/zero > $d/f; done", "disk"),
        ("seq 9000 | xargs touch", "disk"),
    ],
)
def test_a_limit_ends_the_command_and_the_sandbox_goes_on(box, command, limit):
    outcome = box.run(command, timeout=0.2 if limit == "time" else 60)
    assert outcome.limit == limit and not outcome.ok and len(outcome.stdout) <= 2 << 20
    assert box.run("rm -f * /tmp/f").ok and box.run("cat /proc/[0-9]*/comm").stdout.count("sleep") == 0


def test_one_process_or_file_cannot_pass_a_limit_at_all(box):
    assert "MemoryError" in box.python("bytearray(200 << 20)").stderr
    assert not box.run("head -c 9M /dev/zero > f").ok and len(box.read("f")) <= 4 << 20
    assert not box.run("ulimit -d unlimited").ok


def test_forks_that_share_their_memory_count_once(box):
    code = "import os, time\na = b'x' * (60 << 20)\nos.fork(); os.fork(); time.sleep(0.4)"
    assert box.run(["python", "-c", code]).ok


def test_a_background_process_goes_on_until_the_end():
    marker = f"600.{os.getpid()}"
    with Sandbox() as box:
        box.run(f"setsid bash -c 'head -c 1M /dev/zero; touch done; exec sleep {marker}' &")
        wait_until(lambda: processes_with(marker))
        box.end_processes()
        assert not processes_with(marker) and box.read("done") == b""
        box.run(f"setsid sleep {marker} &")
        wait_until(lambda: processes_with(marker))
    assert not processes_with(marker)
    with pytest.raises(SandboxError, match="closed"):
        box.run("true")


@pytest.mark.parametrize("is_busy", [False, True])
def test_nothing_outlives_an_owner_that_is_killed(is_busy):
    marker = f"601.{os.getpid()}"
    command = f"setsid sleep {marker} & {'wait' * is_busy}"
    code = f"import tandem, time; box = tandem.Sandbox(timeout=600); box.run({command!r}); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", code]) as owner:
        wait_until(lambda: processes_with(marker))
        below = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    wait_until(lambda: not processes_with(marker))
    assert len(below) >= 3


def test_it_outlives_the_thread_that_opened_it_and_another_can_close_it():
    opened = []
    (thread := threading.Thread(target=lambda: opened.append(Sandbox()))).start()
    thread.join()
    assert opened[0].run("true").ok
    threading.Timer(0.1, opened[0].close).start()
    with pytest.raises(SandboxError):
        opened[0].run("sleep 600", timeout=600)


def test_a_sandbox_that_is_killed_from_outside_raises():
    before = set(psutil.Process().children(recursive=True))
    with Sandbox() as box:
        for process in set(psutil.Process().children(recursive=True)) - before:
            process.kill()
        with pytest.raises(SandboxError, match="the sandbox failed"):
            box.run("true")


def test_a_bubblewrap_that_cannot_start_is_quoted_with_advice(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text(f"#!{shutil.which('sh')}\necho 'bwrap: setting up uid map: Permission denied' >&2")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=r"uid map: Permission denied.*how to allow it"):
        Sandbox()


def test_no_descriptor_is_left():
    before = psutil.Process().num_fds()
    boxes = [Sandbox() for _ in range(3)]
    for box in boxes:
        box.close()
    assert psutil.Process().num_fds() == before


def test_a_file_above_the_working_folder_is_a_trace_too():
    with Sandbox(workdir="/a/b") as box:
        assert box.end_processes() and box.run("touch ../f").ok and not box.end_processes()
