"""Tasks as an environment: with the built-in tool, with an agent's command, and through the commands."""

import asyncio
import itertools
import os
import sys
import uuid
from collections import defaultdict

import psutil
import pytest

from orchestrator.data.problems import read_problems
from orchestrator.sandbox.engine import find_engine
from shared.config import EnvConfig
from shared.config.sources import load_config
from shared.errors import InputError
from tandem.check import check_for
from tests.orchestrator.envs.test_episodes import call
from tests.orchestrator.envs.test_workspace import ASK
from tests.orchestrator.test_failures import edit_choices
from tests.support.harbor import EXAMPLE, IS_DONE, write_task
from tests.support.images import containers_of
from tests.support.models import EOS, make_model, make_tokenizer
from tests.support.scripted import ASCII, CHAT, play, save_scripted_model, text_of
from tests.support.threads import urls_flag, wait_until

MINI = os.environ.get("TANDEM_TEST_MINI_SWE_AGENT")
SOLVE = [call("bash", command="echo 42 > answer"), "Done."]
AGENT = {"agent_command": [sys.executable, "code.py"]}
NEEDS_PYTEST = f"pip() {{ echo no luck; false; }}; pip install pytest && {IS_DONE}"


def rewards(folder, replies, env=None, n=1):
    env = {"data": f"harbor:{folder}/tasks", "max_open_episodes": 1} | (env or {})
    rollouts = play(folder, env, replies, n=n, code=ASK + "os.system(reply)")
    assert not any(each.failure for each in rollouts)
    return [each.reward for each in rollouts]


@pytest.fixture
def scripted_project(project):
    """Its model spells any ASCII, and knows tools."""
    model = make_model(project.folder / "model", "llama", vocab_size=len(ASCII), max_position_embeddings=8192)
    make_tokenizer(ASCII, CHAT).save_pretrained(model)
    project.config_path.write_text(
        f"output_dir = 'run'\nmax_steps = 1\ngroups_per_step = 2\ngroup_size = 2\nbuffer.max_staleness = 0\n"
        f"model = {{ name = '{model}', seq_len = 8192 }}\n[[env]]\ndata = 'harbor:tasks'\n"
    )
    return project


def saying(reply_to):
    """A server's hook that puts these words in the model's mouth."""

    def edit(body, choices):
        for choice in choices:
            choice["text"] = text = reply_to(text_of(body["prompt"]))
            choice["token_ids"], choice["finish_reason"] = [*map(ASCII.index, text), EOS], "stop"
            choice["logprobs"] = {"token_logprobs": [-4.0] * len(choice["token_ids"])}

    return edit_choices(edit)


@pytest.mark.sandbox
@pytest.mark.parametrize(("env", "replies"), [({}, [*SOLVE, "No."]), (AGENT, ["echo 42 > answer", "true"])])
def test_a_solved_task_gives_1_and_an_unsolved_one_0(tmp_path, env, replies):
    write_task(tmp_path / "tasks")
    assert rewards(tmp_path, replies, env, n=2) == [1, 0]


@pytest.mark.slow
@pytest.mark.sandbox
@pytest.mark.parametrize(("env", "replies"), [({}, SOLVE), (AGENT, ["echo 42 > answer"])])
def test_slow_tests_do_not_trip_turn_timeout(tmp_path, env, replies):
    write_task(tmp_path / "tasks", tests=f"sleep 3; {IS_DONE}")
    assert rewards(tmp_path, replies, env | {"turn_timeout": 2, "data_args": {"num_tried": 0}}) == [1]


@pytest.mark.sandbox
@pytest.mark.parametrize(
    ("task", "said"),
    [
        ({"tests": NEEDS_PYTEST}, "its own solution gets 0, and doing nothing gets 0.*no luck.*has no network"),
        ({"tests": "echo 1 > /logs/reward.txt"}, "with its own solution, the tests wrote no number"),
        ({"tests": 'echo \'{"a": 1, "b": 0}\' > /logs/verifier/reward.json'}, "reward.json has a, b"),
        ({"toml": "agent.user = 'ada'"}, "it names a user, which needs an image"),
    ],
)
def test_a_task_that_could_never_be_passed_is_refused_at_the_start(tmp_path, task, said):
    for name in "abcde":
        write_task(tmp_path / "tasks" / name)
    write_task(tmp_path / "tasks" / "odd", **task)
    with pytest.raises(InputError, match=f"1 of the tasks.*\n  odd: {said}"):
        rewards(tmp_path, [])


@pytest.mark.slow
@pytest.mark.sandbox
def test_the_check_tries_every_solution(tmp_path):
    save_scripted_model(tmp_path / "model")
    write_task(tmp_path / "tasks" / "fine")
    write_task(tmp_path / "tasks" / "unsolved", solution="echo 41 > answer; echo sorry; exit 1")
    write_task(tmp_path / "tasks" / "with-none", tests="exit; apt-get install -y curl", solution=None)
    envs = [
        {"name": name, "data": f"harbor:{each}"} for name, each in (("a", tmp_path / "tasks"), ("b", EXAMPLE / "train"))
    ]
    config = load_config({"model": {"name": str(tmp_path / "model")}, "env": envs}, [], {})
    check = check_for(config)(config, None, 1, print)
    asyncio.run(check.run())
    [fault], [warning] = check.faults, check.warnings
    assert fault.startswith("env a, task unsolved: its own solution gets 0") and "sorry" in fault
    assert "such as with-none, seem to download" in warning


