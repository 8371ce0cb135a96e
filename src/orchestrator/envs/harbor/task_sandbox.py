"""A sandbox that is set up as a task's [environment] says."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.data.harbor import Healthcheck, Phase, TaskEnvironment
from orchestrator.sandbox.engine import find_engine
from orchestrator.sandbox.sandbox import Outcome, Sandbox

ROOT_USERS = (None, "0", "root")
ARTIFACTS, RESULTS = "/logs/artifacts", "/logs/verifier"
ENTRYPOINT_SECONDS = 10  # that an ENTRYPOINT gets to set things up. One that is itself the service goes on.
# A service of the model's can fill a folder as fast as it is emptied, so the old one is first moved out of the way.
# One that came with the image cannot be moved. The new one is closed to other users until it has its mode.
_AFRESH = """import json, os, shutil, sys
for folder, mode in json.load(sys.stdin).items():
    if os.path.isdir(folder) and not os.path.islink(folder):
        try: os.rename(folder, old := f"{folder}.{os.urandom(8).hex()}")
        except OSError: shutil.rmtree(folder)
        else: shutil.rmtree(old, ignore_errors=True)
    elif os.path.lexists(folder): os.unlink(folder)
    os.makedirs(folder, 0o700)
    os.chmod(folder, mode)"""
_MAKE_EXECUTABLE = "import os, sys; os.chmod(sys.stdin.read(), 0o755)"
_ENTRYPOINT = """import json, subprocess, sys
command, seconds = json.load(sys.stdin)
null = subprocess.DEVNULL
try: sys.exit(subprocess.Popen([*command, "sh", "-c", ":"], stdin=null, stdout=null).wait(seconds))
except subprocess.TimeoutExpired: pass"""


class TaskSandbox:
    """`settings` hold where the task says nothing. A step that fails raises OSError."""

    def __init__(self, wants: TaskEnvironment, image: str | None, settings: dict[str, Any]) -> None:
        own = {"image": image, "workdir": wants.workdir, "memory_mb": wants.memory_mb, "disk_mb": wants.storage_mb}
        settings = settings | {key: value for key, value in own.items() if value}
        self.sandbox = Sandbox(**settings | {"env": settings.get("env", {}) | wants.env})
        self.usual_user, self._wants = self.sandbox.user, wants

    def set_up(self, files: Path | None, users: list[str | None]) -> None:
        """`files` go to the working folder. Each of the `users` is tried, and the last runs the later commands."""
        sandbox, settings = self.sandbox, self.sandbox.settings
        self._workdir = _succeeded(sandbox.run("pwd"), "bash").stdout.removesuffix("\n")
        self.make_afresh(dict.fromkeys(("/logs/agent", ARTIFACTS, RESULTS), 0o777))
        if files:
            with self.as_user("0"):
                sandbox.copy_in(files, self._workdir)
        if settings.image and (entrypoint := find_engine(settings.engine).image(settings.image).entrypoint):
            given = json.dumps([entrypoint, ENTRYPOINT_SECONDS])
            _succeeded(sandbox.run_script(_ENTRYPOINT, stdin=given, timeout=2 * ENTRYPOINT_SECONDS), "ENTRYPOINT")
        if self._wants.healthcheck:
            self._wait_until_healthy(self._wants.healthcheck)
        for user in filter(None, users):
            with self.as_user(user):
                _succeeded(sandbox.run(":"), f"bash, as the user {user},")
        sandbox.user = self._user_for(users[-1])

    def replace_folder(self, folder: Path) -> None:
        """The top-level one of that name."""
        self.make_afresh({f"/{folder.name}": 0o755})
        with self.as_user("0"):
            self.sandbox.copy_in(folder, f"/{folder.name}")

    def make_afresh(self, modes: dict[str, int]) -> None:
        with self.as_user("0"):
            _succeeded(self.sandbox.run_script(_AFRESH, stdin=json.dumps(modes)), f"making {' and '.join(modes)}")

    def run(self, script: str, phase: Phase) -> Outcome:
        with self.as_user("0"):
            _succeeded(self.sandbox.run_script(_MAKE_EXECUTABLE, stdin=script), f"making {script} executable")
        with self.as_user(phase.user):
            return self.sandbox.run(f"{script} 2>&1", timeout=phase.timeout_sec, env=phase.env, cwd=self._workdir)

    @contextmanager
    def as_user(self, user: str | None) -> Iterator[None]:
        before, self.sandbox.user = self.sandbox.user, self._user_for(user)
        try:
            yield
        finally:
            self.sandbox.user = before

    def _user_for(self, user: str | None) -> str | None:
        """Only an image has users."""
        return self.usual_user and (user or self.usual_user)

    def _wait_until_healthy(self, check: Healthcheck) -> None:
        deadline = time.monotonic() + check.start_period_sec + check.retries * check.interval_sec
        while not (outcome := self.sandbox.run(check.command, timeout=check.timeout_sec)).ok:
            if time.monotonic() > deadline:
                _succeeded(outcome, "its healthcheck")
            time.sleep(min(check.interval_sec, 0.5))


def _succeeded(outcome: Outcome, what: str) -> Outcome:
    if not outcome.ok:
        raise OSError(
            f"{what} failed" + f" at the limit on {outcome.limit}" * bool(outcome.limit) + last_words(outcome)
        )
    return outcome


def last_words(outcome: Outcome) -> str:
    lines = (outcome.stdout + outcome.stderr)[-2000:].strip().splitlines()[-3:]
    return f" (it printed: {' | '.join(lines)[-300:]})" if lines else ""
