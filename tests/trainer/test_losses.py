import math

import pytest
import torch

from shared.config import Config, LossConfig
from shared.errors import InputError
from shared.rpc.samples import Sample
from tests.support.models import gap_of, load_reference, reference_logprobs
from tests.support.ranks import on_ranks
from tests.support.threads import single_world
from tests.trainer.test_gradients import make_learner
from trainer.learner import Learner
from trainer.losses import Loss, Scores

IDLE = Sample.of([1, 2, 3], [1, 2], [-1, -1], 0)


def work_out(p, q, advantages, lengths=None, reference=None, **config):
    """The loss's sum, and its gradient by each log p."""
    logprobs, loss = torch.tensor(p).log().requires_grad_(), Loss(LossConfig(**config))
    reference = reference and torch.tensor(reference).log()
    total = loss.total(
        Scores(logprobs, torch.tensor(q).log(), torch.tensor(advantages), lengths or [len(p)], reference)
    )
    total.backward()
    return pytest.approx([total.item(), *logprobs.grad.tolist()], rel=1e-4, abs=1e-6)


def test_the_default_loss():
    #    plain, moved up, moved up and pushed down, moved down, rare
    p, q = [0.5, 0.8, 0.8, 0.1, 0.1], [0.4, 0.5, 0.5, 0.5, 0.001]
    assert work_out(p, q, [2.0, 1.0, -1.0, -1.0, 1.0]) == [-8.9, -2.5, 0, 1.6, 0, -8]


def test_ppo_clips_at_0_8_and_1_28_and_only_the_way_that_the_advantage_pushes():
    p, advantages = [0.125, 0.13, 0.13, 0.085, 0.07, 0.07], [1.0, 1.0, -1.0, -1.0, -1.0, 1.0]
    total = -1.25 - 1.28 + 1.3 + 0.85 + 0.8 - 0.7
    assert work_out(p, [0.1] * 6, advantages, function="ppo") == [total, -1.25, 0, 1.3, 0.85, 0, -0.7]
    assert work_out([0.125], [0.1], [1.0], function="ppo", clip_high=0.2) == [-1.2, 0]


@pytest.mark.parametrize("function", ["ppo", "gspo"])
def test_a_negative_advantage_has_no_gradient_past_max_ratio(function):
    p, q = [0.7, 0.9], [0.1, 0.001]
    assert work_out(p, q, [-1.0, -1.0], [1, 1], function=function) == [7 + 8, 7, 0]
    assert work_out(p, q, [-1.0, -1.0], [1, 1], function=function, max_ratio=3) == [3 + 3, 0, 0]


def test_cispo_clips_the_weight_and_keeps_the_gradient():
    total = -2 * math.log(0.2) - 5 * math.log(0.9) + 0.2 * math.log(0.01)
    assert work_out([0.2, 0.9, 0.01], [0.1] * 3, [1.0, 1.0, -2.0], function="cispo") == [total, -2, -5, 0.2]


def test_gspo_takes_the_geometric_mean_of_each_rollout():
    p, clips = [0.2, 0.0605, 0.4, 0.1, 0.05], {"clip_low": 0.2, "clip_high": 0.2}  # ratios 1.1, 2 and 0.5
    expected = [-2.2 - 1.2 - 0.5, -1.1, -1.1, 0, 0, -0.5]
    assert work_out(p, [0.1] * 5, [2.0, 2.0, 1.0, 1.0, 1.0], [2, 2, 1], function="gspo", **clips) == expected


def test_gspo_gives_each_token_its_own_advantage():
    found = work_out([0.2, 0.0605], [0.1] * 2, [3.0, -1.0], function="gspo", clip_low=0.2, clip_high=0.2)
    assert found == [-1.1, -1.65, 0.55]


@pytest.mark.parametrize("length", [1, 10, 1000, 32000])
def test_gspo_clips_what_has_moved_and_not_what_bfloat16_rounds(length):
    seeded, loss = torch.Generator().manual_seed(0), Loss(LossConfig(function="gspo"))
    sampler = (torch.rand(40 * length, generator=seeded) * 0.8 + 0.1).log()
    noise = 0.035 * torch.randn(len(sampler), generator=seeded) - 0.035**2 / 2  # the ratios have a mean of 1
    advantages = torch.tensor([1.0, -1.0] * 20).repeat_interleave(length)

    def clipped(shift):
        logprobs = sampler + noise + shift * advantages
        return loss.clipped(Scores(logprobs, sampler, advantages, [length] * 40, compute_dtype=torch.bfloat16))

    assert not clipped(0).any() and clipped(0.003 + 0.7 / math.sqrt(length)).all()


def test_gspo_clips_no_fresh_rollout_of_a_bfloat16_model(model_of):
    model = load_reference(model_of("llama"))
    replies = torch.randint(3, 20, (16, 12), generator=torch.Generator().manual_seed(0)).tolist()
    samples = [
        Sample.of([3, *ids], range(1, 13), reference_logprobs(model, [3], ids).detach(), (-1) ** index)
        for index, ids in enumerate(replies)
    ]
    config = Config(model={"name": str(model_of("llama")), "dtype": "bfloat16"}, trainer={"loss": {"function": "gspo"}})
    learner = Learner(config, single_world())
    learner.forward_backward(samples, 1.0)
    metrics = learner.optim_step(0)
    assert metrics["logprob_gap/mean"] > 1e-3 and metrics["clipped/share"] == 0


