"""Each family of models stays on-policy through large updates."""

import asyncio
from contextlib import contextmanager

import pytest

from orchestrator.rollouts.generation import Sampling
from orchestrator.servers.engine import Settings
from orchestrator.servers.vllm import VllmEngine
from shared.errors import InputError
from shared.rpc.samples import Sample
from tests.contract.conftest import LONG, SHAPE, VLLM, serving
from tests.contract.test_runs import LARGE_UPDATES
from tests.support.models import gap_of, make_model
from tests.support.project import Project
from tests.support.threads import ServerThread, orchestrate_here, single_world, trainer_thread, urls_flag
from tests.trainer.test_gradients import make_learner
from tests.trainer.test_state import update

pytestmark = pytest.mark.slow

WIDER = SHAPE | {"moe_intermediate_size": 64}
GEMMA = {"query_pre_attn_scalar": 32, "initializer_range": 0.05}  # with larger weights, every rollout is the same
FAMILIES = {
    "softcap": GEMMA,
    "gemma3": GEMMA,
    "gemma4": {"initializer_range": 0.05},
    "scaled": {},
    "sliding": {},
    "sinks": {},
    "moe": {},
    "hybrid": {},
    "hybrid moe": {},
}
PROMPT = list(range(3, 23))
LORA = "--model.lora.rank 4"


@contextmanager
def serving_on_a_thread(project, flags):
    yield (server := ServerThread(project.config(flags)).start())
    server.stop()


def train(project, server, flags):
    config = project.config(
        f"{LONG} {LARGE_UPDATES} --max-steps 3 --groups-per-step 2 --eval.env [] {urls_flag(server)} {flags}"
    )
    with trainer_thread(config):
        orchestrate_here(config)


def project_for(folder, kind):
    project = Project(folder, make_model(folder / "model", kind, **WIDER | FAMILIES[kind]))
    project.write_data("train.jsonl", [{"prompt": "abc 123 " * 5 + str(number)} for number in range(4)])
    return project


@pytest.mark.parametrize(("kind", "flags"), [*((kind, "") for kind in FAMILIES), ("moe", LORA), ("sinks", LORA)])
def test_the_gap_stays_small(tmp_path, backend, kind, flags):
    if (is_vllm := "vllm" in backend) and kind not in ("softcap", "gemma3", "scaled", "sliding"):
        pytest.skip(
            "vLLM's CPU build cannot load Qwen3.5, was not tried on Gemma 4, and can neither reload nor adapt experts"
        )
    project = project_for(tmp_path, kind)
    with (serving if is_vllm else serving_on_a_thread)(project, f"{backend} {flags}") as server:
        train(project, server, flags)
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-3
    assert not any(line["update_skipped"] for line in project.steps())


@pytest.mark.exhaustive
@pytest.mark.skipif(not VLLM, reason="TANDEM_TEST_VLLM is not set")
@pytest.mark.parametrize("kind", ["moe", "sinks"])
def test_vllm_serves_an_export_with_experts_as_the_trainer_scores_it(tmp_path, kind):
    project = project_for(tmp_path, kind)
    learner = make_learner(single_world(), tmp_path / "model")
    update(learner)
    learner.policy.exporter.export(tmp_path / "export")()
    flags = f"--model.name {tmp_path}/export"

    async def sample(url):
        engine = VllmEngine(url, Settings.of(project.config(flags)))
        replies = await engine.generate(PROMPT, Sampling(8, 1.0, 30, 0), cache_salt="a", adapter=None)
        await engine.close()
        places = [range(len(PROMPT), len(PROMPT) + each.size) for each in replies]
        return [
            Sample.of([*PROMPT, *each.ids], own, each.logprobs, 0) for each, own in zip(replies, places, strict=True)
        ]

    with serving(project, f"{flags} {LONG} --inference.vllm-command {VLLM} --inference.kv-cache-gb 0.05") as server:
        assert gap_of(learner, asyncio.run(sample(server.url)), 1.0) < 1e-3
        if kind == "sinks":
            with pytest.raises(InputError, match="keeps its old experts"):
                train(project, server, flags)
