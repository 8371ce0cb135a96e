"""The critic's values, loss and updates, against a plain model with a linear head."""

import numpy as np
import peft
import pytest
import torch
from msgspec.structs import replace

from shared.config import Config
from tests.support.models import load_reference
from tests.support.ranks import on_ranks, whole
from tests.support.threads import single_world
from tests.trainer.test_gradients import TEMPERATURE, make_calls
from trainer import state
from trainer.learners import Learners

LR, CLIP, BATCH = 0.02, 0.1, make_calls()[-1]
RETURNS = [np.random.default_rng(n).normal(1, 1, len(each.positions)) for n, each in enumerate(BATCH)]
CASES = {"llama": None, "qwen3": None, "gpt2": None, "moe": None, "hybrid": None, "lora": {"rank": 2}}


def learners_of(world, folder, lora=None, dtype="auto", **tables):
    trainer = {"optim": {"max_grad_norm": 1e9, "eps": 1e-3}, "epochs_per_batch": 2, "micro_batch_tokens": 220}
    model = {"name": str(folder), "seq_len": 256, "lora": lora, "dtype": dtype}
    return Learners.load(Config(model=model, trainer=trainer, **{"critic": {"lr": LR, "clip": CLIP}} | tables), world)


def step(learners):
    own = [replace(each, model="critic") for each in BATCH]
    values = learners.score(own, TEMPERATURE)
    own = [each.with_arrays(values=a, returns=b) for each, a, b in zip(own, values, RETURNS, strict=True)]
    learners.forward_backward(BATCH + own, TEMPERATURE)
    metrics = learners.optim_step(1e-3)
    return torch.tensor(np.concatenate(values)), metrics


def weights(learner):
    return {name: whole(each) for name, each in learner.parameters.items()}


def results_on(world, folders, saved):
    found = {}
    for case, lora in CASES.items():
        learners = learners_of(world, folders[case], lora)
        start, steps = weights(learners["critic"]), [step(learners), step(learners)]
        state.Snapshot(learners, saved / case).write()
        found[case] = start, [*steps, step(learners)], weights(learners[""])
    rounded = learners_of(world, folders["lora"], CASES["lora"], "bfloat16")
    return found | {"bfloat16": [step(rounded), step(rounded)]}


@pytest.fixture(scope="module")
def folders(model_of):
    return {case: str(model_of("llama" if lora else case)) for case, lora in CASES.items()}


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)], ids=lambda size: f"{size} ranks")
def results(request, folders, tmp_path_factory):
    args = folders, (saved := tmp_path_factory.mktemp("critic"))
    found = on_ranks(2, results_on, saved, *args) if request.param == 2 else results_on(single_world(), *args)
    return found | {"saved": saved}


def plain_steps(folder, lora, start):
    model = load_reference(folder)
    if lora:
        peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=32, target_modules="all-linear"))
        model.load_state_dict({name: each for name, each in start.items() if "lora" in name}, strict=False)
    head = torch.zeros(model.config.hidden_size, requires_grad=True)
    optimizer = torch.optim.AdamW([head, *model.base_model.parameters()], LR, eps=1e-3, weight_decay=0)
    returns = torch.tensor(np.concatenate(RETURNS)).float()

    def predict():
        states = [model.base_model(torch.tensor(each.tokens)[None].long()).last_hidden_state[0] for each in BATCH]
        return torch.cat([own[each.positions - 1] for own, each in zip(states, BATCH, strict=True)]) @ head

    for _ in range(3):
        before, losses = predict().detach(), []
        for _ in range(2):
            values = predict()
            clipped = before + (values - before).clamp(-CLIP, CLIP)
            losses.append(torch.max((values - returns) ** 2, (clipped - returns) ** 2).mean() / 2)
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        yield before, torch.stack(losses).mean().item()


@pytest.mark.parametrize("case", CASES)
def test_values_and_losses_are_those_of_a_plain_critic(results, folders, case):
    start, steps, _ = results[case]
    for (values, metrics), (expected, loss) in zip(steps, plain_steps(folders[case], CASES[case], start), strict=True):
        torch.testing.assert_close(values, expected, atol=1e-4, rtol=1e-4)
        assert metrics["critic/loss"] == pytest.approx(loss, rel=1e-4)
    assert values.abs().mean() > 0.1 and metrics["critic/lr"] == LR
    assert any(metrics["critic/clipped/share"] > 0 for _, metrics in steps)


def test_in_bfloat16_the_values_are_near_those_in_float32(results):
    rounded, exact = results["bfloat16"][1][0], results["lora"][1][1][0]
    assert 0 < (rounded - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("case", ["llama", "lora"])
def test_the_policy_learns_as_it_would_alone(results, folders, case):
    alone = learners_of(single_world(), folders[case], CASES[case], critic=None)
    for _ in range(3):
        alone.forward_backward(BATCH, TEMPERATURE)
        alone.optim_step(1e-3)
    torch.testing.assert_close(weights(alone[""]), results[case][2], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("case", ["llama", "lora"])
def test_one_state_brings_both_back_on_one_rank(results, folders, case):
    state.load(learners := learners_of(single_world(), folders[case], CASES[case]), results["saved"] / case)
    (values, metrics), (expected, saved) = step(learners), results[case][1][2]
    torch.testing.assert_close(values, expected, atol=1e-5, rtol=1e-5)
    assert metrics["critic/loss"] == pytest.approx(saved["critic/loss"], rel=1e-5)  # it depends on the moments
    assert learners.version == 3


def test_a_state_with_no_critic_gets_a_new_one_but_never_a_trained_one(folders, tmp_path, caplog):
    alone = learners_of(single_world(), folders["llama"], critic=None)
    alone.optim_step(0)
    state.Snapshot(alone, tmp_path / "state").write()
    state.check_fits(learners := learners_of(single_world(), folders["llama"]), tmp_path / "state")
    state.load(learners, tmp_path / "state")
    assert "no `critic`" in caplog.text and not step(learners)[0].any()
    with pytest.raises(ValueError, match="has no"):
        state.check_fits(learners, tmp_path / "state")
