"""Optimizers, the entropy bonus, a user's loss with metrics, and several updates a step, against plain loops."""

import numpy as np
import pytest
import torch

from shared.errors import InputError
from tests.support.models import load_reference
from tests.support.ranks import on_ranks, whole
from tests.support.threads import single_world
from tests.trainer.test_gradients import TEMPERATURE, gradient_of, make_calls, make_learner
from trainer import state

LR, BATCH = 0.01, make_calls()[-1][2:]
CODE = """
import torch

class Counting(torch.optim.Optimizer):
    "Its state has a tensor, a Python number, and a number in each group."
    def __init__(self, params, lr, beta):
        super().__init__(params, {"lr": lr, "beta": beta, "k": 0})
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for p in group["params"]:
                own = self.state[p]
                own["scale"] = own.get("scale", 1.0) * 0.7
                own["sum"] = own.get("sum", 0) * group["beta"] + p.grad
                p -= group["lr"] * group["k"] * own["scale"] * own["sum"]

class Optimistic(torch.optim.SGD):
    "It keeps each gradient itself, and no copy."
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * (2 * p.grad - self.state[p].get("previous", p.grad))
                self.state[p]["previous"] = p.grad

class Listing(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["history"] = [1]

def reporting(logprobs, advantages, entropy, bonus):
    rare = {"rare": 5} if len(logprobs) == 60 else {}  # one rollout, and so one rank
    return -advantages * logprobs - bonus * entropy, {"size": len(logprobs), "logp": logprobs, **rare}
"""


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    (path := tmp_path_factory.mktemp("code") / "own.py").write_text(CODE)
    return path


def distributions(model, sample):
    tokens, positions = torch.tensor(sample.tokens).long(), torch.tensor(sample.positions).long()
    logits = model(tokens[None]).logits[0, positions - 1] / TEMPERATURE
    return torch.distributions.Categorical(logits=logits), tokens[positions]


def ppo_loss(model, samples):
    terms = []
    for sample in samples:
        policy, actions = distributions(model, sample)
        ratio, advantages = (policy.log_prob(actions) - torch.tensor(sample.logprobs)).exp(), sample.advantages
        terms.append(-torch.min(torch.tensor(advantages) * ratio, torch.tensor(advantages) * ratio.clamp(0.8, 1.28)))
    return torch.cat(terms).mean()


def step(learner):
    learner.forward_backward(BATCH[:3], TEMPERATURE)
    learner.forward_backward(BATCH[3:], TEMPERATURE)
    metrics = learner.optim_step(LR)
    return {name: whole(each) for name, each in learner.parameters.items()}, metrics


def learner_with(world, model, optim, **trainer):
    return make_learner(world, model, optim={"max_grad_norm": 1e9} | optim, loss={"function": "ppo"}, **trainer)


def own_optimizer(code):
    return {"optimizer": f"{code}:Counting", "args": {"beta": 0.5}}


def results_on(world, model, code, folder):
    found = {}
    for name, optim in {"muon": {"optimizer": "muon", "eps": 1e-4}, "own": own_optimizer(code)}.items():
        found[name] = [step(learner := learner_with(world, model, optim))[0]]
        state.Snapshot({"": learner}, folder / name).write()
        found[name] += [step(learner)[0]]
    found["updates"] = step(learner_with(world, model, {"eps": 1e-4}, minibatches=2, epochs_per_batch=2))
    learner = make_learner(world, model, loss={"function": f"{code}:reporting", "args": {"bonus": 0.3}})
    found["own loss"] = gradient_of(learner)[0], learner.optim_step(0)
    return found


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)], ids=lambda size: f"{size} ranks")
def results(request, model_of, code, tmp_path_factory):
    args = str(model_of("llama")), str(code), (folder := tmp_path_factory.mktemp("updates"))
    found = on_ranks(2, results_on, folder, *args) if request.param == 2 else results_on(single_world(), *args)
    return found | {"folder": folder}