@pytest.mark.parametrize("function", ["masked_ratio", "ppo", "gspo", "cispo"])
def test_the_tokens_that_count_as_clipped_are_those_whose_gradient_the_rule_changes(function):
    seeded = torch.Generator().manual_seed(0)
    logprobs, sampler = (torch.rand(2, 300, generator=seeded) * 0.8 + 0.1).log()
    scores = Scores(logprobs.requires_grad_(), sampler, torch.randint(-1, 2, (300,), generator=seeded) * 1.0, [3] * 100)
    loss = Loss(LossConfig(function=function, **({"max_ratio": 99} if function == "masked_ratio" else {})))
    loss.total(scores).backward()
    weights = scores.rollout_log_ratio.exp() / 3 if function == "gspo" else scores.log_ratio.exp()
    is_changed = ~torch.isclose(logprobs.grad, -scores.advantages * weights)
    assert is_changed.any() and torch.equal(loss.clipped(scores), is_changed)


def test_the_clipped_share_is_of_the_tokens_that_have_an_advantage(model_of):
    learner = make_learner(single_world(), model_of("llama"))
    learner.forward_backward([Sample.of([3, 4, 5, 6], [1, 2, 3], [0, -3, 0], [-1, -1, 0]), IDLE], 1.0)
    assert learner.optim_step(0)["clipped/share"] == 0.5


def test_cross_entropy_ignores_sampler_and_advantage():
    assert work_out([0.5, 0.25], [0.1, 0.1], [0.0, -3.0], function="cross_entropy") == [math.log(8), -1, -1]


@pytest.mark.parametrize(("function", "share"), [("masked_ratio", 1), ("gspo", 0.5)])
def test_the_kl_penalty(function, share):
    found = work_out([0.2, 0.2], [0.2, 0.2], [0.0, 0.0], reference=[0.4, 0.2], kl_weight=0.1, function=function)
    assert found == [0.1 * share * (1 - math.log(2)), -0.1 * share, 0]


def test_a_token_that_the_model_has_given_up_cannot_decide_the_step():
    assert work_out([1e-9], [1e-9], [0.0], reference=[0.5], kl_weight=1) == [10, 0]


def test_a_function_of_ones_own_gets_one_rollout_at_a_time(tmp_path):
    (tmp_path / "loss.py").write_text("def f(advantages, logprobs): return -(advantages * logprobs).mean()")
    found = work_out([0.5] * 3, [0.5] * 3, [1.0, 1.0, 3.0], [2, 1], function=f"{tmp_path}/loss.py:f")
    assert found == [4 * math.log(2), -0.5, -0.5, -3]


@pytest.mark.parametrize("source", ["def f(logprob): return logprob", "def f(logprobs): return logprobs.detach()"])
def test_a_function_that_cannot_work_is_refused_at_the_start(tmp_path, source):
    (tmp_path / "loss.py").write_text(source)
    with pytest.raises(InputError, match="should take some of logprobs"):
        Loss(LossConfig(function=f"{tmp_path}/loss.py:f"))


@pytest.mark.parametrize(
    ("config", "count", "can_skip"),
    [
        ({}, 2, True),
        ({"function": "gspo"}, 1, True),
        ({"kl_weight": 1}, 2, False),
        ({"function": "cross_entropy"}, 2, False),
    ],
)
def test_what_a_rollout_with_no_advantage_counts_for(config, count, can_skip):
    loss = Loss(LossConfig(**config))
    assert (loss.count(IDLE), loss.can_skip(IDLE)) == (count, can_skip)


def kl_before_and_after_a_step(world, folder):
    found = []
    for lora in (None, {"rank": 2}):
        learner, sample = (
            make_learner(world, folder, lora=lora, loss={"kl_weight": 0.1}),
            Sample.of([3, 4, 5], [1, 2], [-3, -3], 1),
        )
        for _ in range(2):
            logprobs = gap_of(learner, [Sample.of([3, 4, 5], [2], [0], 0)], 1.0)
            learner.forward_backward(
                [sample] * 2 if not found or len(found) == 2 else [Sample.of([3, 4, 5], [2], [-3], 0)], 1.0
            )
            found.append((learner.optim_step(0.02)["kl/mean"], -logprobs))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_reference_is_the_starting_model_with_and_without_lora(model_of, tmp_path, ranks):
    folder, work = model_of("llama"), kl_before_and_after_a_step
    found = work(single_world(), folder) if ranks == 1 else on_ranks(ranks, work, tmp_path, str(folder))
    start = reference_logprobs(load_reference(folder), [3, 4], [5]).item()
    for (before, _), (after, moved) in (found[:2], found[2:]):
        assert before == pytest.approx(0, abs=1e-6) and after > 1e-3
        assert after == pytest.approx(math.exp(start - moved) - (start - moved) - 1, rel=1e-3)
