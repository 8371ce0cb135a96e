"""With the sampler's experts and kept tokens, the gradient is that of a plain loop which is told them by hand."""

import functools

import numpy as np
import pytest
import torch

from shared.config import Config
from shared.errors import InputError
from shared.modeling.routers import check_replayable
from shared.rpc.choices import EXPERTS, KEPT_TOKENS, NUM_KEPT
from shared.rpc.samples import Sample
from tests.support.choices import GROUPED, kept_of, plain_scores, with_random_choices
from tests.support.models import ARCHITECTURES, load_reference, make_model
from tests.support.ranks import on_ranks, whole
from tests.support.threads import single_world
from tests.trainer.test_gradients import TEMPERATURE, make_calls, make_learner
from trainer.text import head
from trainer.text.packing import pack, split

ENTROPY_WEIGHT = 0.1
LOSS = {"function": "weighted", "average": "token", "entropy_weight": ENTROPY_WEIGHT}
RECOMPUTED = {"micro_batch_tokens": 220, "activation_checkpointing": True}
DIVIDED = [
    ("moe", {"expert_parallel": 2, "context_parallel": 2, "activation_checkpointing": True}),
    ("sinks", {"expert_parallel": 2, "micro_batch_tokens": 220}),
]


def has_experts(kind):
    return kind in ("moe", "sinks", "hybrid moe")


def samples_for(kind):
    return with_random_choices(make_calls()[-1], has_experts=has_experts(kind))


def gradient_of(world, folder, kind, keys):
    learner = make_learner(world, folder, loss=LOSS, routing_replay=has_experts(kind), **keys)
    samples = samples_for(kind)
    assert not any(map(learner.policy.fault_in, samples))
    learner.forward_backward(samples[:1], TEMPERATURE)  # one target, so that a rank has none
    learner.forward_backward(samples[1:], TEMPERATURE)
    learner.finish_gradient()
    return {name: whole(parameter.grad) for name, parameter in learner.parameters.items()}


@functools.cache
def plain_gradient(folder, kind):
    model, samples = load_reference(folder), samples_for(kind)
    for sample in samples:
        logprobs, entropy = plain_scores(model, sample, TEMPERATURE)
        (-torch.tensor(sample.advantages) * logprobs - ENTROPY_WEIGHT * entropy).sum().backward()
    count = sum(len(sample.positions) for sample in samples)
    return {name: parameter.grad / count for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("moe", {}), ("moe", RECOMPUTED), ("sinks", RECOMPUTED), ("hybrid moe", {}), ("softcap", {}), ("own head", {})],
)
def test_the_gradient_is_that_of_a_plain_loop(model_of, monkeypatch, kind, keys):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1000)
    found, expected = gradient_of(single_world(), model_of(kind), kind, keys), plain_gradient(model_of(kind), kind)
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-4)
    routers = [each for name, each in found.items() if name.endswith(("mlp.gate.weight", "router.weight"))]
    assert len(routers) == 2 * has_experts(kind) and all(each.norm() > 1e-3 for each in routers)


def divided_gradients(world, folders):
    return [gradient_of(world, folders[kind], kind, keys) for kind, keys in DIVIDED]


@pytest.mark.slow
def test_so_it_is_with_experts_and_contexts_divided_among_ranks(model_of, tmp_path):
    found = on_ranks(2, divided_gradients, tmp_path, {kind: str(model_of(kind)) for kind, _ in DIVIDED})
    expected = [plain_gradient(model_of(kind), kind) for kind, _ in DIVIDED]
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-4)


def test_a_router_that_first_picks_groups_of_experts_after_a_dense_layer(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "grouped", GROUPED)
    folder, samples = make_model(tmp_path, "grouped"), samples_for("moe")
    found = make_learner(single_world(), folder, routing_replay=True).score(samples, TEMPERATURE)
    model = load_reference(folder)
    for own, sample in zip(found, samples, strict=True):
        np.testing.assert_allclose(own, plain_scores(model, sample, TEMPERATURE)[0].detach(), atol=1e-4)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_reference_routes_for_itself_and_scores_among_the_kept_tokens(model_of, lora):
    learner = make_learner(single_world(), model_of("moe"), lora=lora, routing_replay=True)
    model, samples = load_reference(model_of("moe")), samples_for("moe")
    unrouted = [each.with_choices({k: v for k, v in each.choices.items() if k != EXPERTS}) for each in samples]
    scores = [np.concatenate(learner.score(samples, TEMPERATURE, reference=each)) for each in (False, True)]
    for found, given in zip(scores, (samples, unrouted), strict=True):
        expected = torch.cat([plain_scores(model, each, TEMPERATURE)[0] for each in given]).detach()
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert abs(scores[0] - scores[1]).mean() > 0.01


def test_a_tree_has_one_node_for_each_prefix_that_was_routed_in_a_way_of_its_own():
    samples, prefixes = samples_for("moe"), set()
    for sample in samples:
        experts = sample.choices.get(EXPERTS)
        for end in range(1, sample.positions[-1] + 1):
            prefixes.add((sample.tokens[:end].tobytes(), None if experts is None else experts[:end].tobytes()))
    [batch] = split(samples, 4096, 1)
    assert len({tokens for tokens, _ in prefixes}) < pack(batch).size == len(prefixes)
    assert len(prefixes) < pack(batch, share_prefixes=False).size


@pytest.mark.parametrize(
    ("choices", "said"),
    [
        ({EXPERTS: np.zeros((2, 2, 2), np.uint8)}, "of the shape (2, 2, 2), not (3, 2, 2)"),
        ({EXPERTS: np.zeros((3, 3, 2), np.uint8)}, "of the shape (3, 3, 2)"),
        ({EXPERTS: np.full((3, 2, 2), 4, np.uint8)}, "beyond the model's 4"),
        ({EXPERTS: np.zeros((3, 2, 2))}, "no whole numbers"),
        (kept_of([[5, 6]]), "the kept tokens of each sampled token"),
        ({NUM_KEPT: np.ones(2, np.int32)}, "the kept tokens of each sampled token"),
        ({KEPT_TOKENS: np.array([5, 6])}, "the kept tokens of each sampled token"),
        (kept_of([[5, 6], [6, 99]]), "outside the vocabulary"),
        (kept_of([[5, 6], [5, 7]]), "not once among its kept tokens"),
    ],
)
def test_choices_that_do_not_fit_their_sample_are_refused(model_of, choices, said):
    policy = make_learner(single_world(), model_of("moe"), routing_replay=True).policy
    assert said in policy.fault_in(Sample.of([3, 4, 5, 6], [2, 3]).with_choices(choices))


def test_replay_is_refused_for_a_model_with_no_experts(model_of):
    with pytest.raises(InputError, match=r"trainer\.routing_replay: the type llama has no routers"):
        check_replayable(Config(model={"name": str(model_of("llama"))}, trainer={"routing_replay": True}))
