"""Whole runs of PPO, against a plain implementation of the two papers that learns from the same stored rollouts."""

import asyncio
import signal
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

from shared.errors import InputError, Stopped
from tandem.audit import audit
from tests.orchestrator.envs.agents.test_roles import ASK
from tests.orchestrator.test_deterministic import run
from tests.support.models import VOCAB, load_reference
from trainer.learner import Learner

GAMMA, LAMBDA, TURN_GAMMA, LR, CRITIC_LR, CLIP = 0.98, 0.9, 0.5, 3e-3, 1e-2, 0.05
GAME = """
class Game:
    def reset(self, prompt):
        return prompt
    def step(self, reply):
        return "b", reply.count("a")
"""
ONE_EACH = "@ ppo --group-size 1 --groups-per-step 8"


def plain_gae(rewards, values, gammas):
    """Equation 16 of arXiv 1506.02438, term by term."""
    values = [*values, 0]
    deltas = [rewards[t] + gammas[t] * values[t + 1] - values[t] for t in range(len(rewards))]
    return [
        sum(np.prod(gammas[t:later]) * LAMBDA ** (later - t) * deltas[later] for later in range(t, len(deltas)))
        for t in range(len(deltas))
    ]


class PlainPPO:
    def __init__(self, folder):
        self.policy, self.body = load_reference(folder), load_reference(folder).base_model
        self.head = torch.zeros(self.body.config.hidden_size, requires_grad=True)
        both = (list(self.policy.parameters()), LR), ([self.head, *self.body.parameters()], CRITIC_LR)
        self.optimizers = [torch.optim.AdamW(own, lr, eps=1e-3, weight_decay=0) for own, lr in both]

    def values(self, tokens, at):
        return self.body(tokens[None]).last_hidden_state[0, at - 1] @ self.head

    def logprobs(self, tokens, at):
        return self.policy(tokens[None]).logits[0, at - 1].log_softmax(-1)[range(len(at)), tokens[at]]

    def advantages(self, tokens, at):
        """A reply earns its number of a's with its last token, and the episode 0.1 for each turn with its own."""
        rewards, gammas, earned = [0.0] * len(at), [GAMMA] * len(at), 0
        ends = [t for t in range(len(at)) if t + 1 == len(at) or at[t + 1] > at[t] + 1]
        for t in range(len(at)):
            earned += VOCAB[tokens[at[t]]] == "a"
            if t in ends:
                rewards[t], gammas[t], earned = earned, GAMMA * TURN_GAMMA, 0
        rewards[-1] += 0.1 * len(ends)
        return torch.tensor(plain_gae(rewards, self.values(tokens, at).tolist(), gammas)).float()

    def step(self, sequences, trains_policy):
        episodes = [(torch.tensor(each["token_ids"]), torch.tensor(each["positions"])) for each in sequences]

        def over_all(function):
            return torch.cat([function(*each) for each in episodes])

        sampled, losses = torch.tensor([p for each in sequences for p in each["logprobs"]]), []
        before, advantages = over_all(self.values).detach(), over_all(self.advantages)
        returns, scaled = before + advantages, (advantages - advantages.mean()) / advantages.std()
        for _ in range(2):
            ratio, values = (over_all(self.logprobs) - sampled).exp(), over_all(self.values)
            near = before + (values - before).clamp(-CLIP, CLIP)
            of_policy = -torch.min(ratio * scaled, ratio.clamp(0.8, 1.2) * scaled).mean() * trains_policy
            of_critic = torch.max((values - returns) ** 2, (near - returns) ** 2).mean() / 2
            for loss, optimizer in list(zip((of_policy, of_critic), self.optimizers, strict=True))[not trains_policy :]:
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
                optimizer.step()
            losses.append([of_policy.item(), of_critic.item()])
        return before, advantages, np.mean(losses, 0)


def stored(rows, name):
    arrays = [array for row in rows for array in row["arrays"] if array["name"] == name]
    return torch.tensor(np.concatenate([np.frombuffer(each["data"], each["dtype"]) for each in arrays]))


