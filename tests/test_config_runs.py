"""Everything under configs/, through its real command or on threads, with tiny models and small sizes.

Hub datasets come from a stand-in. If TANDEM_TEST_PINNED_VLLM names a Python that has the `vllm` extra, the commands can
import its packages, as on a machine with GPUs. They change what transformers and datasets do.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomli
import transformers

from orchestrator.data.hub import is_on_hub
from orchestrator.monitor.metrics_file import is_evaluation, is_step, read_metrics
from shared.config.cli import parse
from shared.runtime.layout import RunFolder
from tests.diffusion.test_rewards import scorers  # noqa: F401
from tests.support.hub import Hub, write_repository
from tests.support.models import make_model, make_tokenizer
from tests.support.processes import Command
from tests.support.scripted import ASCII, CHAT
from tests.support.threads import ServerThread, orchestrate_here, trainer_thread, urls_flag

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[1] / "configs"
PINNED = os.environ.get("TANDEM_TEST_PINNED_VLLM")
NAMES = sorted(
    {str(path.relative_to(CONFIGS)) for pattern in ("*.toml", "*/*.toml") for path in CONFIGS.glob(pattern)}
    - {"harbor/mini_swe_agent.toml"}  # the agent takes seconds to start, so test_harbor_runs.py has one short run
    - {"verifiers/env.toml"}  # another program's
    - {"rlhf/reward_model.toml", "rlhf/rl.toml", "rlhf/sft.toml"}  # each needs the one before, so they have one test
)
ON_PAIRS = ("recipes/dpo.toml", "recipes/kto.toml", "recipes/reward_model.toml")
# Starting processes takes most of a run's time, so the others run on threads, and as commands among the exhaustive.
# test_tutorial.py has the README's two.
AS_COMMANDS = ("gsm8k", "gpu/sd35", "sft", "pictures", "sentiment", "verifiers", "harbor")
# In CI, tests/diffusion/test_families.py has these families.
ONLY_EXHAUSTIVE = ("gpu/sdxl", "gpu/qwen_image", "gpu/flux2", "gpu/kontext", "gpu/wan")
SCRIPTS = sorted(
    str(path.relative_to(CONFIGS))
    for path in CONFIGS.glob("*/*.py")
    if re.search(r"tandem\.(train|connect)", path.read_text())
)
TASKS = {
    "denoising": "diffusion.toml",
    "gpu": "gsm8k.toml",
    "int8": "quickstart.toml",
    "recipes": "own_csv/config.toml",
    "rloo": "quickstart.toml",
    "screening": "quickstart.toml",
    "top_p": "quickstart.toml",
    "tuning": "quickstart.toml",
}  # under the configs of these folders that have no data
SIZES = "--max-steps=2 --groups-per-step=1 --trainer.ranks=1 --inference.tensor-parallel=1"
SIZES += " --trainer.expert-parallel=1 --trainer.context-parallel=1"
TEXT_SIZES = "--model.seq-len=1024"  # a token is a character here
IMAGE_SIZES = "--diffusion.height=16 --diffusion.width=16 --diffusion.eval-steps=4 --eval.group-size=1"


def text_model(folder, kind="llama"):
    make_model(folder, kind, vocab_size=len(ASCII), max_position_embeddings=4096)
    make_tokenizer(ASCII, CHAT).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory, pipeline_of, vlm_of, scorers):  # noqa: F811
    """By a word in the name of the real one. The last fits any name."""
    classifier = text_model(tmp_path_factory.mktemp("classifier"))
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    transformers.AutoModelForSequenceClassification.from_pretrained(classifier, **labels).save_pretrained(classifier)
    texts = {"A3B": "moe", "Qwen3": "qwen3", "gpt2": "gpt2", "": "llama"}
    return {
        "ddpm": pipeline_of("ddpm"),
        "stable-diffusion-3": pipeline_of("sd3"),
        "stable-diffusion-xl": pipeline_of("sdxl"),
        "Qwen-Image": pipeline_of("qwen"),
        "klein-base": pipeline_of("klein"),
        "Kontext": pipeline_of("kontext-distilled"),
        "Wan2": pipeline_of("wan"),
        "SmolVLM": vlm_of("idefics3"),
        "PickScore": scorers / "clip",
        "CLIP": scorers / "clip",
        "sst-2": classifier,
    } | {word: text_model(tmp_path_factory.mktemp(kind), kind) for word, kind in texts.items()}


@pytest.fixture(scope="module")
def with_extra(tmp_path_factory):
    """The variables that put the extra's packages after our own."""
    if not PINNED:
        return {}
    [packages], folder = Path(PINNED).parents[1].glob("lib/*/site-packages"), tmp_path_factory.mktemp("extra")
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.path.append({str(packages)!r})\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub") as hub:
        yield hub