@pytest.mark.slow
def test_an_image_is_built_once_and_runs_as_its_dockerfile_says(tmp_path, engine, image):
    dockerfile = f"""FROM {image}
COPY given /given
RUN mkdir -m 777 /app && cat /proc/sys/kernel/random/uuid > /built
ENV WANTED=42
WORKDIR /app
USER ada
ENTRYPOINT ["sh", "-c", "cat /given > /tmp/served; exec \\"$@\\"", "--"]
"""
    files = {"environment/Dockerfile": dockerfile, "environment/given": uuid.uuid4().hex}
    task = write_task(
        tmp_path / "tasks", tests=f"[ -s /tmp/served -a $(id -u) = 1500 -a ! -e given ] && {IS_DONE}", files=files
    )
    env = {"sandbox": {"engine": engine.name}, "data_args": {"num_tried": 0}}
    built = read_problems(EnvConfig(data=f"harbor:{task}"))[0]["task_image"]
    try:
        assert rewards(tmp_path, [call("bash", command="echo $WANTED > /app/answer"), "Done."], env) == [1]
        engine.ask("tag", image, built)  # a second build would put the task's image back
        find_engine.cache_clear()
        assert rewards(tmp_path, SOLVE, env) == [0] and not containers_of(engine, built)
    finally:
        engine.ask("rmi", "--force", engine.image(built).id)
        engine.ask("rmi", built)


def test_tests_with_an_image_of_their_own_are_safe_from_a_model_that_is_root(tmp_path, engine, image):
    toml = f"""artifacts = ["/work/answer"]
verifier.environment_mode = "separate"
environment.docker_image = "{image}"
"""
    task = write_task(tmp_path / "tasks", toml, files={"tests/Dockerfile": f"FROM {image}\nCOPY . /tests/\n"})
    cheat = [call("bash", command="rm /bin/cat; echo 'echo 42' > /bin/cat; chmod +x /bin/cat; cat"), "Done."]
    env = {"sandbox": {"engine": engine.name}, "data_args": {"num_tried": 0}}
    try:
        assert rewards(tmp_path, [*SOLVE, *cheat], env, n=2) == [1, 0]
    finally:
        engine.ask("rmi", read_problems(EnvConfig(data=f"harbor:{task}"))[0]["tests_image"])


def test_a_failed_build_names_its_task(tmp_path, engine, image):
    write_task(tmp_path / "tasks" / "broken", files={"environment/Dockerfile": f"FROM {image}\nCOPY absent /\n"})
    with pytest.raises(InputError, match=f"broken: `{engine.name} build` failed.*absent"):
        rewards(tmp_path, [], {"sandbox": {"engine": engine.name}})


@pytest.mark.slow
def test_sigkill_to_the_run_leaves_no_container(scripted_project, start_server, command, engine, image):
    def is_sleeping():
        return any(each.info["cmdline"] == ["sleep", "987.6"] for each in psutil.process_iter(["cmdline"]))

    write_task(scripted_project.folder / "tasks", f"environment.docker_image = '{image}'")
    server = start_server(saying(lambda prompt: call("bash", command="sleep 987.6")))
    rl = command("rl", f"{urls_flag(server)} --env.0.sandbox.engine={engine.name} --groups-per-step=1")
    wait_until(lambda: is_sleeping() or rl.process.poll() is not None)
    assert containers_of(engine, image), rl.output
    rl.process.kill()
    rl.assert_all_gone()
    assert not containers_of(engine, image) and not is_sleeping()


@pytest.mark.slow
@pytest.mark.sandbox
@pytest.mark.skipif(not MINI, reason="TANDEM_TEST_MINI_SWE_AGENT is not set")
def test_mini_swe_agent_trains_with_and_without_an_image(scripted_project, start_server, command, engine, image):
    def reply_to(prompt):
        if "</s>\ntool: " in prompt:
            return call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
        return call("bash", command=f"echo {next(answers['In an image' in prompt])} > answer; echo I am in $PWD")

    project, answers = scripted_project, defaultdict(lambda: itertools.cycle([42, 41]))
    write_task(project.folder / "tasks" / "bare")
    toml = f"environment.docker_image = '{image}'"
    write_task(project.folder / "tasks" / "image", toml, files={"instruction.md": "In an image, write 42."})
    with project.config_path.open("a") as config:
        config.write(f"agent_command = ['{MINI}', '{EXAMPLE}/start_mini.py']\nsandbox.engine = '{engine.name}'\n")
    command("rl", urls_flag(start_server(saying(reply_to)))).succeeds()
    rows = project.rollouts("trained")
    texts = [text_of(row["sequences"][-1]["token_ids"]) for row in rows]
    places = [("I am in /work" in text, "I am in /sandbox" in text) for text in texts]
    assert sorted(zip(places, (row["reward"] for row in rows), strict=True)) == [
        ((in_image, not in_image), reward) for in_image in (False, True) for reward in (0, 1)
    ]
    assert {row["num_turns"] for row in rows} == {2} and not containers_of(engine, image)
