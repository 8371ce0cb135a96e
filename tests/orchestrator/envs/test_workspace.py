"""The tools `python` and `bash`, an agent's command in a sandbox, and `tandem.Sandbox` in the user's own code."""

import asyncio
import json
import socket
import sys

import psutil
import pytest

from orchestrator.workers.failures import Outage
from shared.errors import InputError
from tandem.evaluate import evaluate
from tests.orchestrator.envs.test_episodes import call
from tests.support.scripted import play
from tests.support.threads import urls_flag

TOOLS = {"tools": ["python", "bash"], "reward": "exact_match", "max_open_episodes": 1}
AGENT = {"agent_command": [sys.executable, "code.py"], "sandbox": True, "reward": "exact_match"}
ASK = """
import json, os, sys, urllib.request
row = json.load(sys.stdin)
body = json.dumps({"model": "any", "messages": [{"role": "user", "content": row["prompt"]}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
"""


def results_in(rollout):
    return [part.partition("</s>")[0] for part in rollout.payload.completion.split("tool: ")[1:]]


def is_running(marker):
    return any(marker in (each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))


@pytest.mark.sandbox
def test_both_tools_share_a_sandbox_that_lasts_for_one_episode(tmp_path):
    first = [call("python", code="x = 6; print(x, file=open('f', 'w'))"), call("python", code="x + 1")]
    first += [call("bash", command="cat f; setsid sleep 61.25 & cd /tmp"), call("bash", command="pwd; false"), "7"]
    second = [call("bash", command="ls; pwd"), call("python", code="print('x' in globals())")]
    second += [*(call("bash", command=each) for each in ("set -e", "false", "exit")), "8"]
    one, other = play(tmp_path, TOOLS, first + second, n=2)
    assert results_in(one) == ["", "7", "6", "/tmp\n[It exited with code 1.]"]
    assert results_in(other) == [
        "/sandbox",
        "False",
        "",
        "[It exited with code 1.]",
        "[It exited with code 0. The next call gets a new shell.]",
    ]
    assert (one.reward, other.reward) == (1, 0) and not is_running("61.25")


@pytest.mark.slow
@pytest.mark.sandbox
def test_the_model_gets_only_the_named_tool_and_hears_of_limits(tmp_path):
    env = TOOLS | {"tools": ["bash"], "turn_timeout": 4, "sandbox": {"max_result_chars": 6}}
    replies = [call("python", code="1"), call("bash", command="sleep 9"), call("bash", command="echo 0123456789"), "7"]
    [rollout] = play(tmp_path, env, replies)
    [schema] = json.loads(rollout.payload.prompt.removeprefix("<s>tools: ").partition("</s>")[0])
    assert schema["function"]["name"] == "bash" and rollout.reward == 1
    assert results_in(rollout) == [
        "Error: there is no tool 'python'. The tools are: bash",
        "[It passed the sandbox's limit on time. The next call gets a new shell.]",
        "012\n[4 characters are left out.]\n789",
    ]


@pytest.mark.sandbox
def test_a_broken_sandbox_is_no_text_for_the_model_and_no_number(tmp_path):
    code = """
import tandem
class Shell:
    def run(self, command: str):
        with tandem.Sandbox() as sandbox:
            sandbox.close()
            sandbox.run(command)
"""
    with pytest.raises(Outage, match="the sandbox is closed"):
        play(tmp_path, TOOLS | {"tools": ["code.py:Shell"]}, [call("run", command="ls"), "7"], code=code)


@pytest.mark.sandbox
def test_a_sandbox_that_does_not_start_for_one_call_is_no_number_though_others_do(tmp_path):
    code = """
import tandem
def runs(completion):
    with tandem.Sandbox(workdir=completion) as sandbox:
        return float(sandbox.run("true").ok)
"""
    with pytest.raises(Outage, match="SandboxStartError") as raised:
        play(tmp_path, {"reward": "code.py:runs"}, ["/app", "/dev/app"], code=code, n=2)
    assert raised.value.has_worked


