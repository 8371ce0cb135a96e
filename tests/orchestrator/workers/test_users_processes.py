"""Users' code behaves as in plain Python, leaves nothing behind, and sees only the variables that it should."""

import json
import sys

import psutil
import pytest

from orchestrator.workers.output import MAX_LOG_BYTES
from shared.errors import InputError
from tests.orchestrator.envs.agents.test_runner import ASK
from tests.orchestrator.envs.test_episodes import call
from tests.orchestrator.workers.test_pool import score_all
from tests.orchestrator.workers.test_triage import with_groups
from tests.support.scripted import play

EVERY_KIND = """
def plain(): return work()
async def waits(): return work()
def agent(): return ask("hi") and work()
class Game:
    def reset(self): return "hi"
    def step(self): return None, work()
"""
KINDS = [{"reward": "code.py:plain"}, {"reward": "code.py:waits"}, {"agent": "code.py:agent"}]
KINDS += [{"environment": "code.py:Game"}]
PLAIN_PYTHON = """
import atexit, multiprocessing
from pathlib import Path
def work():
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=time.sleep, args=[99])
        child.start(), child.terminate(), child.join()
        assert child.exitcode == -signal.SIGTERM
    with multiprocessing.Pool(1) as pool:
        pool.apply_async(time.sleep, [99])
    if not (pid := os.fork()):
        sys.exit(5)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 5
    subprocess.run(["sh", "-c", f"setsid sleep 99 >/dev/null 2>&1 & echo $! > {Path(__file__).with_name('daemon')}"])
    atexit.register(Path(__file__).with_name("cleared up").touch)
    return 1
"""


@pytest.mark.parametrize("env", KINDS)
def test_code_that_forks_signals_and_exits_works_and_leaves_nothing(tmp_path, env):
    [rollout] = play(tmp_path, env, ["7"], code=ASK + PLAIN_PYTHON + EVERY_KIND, once=True)
    assert (rollout.failure, rollout.reward) == (None, 1)
    assert (tmp_path / "cleared up").exists() and not psutil.pid_exists(int((tmp_path / "daemon").read_text()))


@pytest.mark.parametrize("kind", ["plain", "waits"])
def test_the_processes_of_a_call_that_times_out_end_with_it(tmp_path, monkeypatch, kind):
    start = f'["sh", "-c", "setsid sleep 99 & echo $! $$ >> {tmp_path}/pids; sleep 99"]'
    code = f"""
import asyncio, subprocess
def plain(completion): return completion == "7" or subprocess.run({start})
async def waits(completion): return completion == "7" or await (await asyncio.create_subprocess_exec(*{start})).wait()
"""
    monkeypatch.setattr("tests.orchestrator.workers.test_triage.CODE", code)

    async def scenario(group):
        assert [each.reward for each in await group(["7", "hang"])] == [1, 0]
        pids = list(map(int, (tmp_path / "pids").read_text().split()))
        assert len(pids) == 4 and not any(map(psutil.pid_exists, pids))

    with_groups(tmp_path, {"reward": f"code.py:{kind}", "reward_timeout": 0.5}, scenario)


@pytest.mark.slow
def test_the_log_of_code_that_prints_in_a_loop_has_a_cap_and_keeps_the_end(tmp_path):
    source = f"def f(completion):\n    for _ in range({MAX_LOG_BYTES * 4 // 9999}): print('x' * 9999)\n    1 / 0"
    score_all(tmp_path, source, ["a"])
    assert sum(path.stat().st_size for path in tmp_path.glob("log*")) <= 2 * MAX_LOG_BYTES
    assert (tmp_path / "log").read_text().endswith("ZeroDivisionError: division by zero\n")


VARIABLES = dict.fromkeys(
    ["TANDEM_API_KEY", "TANDEM_SECRET", "HF_TOKEN", "WANDB_API_KEY", "GRADER"], "hush-0123456789ab"
)
VARIABLES |= {"UV_INDEX": "https://me:hush@index.invalid", "SEARCH_KEY": "a", "APP_MODE": "b", "HF_HOME": "c"}
SHOWS_VARIABLES = f"""{ASK}
def show(): return json.dumps(dict(os.environ))
def agent(): return ask("hi") and show()
class Game:
    def reset(self): return "hi"
    def step(self, reply): return show() if reply != "7" else None, 0
def reward():
    assert {{"GRADER", "HF_TOKEN"}} <= set(os.environ) and not any("TANDEM_" in name for name in os.environ)
    return 1
if __name__ == "__main__":
    print(agent())
"""


@pytest.mark.parametrize(
    "env",
    [
        {"tools": ["code.py:show"]},
        {"environment": "code.py:Game"},
        {"agent": "code.py:agent"},
        {"agent_command": [sys.executable, "code.py"]},
    ],
)
def test_what_the_model_drives_sees_only_the_secrets_that_are_named(tmp_path, monkeypatch, env):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    env |= {"reward": "code.py:reward", "pass_env": ["SEARCH_KEY", "APP_*", "TAND*"]}
    options = {"code": SHOWS_VARIABLES, "seq_len": 4096, "once": True}
    [rollout] = play(tmp_path, env, [call("show"), "7"], **options)
    seen = rollout.payload.completion
    assert (rollout.failure, rollout.reward) == (None, 1) and "hush" not in seen
    assert all(json.dumps({name: VARIABLES[name]})[1:-1] in seen for name in ("SEARCH_KEY", "APP_MODE", "HF_HOME"))


def test_code_that_misses_a_variable_is_told_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "a")
    with pytest.raises(InputError, match="gets the variable SEARCH_KEY only if pass_env names it"):
        play(tmp_path, {"tools": ["code.py:f"]}, [], code="import os\nKEY = os.environ['SEARCH_KEY']")
    with pytest.raises(InputError, match="no code of yours gets Tandem's own variables"):
        play(tmp_path, {"tools": ["code.py:f"], "pass_env": ["TANDEM_API_KEY"]}, [])
