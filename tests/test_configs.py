"""The data and the rewards of the examples. `test_config_runs.py` starts each of them."""

import asyncio
import itertools
import json
import re
import runpy
from pathlib import Path

import pytest

from orchestrator.data.problems import read_problems
from orchestrator.envs.environment import open_environments
from orchestrator.rewards.styles import Progress
from orchestrator.rollouts.generation import Sampling
from orchestrator.workers.pool import WorkerPools
from shared.config.cli import parse
from shared.runtime.teardown import Teardown
from shared.runtime.usercode import load_callable
from tests.support.hub import write_repository
from tests.support.scripted import ScriptedServer, save_scripted_model

CONFIGS = Path(__file__).parent.parent / "configs"


@pytest.fixture
def gsm8k(tmp_path, monkeypatch):
    """A folder that is laid out as that dataset's repository is."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    splits = {split: [{"question": split, "answer": "#### 007"}] for split in ("train", "test")}
    return write_repository(tmp_path / "gsm8k", {"main": splits})


def running_totals(row):
    return [f"It is {total}." for total in itertools.accumulate(row["numbers"])][1:]


SOLUTIONS = {  # the right replies to a row, worked out from its question
    "quickstart.toml": lambda row: [f"Let me see, 1 + 1 is 2. So {eval(row['prompt'][8:-1])}."],
    "gsm8k.toml": lambda row: ["So it is \\boxed{7}"],
    "own_csv/config.toml": lambda row: [f"{max(int(row['first']), int(row['second']))} is larger than 0"],
    "from_verl/config.toml": lambda row: [f"It is {eval(row['prompt'][0]['content'][8:-1])}."],
    "from_trl/config.toml": lambda row: [f" {eval(row['prompt'][0]['content'][8:-1])}."],
    "running_total/config.toml": running_totals,
    "reasoning_gym.toml": lambda row: [row["answer"]],
    "agent/config.toml": lambda row: [f"It is {row['answer']}."],
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SOLUTIONS)
def test_a_recipe_rewards_the_right_reply_alone(tmp_path, gsm8k, recipe):
    tokenizer = save_scripted_model(tmp_path / "model")
    flags = [f"--{key}.0.data={gsm8k}" for key in ("env", "eval.env") if recipe == "gsm8k.toml"]
    flags += ["--model.seq-len=2048"] if recipe.startswith("agent") else []  # a token is a character here
    config = parse([f"@{CONFIGS / recipe}", f"--model.name={tmp_path}/model", *flags], {})

    async def reward_of(env, replies, max_tokens=99):
        episodes = await env.generate(0, ScriptedServer(tokenizer, replies), Sampling(1, 1.0, max_tokens, 0))
        return (await env.score(0, episodes, Progress(0, 1)))[0].reward

    async def main():
        async with Teardown() as teardown:
            both = await open_environments(config, config.env, WorkerPools(tmp_path / "log", teardown))
            [train], [held_out] = (envs.values() for envs in both)
            assert not {json.dumps(row) for row in train.problems} & {json.dumps(row) for row in held_out.problems}
            for env in (train, held_out):
                right = SOLUTIONS[recipe](env.problems[0])
                assert await reward_of(env, right) >= 1
                if "from_" not in recipe:  # the other trainers do not tell a reward that the reply was cut off
                    assert await reward_of(env, right, max_tokens=len(right[0])) <= 0.2
                assert [await reward_of(env, [wrong]) <= 0.2 for wrong in ("999", "no idea")] == [True, True]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("completion", "finish_reason", "reward"),
    [("22 + 3 = 25.", "stop", 1), ("22 + 3 = 25", "length", 0), ("25 - 3 = 22", "stop", 0), ("no idea", "stop", 0)],
)
def test_the_quickstart_rewards_the_last_number(completion, finish_reason, reward):
    [env] = parse([f"@{CONFIGS}/quickstart.toml"], {}).env
    assert (
        load_callable(env.reward[0].function)(completion=completion, answer="25", finish_reason=finish_reason) == reward
    )


def test_the_rule_for_notes_passes_no_rejected_one_and_its_names_are_held_out():
    config = parse([f"@{CONFIGS}/rlhf/rl.toml"], {})
    train, held_out = (list(read_problems(env)) for _, env in config.named_envs)
    rule = load_callable(config.eval.env[0].reward[0].function)
    assert not any(rule(row["prompt"], row["rejected"], "stop") for row in train + held_out)
    note = "Thank Mia for the red mug.", "Dear Mia, thanks for the red mug!"
    assert rule(*note, "stop") and not rule(*note, "length")
    seen, new = ({word for row in rows for word in row["prompt"].split()} for rows in (train, held_out))
    assert seen & new == {"Thank", "for", "the"}


def test_the_example_agent_gives_each_rows_answer_when_the_model_calls_the_right_tool():
    agent = runpy.run_path(str(CONFIGS / "agent" / "agent.py"))
    for _, env in parse([f"@{CONFIGS}/agent/config.toml"], {}).named_envs:
        for row in read_problems(env):
            item = row["prompt"].rpartition("the ")[2].split()
            tool = agent["TOOLS"]["stock" if "stock" in row["prompt"] else "price"]
            assert tool(" ".join(item[:2]).rstrip("?")) == row["answer"]


@pytest.mark.parametrize(
    "recipe",
    ["quickstart.toml", *(f"{name}/config.toml" for name in ("from_trl", "from_verl", "own_csv", "running_total"))],
)
def test_no_held_out_problem_is_a_training_problem_with_its_numbers_in_another_order(recipe):
    def numbers_in(row):
        return tuple(sorted(re.findall(r"\d+", str(row.get("prompt", row)))))

    train, held_out = (
        set(map(numbers_in, read_problems(env))) for _, env in parse([f"@{CONFIGS / recipe}"], {}).named_envs
    )
    assert all(train | held_out) and not train & held_out