@pytest.mark.sandbox
def test_a_reward_of_ones_own_gets_the_environments_settings(tmp_path):
    code = """
import tandem
def runs(completion):
    with tandem.Sandbox() as sandbox:
        return float(sandbox.run(completion).stdout)
"""
    env = {"reward": "code.py:runs", "sandbox": {"env": {"BONUS": "3"}}}
    assert play(tmp_path, env, ["echo $BONUS"], code=code)[0].reward == 3


@pytest.mark.sandbox
def test_an_agents_command_reaches_the_gateway_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("NAMED", "yes")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    env = AGENT | {"pass_env": ["NAMED"], "prompt_column": "question", "agent_columns": ["level"]}
    env |= {"agent_dir": str(tmp_path / "model"), "agent_command": [sys.executable, "../agent.py"]}
    with socket.create_server(("127.0.0.1", 0)) as other:
        code = f"""{ASK}
import socket
seen = [reply, socket.socket().connect_ex({other.getsockname()}) != 0, os.listdir(os.path.dirname(__file__))]
print(json.dumps(seen + [os.environ.get("NAMED"), os.environ.get("HF_HOME"), os.getcwd(), row]))
"""
        (tmp_path / "agent.py").write_text(code)
        [rollout] = play(tmp_path, env, ["7"], row={"question": "hi", "answer": "7", "level": 2})
    *seen, row = json.loads(rollout.payload.completion)
    assert seen == ["7", True, ["agent.py"], "yes", None, "/sandbox"] and row == {"prompt": "hi", "level": 2}


@pytest.mark.sandbox
@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("sys.exit('gave up')", "exited with code 1: gave up"),
        ("print('x' * 2**21)", "limit on output"),
        ("os.system('sleep 62.25')", "turn_timeout"),
    ],
)
def test_a_command_that_fails_inside_fails_as_one_outside_does(tmp_path, ending, said):
    env = AGENT | {"sandbox": {"max_output_mb": 1}, "turn_timeout": 3}
    [rollout] = play(tmp_path, env, ["7"], code=ASK + ending, once=True)
    assert said in rollout.failure and not is_running("62.25")


@pytest.mark.parametrize("env", [TOOLS, AGENT, {"reward": "exact_match", "sandbox": True}])
def test_with_no_sandbox_the_run_is_refused_with_the_command_that_installs_one(tmp_path, monkeypatch, env):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"apt install bubblewrap|needs Linux"):
        play(tmp_path, env, [])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (TOOLS | {"tools": ["shell"]}, "should be one of python, bash"),
        (TOOLS | {"sandbox": {"timeout": 90}}, "below turn_timeout"),
        (TOOLS | {"sandbox": {"memory": 1}}, "memory_mb"),
        pytest.param(AGENT | {"agent_columns": ["level"]}, "no column 'level'", marks=pytest.mark.sandbox),
        ({"agent": "code.py:run", "sandbox": True, "reward": "code"}, "cannot run in the sandbox"),
        pytest.param(TOOLS | {"sandbox": {"read_only": ["/tmp"]}}, "a /tmp of its own", marks=pytest.mark.sandbox),
        pytest.param(TOOLS | {"sandbox": {"workdir": "/usr/x"}}, "which is read-only", marks=pytest.mark.sandbox),
        pytest.param(TOOLS | {"sandbox": {"read_only": ["/no/such"]}}, "does not exist", marks=pytest.mark.sandbox),
    ],
)
def test_a_mistake_is_named_at_the_start(tmp_path, env, message):
    with pytest.raises(InputError, match=message):
        play(tmp_path, env, [])


@pytest.mark.sandbox
def test_an_evaluation_hides_the_data_the_run_and_earlier_evaluations_in_a_folder_that_is_shown(project, server):
    for name in "run/log", "run-eval/old", "shown":
        (project.folder / name).parent.mkdir(exist_ok=True)
        (project.folder / name).write_text("seen\n")
    project.folder.chmod(0o755)
    project.set_reward(f"""
import tandem
def many_a(completion):
    with tandem.Sandbox() as sandbox:
        return len(sandbox.run("cat run/* run-eval/* *.jsonl shown", cwd="{project.folder}").stdout.splitlines())
""")
    project.configure(sandbox={"read_only": ["."]})
    assert asyncio.run(evaluate(project.config(urls_flag(server)), None))["eval/letters/reward"] == 1
