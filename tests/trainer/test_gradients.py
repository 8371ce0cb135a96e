"""Whatever the packing, the micro-batches and the ranks, the gradient is that of a plain loop over the rollouts."""

import functools
import math

import numpy as np
import pytest
import torch

from shared.config import Config
from shared.rpc.samples import Sample
from tests.support.marks import exhaustive
from tests.support.models import ARCHITECTURES, VOCAB, load_reference
from tests.support.ranks import on_ranks, whole
from tests.support.threads import single_world
from trainer.learner import Learner

TEMPERATURE = 0.8
KINDS = [kind for kind in ARCHITECTURES if kind not in ("mamba", "stray window")]  # one covers the slow path
SETTINGS = {
    "one pass": {"micro_batch_tokens": 4096},
    "several passes": {"micro_batch_tokens": 220, "activation_checkpointing": True},
    "a pass each": {"micro_batch_tokens": 1},
    "flat": {"micro_batch_tokens": 400, "packing": "flat"},
}


def make_calls():
    """Lengths from 2 to 200, shared openings, duplicates, gaps in the loss, and zero or varying advantages."""
    rng = np.random.default_rng(0)

    def tokens(size):
        return rng.integers(len(VOCAB), size=size).tolist()

    def sample(prompt, completion, advantage, every=1):
        positions = range(len(prompt), len(prompt) + len(completion), every)
        return Sample.of(prompt + completion, positions, rng.uniform(-4, -2.5, len(positions)), advantage)

    system, opening = tokens(12), tokens(4)
    batch = [sample(tokens(1), tokens(1), 1.0), sample(tokens(20), tokens(180), -0.5, every=3)]
    batch.append(sample(system, tokens(4), [0.0, 0.0, -1.0, 2.0]))
    for question in (tokens(3), tokens(30)):
        completions = [opening, opening, opening + tokens(25), opening + tokens(2), tokens(9), tokens(7)]
        advantages = [0.7, -0.2, 1.1, -0.9, 0.4, 0.0]
        batch += [sample(system + question, *each) for each in zip(completions, advantages, strict=True)]
    # The first call has no gradient, and the second has fewer sequences than there are ranks.
    return [[sample(system, tokens(5), 0.0)], [sample(system, tokens(6), 0.3)], batch]


def make_learner(world, folder, dtype="auto", lora=None, **trainer):
    trainer = {"optim": {"max_grad_norm": 1e9}} | trainer
    return Learner(
        Config(model={"name": str(folder), "seq_len": 256, "dtype": dtype, "lora": lora}, trainer=trainer), world
    )


def gradient_of(learner):
    for call in make_calls():
        learner.forward_backward(call, TEMPERATURE)
    norm = learner.finish_gradient()
    return {name: whole(parameter.grad) for name, parameter in learner.parameters.items()}, norm


def all_gradients(world, folders):
    return {
        (kind, name): gradient_of(make_learner(world, folder, **setting))
        for kind, folder in folders.items()
        for name, setting in SETTINGS.items()
    } | {"bfloat16": gradient_of(make_learner(world, folders["qwen3"], "bfloat16"))}


@functools.cache
def plain_gradient(folder):
    model, count = load_reference(folder), 0
    for sample in (sample for call in make_calls() for sample in call):
        tokens, positions = torch.tensor(sample.tokens).long(), torch.tensor(sample.positions).long()
        p = (model(tokens[None]).logits[0] / TEMPERATURE).softmax(-1)[positions - 1, tokens[positions]]
        q = torch.tensor(sample.logprobs).exp()
        advantages = torch.tensor(sample.advantages)
        keep = torch.where(advantages > 0, p - q <= 0.2, q - p <= 0.2)
        (-(keep * advantages * (p / q).clamp(max=8)).detach() * p.log()).sum().backward()
        count += len(positions)
    return {name: parameter.grad / count for name, parameter in model.named_parameters()}


@pytest.fixture(
    scope="module",
    params=[1, pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=exhaustive)],
    ids=lambda size: f"{size} ranks",
)
def gradients(request, model_of, tmp_path_factory):
    folders = {kind: str(model_of(kind)) for kind in KINDS}
    if request.param == 1:
        return all_gradients(single_world(), folders)
    return on_ranks(request.param, all_gradients, tmp_path_factory.mktemp("gradients"), folders)


def flat(gradient, order):
    return torch.cat([gradient[name].flatten() for name in order])


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_is_that_of_a_plain_loop(gradients, model_of, kind, setting):
    gradient, norm = gradients[kind, setting]
    expected = plain_gradient(model_of(kind))
    torch.testing.assert_close(gradient, expected, atol=2e-6, rtol=1e-4)
    assert norm == pytest.approx(flat(expected, expected).norm().item(), rel=1e-4)


def test_bfloat16_compute_keeps_float32_gradients_close_to_the_exact_ones(gradients, model_of):
    expected, (gradient, _) = plain_gradient(model_of("qwen3")), gradients["bfloat16"]
    assert {each.dtype for each in gradient.values()} == {torch.float32}
    assert 0.99 < torch.cosine_similarity(flat(gradient, expected), flat(expected, expected), dim=0) < 1 - 1e-6


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_only_unfit_models_take_the_slow_path(model_of, kind, caplog):
    is_unfit = kind in ("mamba", "stray window", "recurrent")
    assert make_learner(single_world(), model_of(kind)).policy.can_pack != is_unfit
    assert ("exact but slower" in caplog.text) == is_unfit


def test_an_update_is_adamw_on_the_clipped_gradient(model_of):
    learner = make_learner(single_world(), model_of("llama"), optim={"max_grad_norm": 0.01, "eps": 1e-4})
    model = load_reference(model_of("llama"))
    for name, parameter in model.named_parameters():
        parameter.grad = plain_gradient(model_of("llama"))[name].clone()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-4, weight_decay=0).step()
    for call in make_calls():
        learner.forward_backward(call, TEMPERATURE)
    assert learner.optim_step(0.1)["grad_norm"] == pytest.approx(norm.item(), rel=1e-4) and norm > 0.01
    torch.testing.assert_close(learner.parameters, dict(model.named_parameters()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("advantage", [None, 0.0, 3e38])
def test_a_gradient_that_is_absent_or_not_finite_changes_no_weight(model_of, advantage):
    learner = make_learner(single_world(), model_of("llama"))
    learner.forward_backward(make_calls()[-1], 1.0)
    learner.optim_step(0.1)  # so that there is momentum
    before = {name: whole(parameter) for name, parameter in learner.parameters.items()}
    if advantage is not None:
        learner.forward_backward([Sample.of([3, 4, 5], [1, 2], [-9, -9], advantage)] * 5, 1.0)
    metrics = learner.optim_step(0.1)
    assert metrics["update_skipped"] == 1 and learner.version == 2
    assert math.isfinite(metrics["grad_norm"]) == (not advantage)
    assert "logprob_gap/mean" not in metrics if advantage is None else metrics["logprob_gap/mean"] > 0
    torch.testing.assert_close(learner.parameters, before, atol=0, rtol=0)
