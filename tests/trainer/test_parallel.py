"""Experts and contexts that are divided among ranks: the gradient, the state and the export are those of one rank."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from shared.config import Config
from shared.errors import InputError
from shared.rpc.samples import Sample
from tests.support.models import VOCAB, load_reference, make_model, reference_logprobs
from tests.support.ranks import on_ranks, whole
from tests.support.threads import single_world
from tests.trainer.test_gradients import TEMPERATURE, flat, gradient_of, make_calls, make_learner, plain_gradient
from trainer import state
from trainer.text.causal_lm import CausalLM
from trainer.text.loading import check_divisible

LORA = {"rank": 2}  # with the experts and their router
E, C = "expert_parallel", "context_parallel"
LAYOUTS = {
    2: [
        *((kind, {C: 2}) for kind in ("llama", "mixed", "softcap", "gemma4", "own head")),
        ("hybrid moe", {E: 2, "micro_batch_tokens": 220}),
        ("sinks", {E: 2, C: 2, "activation_checkpointing": True}),
        ("moe", {E: 2, "activation_checkpointing": True}),
    ],
    4: [("moe", {E: 2, C: 2}), ("moe", {E: 4, C: 4}), ("moe", {E: 2, "replicas": 2})],
}


def two_steps(world, folder, saved=None, lora=None, dtype="auto", **trainer):
    """The second has a gradient for both halves of an adapter, and a KL penalty."""
    learner = make_learner(world, folder, dtype, lora, optim={"eps": 1e-2}, loss={"kl_weight": 0.1}, **trainer)
    for step in range(2):
        learner.forward_backward(make_calls()[-1], TEMPERATURE)
        metrics = learner.optim_step(0.01)
        if saved and not step:
            state.Snapshot({"": learner}, saved / "state").write()
            learner.policy.exporter.export(saved / "export")()
    scores = torch.tensor(np.concatenate(learner.score(make_calls()[-1], TEMPERATURE)))
    return {name: whole(each) for name, each in learner.parameters.items()}, metrics, scores


def results_on(world, folders, saved):
    found = {
        "gradients": [gradient_of(make_learner(world, folders[kind], **keys)) for kind, keys in LAYOUTS[world.size]]
    }
    for name, lora in (("full", None), ("lora", LORA)):
        found[name] = two_steps(world, folders["moe"], saved / name, lora, **{E: 2, C: 2})
    state.load({"": (learner := make_learner(world, folders["moe"], **{E: world.size}))}, saved / "full/state")
    learner.policy.exporter.export(saved / "again")()
    return found | {"bfloat16": gradient_of(make_learner(world, folders["moe"], "bfloat16", **{E: 2, C: 2}))}


@pytest.fixture(scope="module", params=[2, 4], ids=lambda size: f"{size} ranks")
def results(request, model_of, tmp_path_factory):
    folders, saved = {kind: str(model_of(kind)) for kind, _ in LAYOUTS[request.param]}, tmp_path_factory.mktemp("saved")
    return on_ranks(request.param, results_on, saved, folders, saved) | {"saved": saved, "size": request.param}


@pytest.mark.slow
def test_the_gradient_is_that_of_a_plain_loop(results, model_of):
    for (kind, keys), (gradient, norm) in zip(LAYOUTS[results["size"]], results["gradients"], strict=True):
        expected = plain_gradient(model_of(kind))
        torch.testing.assert_close(gradient, expected, atol=2e-6, rtol=1e-4, msg=f"{kind} {keys}: ".__add__)
        assert norm == pytest.approx(flat(expected, expected).norm().item(), rel=1e-4)
    expected = plain_gradient(model_of("moe"))
    assert torch.cosine_similarity(flat(results["bfloat16"][0], expected), flat(expected, expected), 0) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "lora"])
def test_weights_metrics_and_scores_are_those_of_one_rank(results, model_of, name):
    weights, metrics, scores = two_steps(single_world(), model_of("moe"), lora=LORA if name == "lora" else None)
    torch.testing.assert_close((results[name][0], results[name][2]), (weights, scores), atol=1e-5, rtol=1e-4)
    for key in ("loss", "grad_norm", "kl/mean", "entropy/mean", "logprob_gap/mean"):
        assert results[name][1][key] == pytest.approx(metrics[key], rel=1e-3)
    assert metrics["kl/mean"] > 0 and any("experts" in each for each in weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "lora"])
def test_the_state_resumes_and_exports_the_same_under_other_layouts(results, model_of, tmp_path, name):
    keys, saved = {"optim": {"eps": 1e-2}, "loss": {"kl_weight": 0.1}}, results["saved"] / name
    learner = make_learner(single_world(), model_of("moe"), lora=LORA if name == "lora" else None, **keys)
    state.load({"": learner}, saved / "state")
    learner.policy.exporter.export(tmp_path / "export")()
    folders = [tmp_path / "export", saved / "export", *[results["saved"] / "again"] * (name == "full")]
    one, *others = (load_file(next(each.glob("*.safetensors"))) for each in folders)
    torch.testing.assert_close(others, [one] * len(others), atol=0, rtol=0)
    learner.forward_backward(make_calls()[-1], TEMPERATURE)
    learner.optim_step(0.01)
    torch.testing.assert_close(learner.parameters, results[name][0], atol=1e-5, rtol=1e-4)


def long_pass(world, folder):
    """The bytes that a rank keeps for the backward pass of one long rollout, and its log-probabilities."""
    config = Config(model={"name": folder, "seq_len": 4096}, trainer={C: world.size})
    policy, kept = CausalLM.load(config, world), {}
    tokens = np.random.default_rng(0).integers(len(VOCAB), size=2049)

    def note(tensor):
        if not isinstance(tensor, torch.nn.Parameter) and tensor._base not in set(policy.parameters()):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        logprobs = policy(policy.pack([Sample.of(tokens, range(1, 2049))])[0], 1.0).logprobs
    return world.max({"bytes": sum(kept.values())})["bytes"], logprobs.detach(), tokens.tolist()


@pytest.mark.slow
def test_with_the_context_on_two_ranks_each_keeps_little_over_half(tmp_path):
    folder = str(make_model(tmp_path / "model", max_position_embeddings=4096))
    (half, logprobs, tokens), (all_of_it, *_) = (
        on_ranks(2, long_pass, tmp_path, folder),
        long_pass(single_world(), folder),
    )
    expected = reference_logprobs(load_reference(folder), tokens[:1], tokens[1:]).detach()
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=1e-4)
    assert 0.45 < half / all_of_it <= 0.6


@pytest.mark.parametrize(
    ("kind", "keys", "ranks", "said"),
    [
        ("llama", {E: 2}, 2, "expert_parallel: .* no plan .* llama"),
        ("moe", {E: 2}, 6, "4 experts cannot be divided among 6 ranks"),
        ("hybrid", {C: 2}, 2, "context_parallel: .* qwen3_5_text, since it has recurrent layers"),
        ("recurrent", {C: 2}, 2, "context_parallel: .* lfm2"),
        ("moe", {E: 4, "replicas": 2}, 4, "must divide the number of ranks of a replica, which is 2"),
        ("llama", {C: 2}, 1, "must divide the number of ranks, which is 1"),
    ],
)
def test_what_cannot_be_divided_is_refused_by_name(model_of, kind, keys, ranks, said):
    config = Config(model={"name": str(model_of(kind))}, trainer=keys)
    with pytest.raises(InputError, match=said):
        config.trainer.check_layout(ranks)
        check_divisible(config, ranks)