def test_values_advantages_losses_and_weights_are_those_of_the_papers(project, train, model_of):
    (project.folder / "game.py").write_text(GAME)
    project.set_reward("def many_a(num_turns): return num_turns / 10")
    project.configure(environment="game.py:Game", max_turns=3)
    critic = f"--critic.lr {CRITIC_LR} --critic.discount {GAMMA} --critic.gae-lambda {LAMBDA} --critic.clip {CLIP}"
    trainer = f"--trainer.optim.lr {LR} --trainer.optim.eps 1e-3 --trainer.epochs-per-batch 2"
    own = f"--advantage.discount {TURN_GAMMA} --critic.warmup-steps 1 --sampling.max-tokens 16 --eval.env []"
    train(f"{ONE_EACH} {critic} {trainer} {own}")

    plain = PlainPPO(model_of("llama"))
    for line in project.steps():
        rows = [row for row in project.rollouts("trained") if row["step"] == line["step"]]
        values, advantages, losses = plain.step([row["sequences"][0] for row in rows], line["step"] > 1)
        torch.testing.assert_close(stored(rows, "values"), values, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(stored(rows, "advantages"), advantages, atol=1e-4, rtol=1e-4)
        assert [line["loss"], line["critic/loss"]] == pytest.approx(losses, abs=1e-4)
        explained = 1 - advantages.var() / (advantages + values).var()
        assert line["critic/explained_variance"] == pytest.approx(explained.item(), abs=1e-3)
        assert len(rows) == 8 and line["reward/equal_share"] == 0
    assert (
        line["step"] == 4 and values.abs().mean() > 0.05 and {row["num_turns"] for row in project.rollouts()} > {1, 3}
    )
    trained = load_reference(project.run.weights_at(4)).state_dict()
    torch.testing.assert_close(trained, plain.policy.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_reply_that_breaks_the_reward_is_never_worth_more_than_another(project, train):
    project.set_reward("def many_a(completion):\n    assert 'a' not in completion\n    return -5 - len(completion)")
    train(f"{ONE_EACH} --max-steps 3 --eval.env []")
    rows = project.rollouts("trained")
    for row in (failed := [row for row in rows if row["failure"]]):
        lowest = min(each["reward"] for each in rows if each["step"] <= row["step"])
        assert (stored([row], "values") + stored([row], "advantages")).tolist() == pytest.approx(
            [lowest] * row["length"]
        )
    assert failed and lowest < -5


@pytest.mark.slow
def test_a_crash_ranks_below_all_roles_and_a_constant_role_is_not_trained(project, train):
    agent = "def run(seed):\n    ask('one', 'a'), ask('two', 'b')\n    assert seed % 3\n"
    (project.folder / "agent.py").write_text(ASK + agent + "    return {'roles': {'one': -5 + seed % 2, 'two': -3}}")
    project.configure(agent="agent.py:run", reward=[])
    flags = "--critic.lr 1e-9 --advantage.normalize-batch --group-size 1 --groups-per-step 8 --max-steps 1"
    with mock.patch.object(Learner, "_add_gradient", autospec=True, side_effect=Learner._add_gradient) as added:
        train(f"{flags} --eval.env []")
    counts = Counter(sample.model for call in added.call_args_list for sample in call.args[1])
    assert counts["critic"] - counts[""] == sum(row["role"] == "two" for row in project.rollouts()) > 1
    failed = [row for row in project.rollouts("trained") if row["failure"]]
    assert failed and stored(failed, "advantages").tolist() == pytest.approx(
        [-5] * sum(row["length"] for row in failed)
    )


@pytest.mark.parametrize(
    ("code", "flag", "said"),
    [
        ("def f(advantages): return True", "--buffer.filter", "come only after the buffer"),
        ("import tandem\nclass f(tandem.PPO):\n    def advantages(self, rollouts): pass", "--algorithm", "never calls"),
    ],
)
def test_code_that_would_get_or_give_no_advantages_is_refused(project, train, code, flag, said):
    (project.folder / "own.py").write_text(code)
    with pytest.raises(InputError, match=said):
        train(f"{ONE_EACH} {flag} {project.folder}/own.py:f")


@pytest.mark.slow
def test_a_deterministic_run_with_lora_repeats_through_a_stop(project):
    flags = f"{ONE_EACH} --deterministic --max-steps 5 --model.lora.rank 2 --critic.lr 0.01 --critic.gae-lambda 0.9"
    run(project, flags)
    unbroken, losses = project.outcome(), [line["critic/loss"] for line in project.steps()]

    async def stop_after_step_2(teardown):
        while len(project.steps()) < 2:
            await asyncio.sleep(0.005)
        teardown.fail(Stopped(signal.SIGTERM))

    project.run.root.rename(project.folder / "unbroken")
    with pytest.raises(Stopped):
        run(project, flags, beside=stop_after_step_2)
    assert project.checkpoints()[-1] < 5
    run(project, f"{flags} --ckpt.resume-step latest")
    assert project.outcome() == unbroken and not audit(project.run.root).breaches
    assert [line["critic/loss"] for line in project.steps()] == losses


@pytest.mark.slow
def test_a_run_can_take_up_a_critic_and_put_it_down(project, train, caplog):
    for steps, recipe in enumerate(["", "@ ppo", ""], 1):
        train(f"{recipe} --max-steps {2 * steps} --eval.env [] {'--ckpt.resume-step latest' * (steps > 1)}")
    assert ["critic/loss" in line for line in project.steps()] == [False, False, True, True, False, False]
    assert not any(line["update_skipped"] for line in project.steps()) and "no `critic`" in caplog.text


def test_a_problem_gets_one_rollout_unless_the_config_says_otherwise(project):
    assert project.config("@ ppo").group_size == 4
    project.config_path.write_text(project.config_path.read_text().replace("group_size = 4", ""))
    assert (project.config("@ ppo").group_size, project.config().group_size) == (1, 8)


@pytest.mark.parametrize(
    "flags",
    [
        "--advantage.normalize",
        "--advantage.function rewards.py:many_a",
        "--buffer.filter-equal-rewards",
        "--teacher.name any",
        "--critic.warmup-steps 4",
        "--trainer.simulate.step-seconds 1",
    ],
)
def test_what_does_not_fit_is_refused_by_its_key(project, flags):
    key = ".".join(flags[2:].split()[0].replace("-", "_").split(".")[: 1 if "teacher" in flags else 2])
    with pytest.raises(InputError, match=key):
        project.config(f"{ONE_EACH} {flags}")
