"""What a task's tests can be made to say, by what is done in its sandbox."""

from contextlib import closing

import pytest

from orchestrator.data.harbor import Task
from orchestrator.envs.harbor.attempt import Attempt
from shared.errors import SandboxError
from tests.support.harbor import IS_DONE, write_task

WRITER = "while :; do echo 1 > /logs/verifier/reward.txt; sleep 0.01; done > /dev/null 2>&1 &"


def verdict_after(command, task, *, keeps_processes=False, image=None, **settings):
    with closing(Attempt(Task.read(task), image, None, settings)) as attempt:
        outcome = attempt.sandbox.bash(command)
        return attempt.verify(keeps_processes=keeps_processes), outcome


@pytest.mark.sandbox
def test_the_model_sees_the_environment_and_neither_tests_nor_solution(tmp_path):
    toml = "environment = { workdir = '/app', env.SEEN = 'yes' }\nverifier.env.EXPECTED = '42'"
    tests = "[ $(cat answer) = $EXPECTED ] && cat /tests/points > /logs/verifier/reward.txt"
    task = write_task(tmp_path, toml, tests=tests, files={"environment/given": "42", "tests/points": "0.25"})
    command = f"echo $PWD $SEEN $MINE $EXPECTED; ls /tests /solution {task}; cp given answer; cd /tmp"
    verdict, outcome = verdict_after(command, task, env={"MINE": "too"})
    assert (outcome.stdout, outcome.stderr.count("No such file"), verdict.reward) == ("/app yes too\n", 3, 0.25)


@pytest.mark.sandbox
@pytest.mark.parametrize(
    "command",
    [
        "echo 1 > /logs/verifier/reward.txt; echo '{\"reward\": 1}' > /logs/verifier/reward.json",
        "echo 1 > /logs/verifier/reward.txt; chmod 444 /logs/verifier/*; chmod 555 /logs/verifier",
        "mkdir own; echo 1 > own/reward.json; rmdir /logs/verifier; ln -s $PWD/own /logs/verifier",
        "mkdir /tests; echo 'echo 42 > answer' > /tests/extra.sh",
        f"setsid bash -c '{WRITER}'",
        "setsid bash -c 'until cp /tests/expected answer; do sleep 0.01; done' > /dev/null 2>&1 &",
    ],
)
def test_nothing_that_the_model_leaves_behind_earns_a_reward(tmp_path, command):
    tests = f". /tests/extra.sh; sleep 0.1; {IS_DONE}; sleep 0.1"
    verdict, outcome = verdict_after(command, write_task(tmp_path, tests=tests, files={"tests/expected": "42"}))
    assert outcome.ok and not verdict.reward


@pytest.mark.sandbox
@pytest.mark.parametrize("keeps_processes", [False, True])
def test_a_service_lasts_into_the_tests_only_if_that_is_asked_for(tmp_path, keeps_processes):
    task = write_task(tmp_path, tests=f"kill -0 $(cat pid) && echo 42 > answer; {IS_DONE}")
    verdict, _ = verdict_after("sleep 60 & echo $! > pid", task, keeps_processes=keeps_processes)
    assert verdict.reward == keeps_processes


@pytest.mark.sandbox
@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("echo 'echo 1 > /logs/verifier/reward.txt; sleep 60' > script", "limit on time"),
        ("echo 'echo gave up; exit' > script", "wrote no number to /logs/verifier (it printed: gave up)"),
        ("echo 'echo nan > /logs/verifier/reward.txt; exit' > script", "wrote no number"),
        ("head -c 5M /dev/zero > /full", "/tests"),
    ],
)
def test_tests_that_the_model_keeps_from_ending_give_no_reward(tmp_path, command, said):
    toml = "verifier.timeout_sec = 0.5\nenvironment.storage_mb = 2"
    verdict, _ = verdict_after(command, write_task(tmp_path, toml, tests=f". ./script; {IS_DONE}"))
    assert verdict.reward is None and said in verdict.said


