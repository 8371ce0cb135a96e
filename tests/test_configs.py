"""The recipes that users copy."""

import asyncio
import itertools
import json
import runpy
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.data.problems import read_problems
from orchestrator.envs.environment import open_environments
from orchestrator.envs.reward_styles import Progress
from orchestrator.servers.engine import Sampling
from orchestrator.workers.pool import WorkerPools
from shared.config.cli import parse
from shared.config.paths import missing_files
from shared.errors import InputError
from shared.modeling.diffusion.spec import check_pipeline
from shared.runtime.teardown import Teardown
from shared.runtime.usercode import load_callable
from tandem.check import check_for
from tests.support.scripted import ScriptedServer, save_scripted_model

CONFIGS = Path(__file__).parent.parent / "configs"


@pytest.fixture
def gsm8k(tmp_path, monkeypatch):
    """A folder that is laid out as that dataset's repository is."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n"
    (tmp_path / "gsm8k").mkdir()
    for split in ("train", "test"):
        pq.write_table(pa.table({"question": [split], "answer": ["#### 007"]}), tmp_path / "gsm8k" / f"{split}.parquet")
        card += f"  - split: {split}\n    path: {split}.parquet\n"
    (tmp_path / "gsm8k" / "README.md").write_text(card + "---\n")
    return tmp_path / "gsm8k"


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


DIFFUSION_RECIPES = ["diffusion.toml", "gpu/sd35_lora.toml"]
ELSEWHERE = {
    *DIFFUSION_RECIPES,
    "verifiers/config.toml",
    "verifiers/env.toml",
    "sentiment/config.toml",
    *("sft.toml", "distill.toml", "pictures/config.toml"),
}  # these download, or have tests of their own
TEXT_RECIPES = sorted({str(path.relative_to(CONFIGS)) for path in CONFIGS.rglob("*.toml")} - ELSEWHERE)


@pytest.mark.parametrize("recipe", TEXT_RECIPES)
def test_every_recipe_checks_its_data_and_rewards_the_right_reply_alone(tmp_path, gsm8k, recipe):
    tokenizer = save_scripted_model(tmp_path / "model")
    task = "gsm8k.toml" if recipe.startswith("gpu/") else recipe  # those are layered on a task
    flags = [f"--{key}.0.data={gsm8k}" for key in ("env", "eval.env") if task == "gsm8k.toml"]
    flags += ["--model.seq-len=4096", "--sampling.max-tokens=99"] if task != recipe else []
    flags += ["--model.seq-len=2048"] if recipe.startswith("agent") else []  # a token is a character here
    config = parse([f"@{CONFIGS / task}", f"@{CONFIGS / recipe}", f"--model.name={tmp_path}/model", *flags], {})

    async def reward_of(env, replies, max_tokens=99):
        episodes = await env.generate(0, ScriptedServer(tokenizer, replies), Sampling(1, 1.0, max_tokens, 0))
        return (await env.score(0, episodes, Progress(0, 1)))[0].reward

    async def main():
        async with Teardown() as teardown:
            both = await open_environments(config, config.env, WorkerPools(tmp_path / "log", teardown))
            [train], [held_out] = (envs.values() for envs in both)
            assert not {json.dumps(row) for row in train.problems} & {json.dumps(row) for row in held_out.problems}
            for env in (train, held_out):
                right = SOLUTIONS[task](env.problems[0])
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


@pytest.mark.slow
def test_the_loop_of_ones_own_runs_to_its_end(tmp_path, model_of, capsys):
    script = runpy.run_path(str(CONFIGS / "own_loop" / "loop.py"))
    script["CONFIG"]["model"]["name"], script["CONFIG"]["output_dir"] = str(model_of("llama")), str(tmp_path / "run")
    asyncio.run(script["main"]())
    assert "RL step 14" in capsys.readouterr().out and (tmp_path / "run/models/final/model.safetensors").exists()


def test_the_gsm8k_recipe_reads_a_subset_and_split_of_a_dataset_repository(gsm8k):
    [env] = parse([f"@{CONFIGS}/gsm8k.toml", "--eval.env.0.data", str(gsm8k)], {}).eval.env
    assert list(read_problems(env)) == [{"question": "test", "answer": "#### 007"}]
    with pytest.raises(InputError, match=r"does not load as a dataset.*other"):
        read_problems(env.model_copy(update={"subset": "other"}))


@pytest.mark.parametrize("recipe", DIFFUSION_RECIPES)
def test_the_diffusion_recipes_have_their_data_and_fit_a_pipeline_of_their_kind(recipe, pipeline_of):
    config = parse([f"@{CONFIGS / recipe}"], {})
    assert (
        config.diffusion and not missing_files(config) and all(len(read_problems(env)) for _, env in config.named_envs)
    )
    tiny = [
        f"--model.name={pipeline_of('sd3' if config.model.lora else 'ddpm')}",
        "--diffusion.height=16",
        "--diffusion.width=16",
    ]
    check_pipeline(parse([f"@{CONFIGS / recipe}", *tiny], {}))


def test_the_example_agent_gives_each_rows_answer_when_the_model_calls_the_right_tool():
    agent = runpy.run_path(str(CONFIGS / "agent" / "agent.py"))
    for _, env in parse([f"@{CONFIGS}/agent/config.toml"], {}).named_envs:
        for row in read_problems(env):
            item = row["prompt"].rpartition("the ")[2].split()
            tool = agent["TOOLS"]["stock" if "stock" in row["prompt"] else "price"]
            assert tool(" ".join(item[:2]).rstrip("?")) == row["answer"]


def test_the_sentiment_recipe_has_its_data():
    assert all(len(read_problems(env)) for _, env in parse([f"@{CONFIGS}/sentiment/config.toml"], {}).named_envs)


@pytest.mark.parametrize("recipe", ["sft.toml", "distill.toml", "pictures/config.toml"])
def test_the_recipes_for_post_training_pass_the_check(recipe, vlm_of):
    model = vlm_of("idefics3")
    flags = {"sft.toml": ["--supervised"], "distill.toml": [f"--teacher.name={model}"]}.get(recipe, [])
    config = parse([f"@{CONFIGS / recipe}", f"--model.name={model}", *flags], {})
    asyncio.run((check := check_for(config)(config, None, 2, print)).run())
    assert not check.faults and not check.warnings


def test_the_verifiers_recipe_runs_its_script_in_its_own_folder():
    config = parse([f"@{CONFIGS}/verifiers/config.toml"], {})
    [env] = config.env
    assert not missing_files(config) and all((env.agent_dir / name).is_file() for name in env.agent_command[-2:])