def test_muon_takes_the_blocks_matrices_and_adamw_the_rest(results, model_of):
    model, start = load_reference(model_of("llama")), dict(load_reference(model_of("llama")).named_parameters())
    named = dict(model.named_parameters())
    hidden = {name for name in named if name.endswith("proj.weight")}
    optimizers = [
        torch.optim.Muon([named[name] for name in hidden], LR, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([named[name] for name in named.keys() - hidden], LR, eps=1e-4, weight_decay=0),
    ]
    ppo_loss(model, BATCH).backward()
    for optimizer in optimizers:
        optimizer.step()
    for name, weights in results["muon"][0].items():  # torch's Muon iterates in bfloat16
        assert (weights - named[name]).norm() < (0.1 if name in hidden else 1e-3) * (named[name] - start[name]).norm()


@pytest.mark.parametrize("kind", ["muon", "own"])
def test_any_optimizers_state_comes_back_on_one_rank(results, model_of, code, kind):
    optim = {"optimizer": "muon", "eps": 1e-4} if kind == "muon" else own_optimizer(code)
    step(learner := learner_with(single_world(), model_of("llama"), optim))
    step(learner)  # a state that the load must replace
    state.load({"": learner}, results["folder"] / kind)
    before, after = results[kind]
    for name, weights in step(learner)[0].items():
        assert (weights - after[name]).norm() < 1e-3 * (after[name] - before[name]).norm()


def test_a_gradient_that_ones_own_optimizer_keeps_outlasts_the_next_steps_passes(model_of, code):
    step(learner := learner_with(single_world(), model_of("llama"), {"optimizer": f"{code}:Optimistic"}))
    kept = {name: learner.optimizer.state[each]["previous"] for name, each in learner.parameters.items()}
    expected = {name: each.clone() for name, each in kept.items()}
    learner.forward_backward(BATCH, TEMPERATURE)
    torch.testing.assert_close(kept, expected, atol=0, rtol=0)


def test_another_optimizer_starts_anew_from_the_weights(results, model_of, caplog):
    state.load({"": (learner := learner_with(single_world(), model_of("llama"), {}))}, results["folder"] / "own")
    torch.testing.assert_close(learner.parameters, results["own"][0], atol=0, rtol=0)
    assert not learner.optimizer.state and "Counting, so adamw starts anew" in caplog.text


def test_several_updates_are_those_of_a_plain_loop_and_one_step(results, model_of):
    model = load_reference(model_of("llama"))
    with torch.no_grad():
        pairs = [(*distributions(model, each), each.logprobs) for each in BATCH[:6] if each.advantages.any()]
        gap = np.abs(np.concatenate([policy.log_prob(actions).numpy() - q for policy, actions, q in pairs])).mean()
    optimizer = torch.optim.AdamW(model.parameters(), LR, eps=1e-4, weight_decay=0)
    for part in [BATCH[:6], BATCH[6:]] * 2:
        optimizer.zero_grad()
        ppo_loss(model, part).backward()
        optimizer.step()
    weights, metrics = results["updates"]
    torch.testing.assert_close(weights, dict(model.named_parameters()), atol=1e-4, rtol=0)
    assert metrics["logprob_gap/mean"] == pytest.approx(gap, rel=1e-4)


def plain_gradient_with_bonus(folder):
    model, terms, means = load_reference(folder), [], []
    for sample in (sample for call in make_calls() for sample in call):
        policy, actions = distributions(model, sample)
        terms.append(-torch.tensor(sample.advantages) * policy.log_prob(actions) - 0.3 * policy.entropy())
        means.append([len(actions), policy.log_prob(actions).mean().item()])
    torch.cat(terms).mean().backward()
    return {name: each.grad for name, each in model.named_parameters()}, np.mean(means, 0)


def test_a_loss_of_ones_own_takes_arguments_and_the_entropy_and_reports_metrics(results, model_of):
    (gradient, metrics), (expected, means) = results["own loss"], plain_gradient_with_bonus(model_of("llama"))
    torch.testing.assert_close(gradient, expected, atol=2e-6, rtol=1e-4)
    assert [metrics[f"loss/{name}"] for name in ("size", "logp", "rare")] == pytest.approx([*means, 5], rel=1e-5)


@pytest.mark.parametrize("kind", ["llama", "softcap", "own head"])
def test_the_entropy_bonus_reaches_rollouts_with_no_advantage_too(model_of, kind):
    folder = model_of("llama" if kind == "own head" else kind)
    learner = make_learner(
        single_world(), folder, loss={"function": "weighted", "average": "token", "entropy_weight": 0.3}
    )
    if kind == "own head":
        learner.policy._transform = None
    torch.testing.assert_close(gradient_of(learner)[0], plain_gradient_with_bonus(folder)[0], atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("optim", "message"),
    [
        ({"optimizer": "own.py:reporting"}, "no subclass"),
        ({"optimizer": "own.py:Counting"}, "(?s)cannot be made.*beta"),
        ({"optimizer": "own.py:Counting", "args": {"beta": 0}, "weight_decay": 0.1}, "weight_decay has no effect"),
        ({"optimizer": "own.py:Listing"}, "cannot hold Listing's `history`"),
    ],
)
def test_an_optimizer_that_does_not_fit_is_refused(model_of, code, optim, message):
    optim = optim | {"optimizer": optim["optimizer"].replace("own.py", str(code))}
    with pytest.raises(InputError, match=message):
        step(learner_with(single_world(), model_of("llama"), optim))