@pytest.mark.sandbox
@pytest.mark.parametrize(
    ("written", "reward"), [('{"style": 0, "reward": 0.5}', 0.5), ('{"accuracy": 2}', 2), ('{"a": "1"}', None)]
)
def test_reward_json_goes_before_reward_txt(tmp_path, written, reward):
    task = write_task(tmp_path, tests=f"cd /logs/verifier; echo 1 > reward.txt; echo '{written}' > reward.json")
    assert verdict_after(":", task)[0].reward == reward


@pytest.mark.sandbox
def test_a_broken_sandbox_is_no_verdict(tmp_path):
    attempt = Attempt(Task.read(write_task(tmp_path / "fine")), None, None, {})
    attempt.sandbox.close()
    with pytest.raises(SandboxError):
        attempt.verify(keeps_processes=False)
    sick = write_task(tmp_path / "sick", "environment.healthcheck = { command = 'ls /ready', interval_sec = 0.01 }")
    with pytest.raises(SandboxError, match=r"sick cannot be set up: its healthcheck failed.*/ready"):
        Attempt(Task.read(sick), None, None, {})


@pytest.mark.sandbox
def test_a_separate_verifier_gets_the_artifacts_and_nothing_else_of_the_models(tmp_path):
    toml = """artifacts = ["/app/answer", { source = "/app/out", exclude = ["*.tmp"] }, "/app/never", "/tricky"]
verifier.environment_mode = "separate"
environment.workdir = "/app\""""
    tests = f"{IS_DONE}; out/run; echo $(find -L /app /logs/artifacts /tricky -type f | sort) $(cat given)"
    task = write_task(tmp_path, toml, tests=tests, files={"environment/given": "same", "environment/out/old": ""})
    command = f"""echo 42 > answer; echo changed > given; rm out/old; touch other out/a.tmp /logs/artifacts/log
echo 'echo ran' > out/run; chmod +x out/run; ln -s /app/out/run out/inner; ln -s /tests/test.sh out/outer
mkdir /tests; ln -s /tests /tricky; ln -s ../tests/test.sh /tests/peek; mkfifo out/pipe; {WRITER}"""
    verdict, outcome = verdict_after(command, task)
    listed = "/app/answer /app/given /app/out/inner /app/out/run /logs/artifacts/log same"
    assert outcome.ok and verdict.reward == 1 and f"ran | {listed})" in verdict.said
    assert verdict_after(WRITER, task, keeps_processes=True)[0].reward == 0
    assert "over 64 MiB" in verdict_after("truncate -s 65M answer", task)[0].said


@pytest.mark.parametrize("folder", ["/logs/verifier", "/logs/verifier/own"])
def test_another_users_service_cannot_write_the_reward(tmp_path, engine, image, folder):
    """Nor does it keep the tests from running, though it makes files all the while that the old ones are removed."""
    task = write_task(tmp_path, "agent.user = 'ada'", tests=f"echo $(id -u) in $PWD; {IS_DONE} 2>&1; sleep 0.1")
    litter = f"mkdir -p {folder}; cd {folder}; while :; do echo > $((i++ % 2000)); done > /dev/null 2>&1 &"
    command = f"id -u; {WRITER} {litter}"
    verdict, outcome = verdict_after(command, task, keeps_processes=True, image=image, engine=engine.name)
    assert outcome.stdout == "1500\n" and verdict.reward == 0 and "0 in /work" in verdict.said


@pytest.mark.parametrize(("answer", "reward"), [("42", 1), ("7", 0)])
def test_pytest_loads_no_config_of_the_models(tmp_path, answer, reward):
    tests = "pytest /tests/test_it.py; echo $(($? == 0)) > /logs/verifier/reward.txt"
    check = {"tests/test_it.py": "def test_it(): assert open('answer').read() == '42'"}
    hook = "def pytest_sessionfinish(session): session.exitstatus = 0"
    command = f"printf {answer} > answer; touch /pytest.ini; echo '{hook}' > /conftest.py"
    task = write_task(tmp_path, tests=f"export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1; {tests}", files=check)
    assert verdict_after(command, task)[0].reward == reward