def stand_in_for(name, tiny_models, folder):
    """A folder in the working directory goes before a model on the hub that has the same name."""
    if not (link := folder / name).exists():
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(next(model for word, model in tiny_models.items() if word in name))


def offline_uv(folder):
    """The variables under which `uv` installs only from its cache. `verifiers` overrides UV_OFFLINE."""
    if not (cache := os.environ.get("TANDEM_TEST_UV_CACHE")):
        pytest.skip("TANDEM_TEST_UV_CACHE is not set")
    # The program itself, since a version manager's shim would put its own folder before ours in PATH.
    uv = subprocess.check_output(["uv", "run", "--offline", "--no-project", "printenv", "UV"], text=True).strip()
    (wrapper := folder / "uv").write_text(f'#!/bin/sh\nexec "{uv}" --offline "$@"\n')
    wrapper.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "HOME": str(folder), "UV_CACHE_DIR": cache}


def run(program, args, folder, variables):
    command = Command(program, args, folder, variables)
    try:
        command.succeeds()
    finally:
        command.kill_all()
    [metrics] = folder.glob("outputs/*/metrics.jsonl")
    return RunFolder(metrics.parent), read_metrics(metrics), command.output


def run_on_threads(program, args, folder, variables):
    """For data on the hub the orchestrator is a command, since `datasets` reads the hub's address at its import."""
    with contextlib.chdir(folder), contextlib.ExitStack() as stack:
        if (config := parse(args, {})).uses_servers:
            stack.callback((server := ServerThread(config).start()).stop)
            config = parse(args := [*args, *urls_flag(server).split()], {})
        with trainer_thread(config):
            if any(is_on_hub(env.data) for _, env in config.named_envs):
                return run("orchestrator", args, folder, variables)
            orchestrate_here(config)
    return (run_folder := RunFolder(config.output_dir)), read_metrics(run_folder.metrics), ""


def train(name, folder, hub, tiny_models, variables, run=run, device="cpu", max_gap=1e-3):
    text = (CONFIGS / name).read_text()
    task = "rlhf/sft.toml" if name in ON_PAIRS else TASKS.get(Path(name).parent.name)
    task = "diffusion.toml" if name == "recipes/nft.toml" else task
    names = [name] if "env" in tomli.loads(text) else [task, name]
    program, args = "sft" if "uv run sft" in text else "rl", [f"@{CONFIGS / each}" for each in names]
    config = parse([*args, f"--supervised={program == 'sft'}"], {})
    models = [config.model.name, config.teacher and config.teacher.name]
    for key, env in config.named_envs:
        for place, reward in enumerate(env.reward):
            models += [reward.args.get("model"), reward.args.get("processor")]
            args += [f"--{key}.reward.{place}.args.device={device}"] * ("device" in reward.args)
        if env.needs_sandbox and not shutil.which("bwrap"):
            pytest.skip("needs bubblewrap")
        if is_on_hub(env.data) and not (repository := hub.repositories / env.data).exists():
            rows = [{env.prompt_column: f"What is {n} + {n}?", env.answer_column: f"#### {2 * n}"} for n in range(8)]
            write_repository(repository, {env.subset or "default": {"train": rows[:6], "test": rows[6:]}})
        if env.opponent:  # here and with an agent, each held-out episode is a process
            args.append(f"--{key}.data-args.size=2")
        if env.has_agent and key.startswith("eval"):
            (few := folder / "few.jsonl").write_text("".join(Path(env.data).read_text().splitlines(True)[:4]))
            args.append(f"--{key}.data={few}")
        if env.agent_command[:1] == ["uv"]:
            variables = variables | offline_uv(folder)
    for model in filter(None, models):
        stand_in_for(model, tiny_models, folder)
    sizes = f"{SIZES} {IMAGE_SIZES if config.diffusion else TEXT_SIZES}"
    sizes += " --groups-per-step=2" * bool(config.kto)
    sizes += " --diffusion.frames=5" * bool(config.diffusion and config.diffusion.frames)
    if config.uses_servers:
        sizes += " --group-size=2" + " --sampling.max-tokens=8" * (not config.diffusion)
    if config.buffer.screen:  # the tiny model solves no sum, so no group would be kept
        (folder / "coin.py").write_text("def reward(completion): return sum(map(ord, completion)) % 2")
        sizes += f" --group-size=4 --env.0.reward={folder}/coin.py:reward"

    run_folder, lines, output = run(program, [*args, *sizes.split()], folder, hub.environ | variables)
    assert [line["step"] for line in lines if is_step(line)] == [1, 2] and run_folder.checkpoint_at(2).is_dir()
    assert [line["step"] for line in lines if is_evaluation(line)] == [0, 2] * bool(config.eval.env)
    assert not any(value for line in lines for key, value in line.items() if "failed" in key), output
    gaps = [line.get("logprob_gap/mean", 0) for line in lines if not line.get("staleness/max")]
    assert 1e-3 < max(gaps) < 0.15 if config.inference.quantization else all(gap < max_gap for gap in gaps)
    return output


@pytest.mark.parametrize("name", [each for each in NAMES if not each.startswith(AS_COMMANDS + ONLY_EXHAUSTIVE)])
def test_a_config_trains_and_evaluates_on_threads(name, tmp_path, hub, tiny_models):
    train(name, tmp_path, hub, tiny_models, {}, run_on_threads)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[] if each.startswith(AS_COMMANDS) else pytest.mark.exhaustive) for each in NAMES]
)
def test_a_config_trains_and_evaluates(name, tmp_path, hub, tiny_models, with_extra):
    train(name, tmp_path, hub, tiny_models, with_extra)


@pytest.mark.exhaustive
def test_each_stage_from_supervised_training_to_rl_finds_the_one_before(tmp_path, tiny_models):
    stand_in_for("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_models, tmp_path)
    for program, name in (("sft", "sft"), ("rl", "reward_model"), ("rl", "rl")):
        command = Command(program, [f"@{CONFIGS}/rlhf/{name}.toml", "--groups-per-step=1"], tmp_path, {})
        try:
            command.succeeds()
        finally:
            command.kill_all()
    lines = read_metrics(tmp_path / "outputs/notes-rl/metrics.jsonl")
    assert all(line["reward/std"] > 0 for line in filter(is_step, lines)) and "eval/notes/reward" in lines[-1]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_runs_to_its_end(name, tmp_path, hub, tiny_models, with_extra):
    stand_in_for("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_models, tmp_path)
    _, lines, output = run("python", [CONFIGS / name], tmp_path, hub.environ | with_extra)
    model = tmp_path / output.partition("The model is in ")[2].strip()
    assert sum("reward/mean" in line for line in lines) >= 6 and (model / "model.safetensors").is_file()


@pytest.mark.skipif(not PINNED, reason="TANDEM_TEST_PINNED_VLLM is not set, so no config ran with the extra's packages")
def test_a_model_with_a_tekken_tokenizer_trains_beside_the_extra(tmp_path, hub, with_extra):
    model = text_model(tmp_path / "mistral", "sliding")
    *_, tekken = sorted(Path(PINNED).parents[1].glob("lib/*/site-packages/mistral_common/data/tekken_*.json"))
    shutil.copyfile(tekken, model / "tekken.json")
    code = f"import transformers; print(type(transformers.AutoTokenizer.from_pretrained('{model}')))"
    assert b"MistralCommon" in subprocess.check_output([sys.executable, "-c", code], env=os.environ | with_extra)
    train("gsm8k.toml", tmp_path, hub, {"": model}, with_extra)
