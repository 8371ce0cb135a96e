"""Each rule on a run that is broken in its way, and none on the examples' recorded metrics."""

import asyncio
import math
import operator
import random
import re
from collections import Counter
from itertools import combinations
from pathlib import Path
from statistics import fmean, pstdev

import pytest

from orchestrator.closing import write_closing
from orchestrator.monitor.diagnosis import LiveDiagnosis, Trends, diagnose
from orchestrator.monitor.metrics_file import read_metrics
from shared.runtime.teardown import Teardown
from tests.orchestrator.monitor.test_report import Page
from tests.support.threads import urls_flag

HEALTHY = Path(__file__).parents[2] / "fixtures" / "healthy"  # metrics.jsonl of whole runs of the examples in configs/
EXAMPLES = ("addition", "dapo", "diffusion", "own_csv", "running_total", "sft", "distill", "sentiment", "agent")
NO_EVAL = "--eval.env [] --ckpt.interval 99"


@pytest.fixture
def diagnosed(project, train, caplog):
    """Trains, and checks that the log, the closing lines and the report all give the finding and the key."""

    def diagnosed(title, key, reward=None, flags=""):
        if reward:
            project.set_reward(reward)
        train(flags)
        warnings = [line for line in caplog.messages if line.startswith("Diagnosis at step")]
        assert sum(f". {title}: " in line for line in warnings) == 1, warnings
        caplog.clear()
        with caplog.at_level("INFO", "tandem"):
            asyncio.run(write_closing(project.config(flags), project.run, Teardown(), 0))
        assert any(f"Diagnosis. {title}: " in line and key in line for line in caplog.messages), caplog.messages
        assert ("b", title) in Page(project.run.report).texts
        return caplog.text

    return diagnosed


@pytest.mark.slow
def test_a_reward_that_is_always_0(diagnosed):
    said = diagnosed("Rewards are constant", "tandem check", "def many_a(): return 0", "--sampling.max-tokens 40")
    assert "No step changed the weights" in said and "trained model" not in said


@pytest.mark.slow
@pytest.mark.parametrize("is_branch", [False, True])
def test_steps_from_before_the_task_changed_are_not_compared(project, train, diagnosed, is_branch):
    train(NO_EVAL)
    start = project.branch(4)[1] if is_branch else "--ckpt.resume-step latest"
    flags = f"{NO_EVAL} {start} --max-steps 8 --sampling.max-tokens 50"
    said = diagnosed("Rewards are constant", "tandem check", "def many_a(): return 0", flags)
    assert ("No step changed the weights" in said) == is_branch and ("trained model" in said) != is_branch


@pytest.mark.slow
def test_a_reward_that_depends_only_on_the_problem(diagnosed):
    diagnosed("Rewards are constant", "group_size", "def many_a(answer): return answer", "--sampling.max-tokens 40")


@pytest.mark.slow
def test_replies_that_are_all_cut_off(project, diagnosed):
    project.write_data("train.jsonl", [{"prompt": "b0"}])  # on which the model's likeliest reply goes on and on
    reward = "def many_a(completion, finish_reason): return finish_reason == 'stop' and len(completion) > 3"
    said = diagnosed(
        "Replies are cut off", "sampling.max_tokens", reward, "--sampling.max-tokens 2 --sampling.temperature 0.05"
    )
    assert "Rewards are constant" not in said and "trained model" not in said


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_rate_that_is_far_too_large(diagnosed, staleness):
    reward = "def many_a(completion): return len(set(completion)) >= 5"
    flags = f"{NO_EVAL} --trainer.optim.lr 1 --max-steps 6 --buffer.max-staleness {staleness}"
    said = diagnosed("The updates have broken the model", "trainer.optim.lr", reward, flags)
    assert "The last weights are in" in said and "trained model" not in said


@pytest.mark.slow
def test_entropy_that_collapses_with_no_gain(project, diagnosed):
    (project.folder / "own.py").write_text("def loss(logprobs): return -logprobs * (logprobs.detach() > -3)")
    reward = "def many_a(prompts, completions): return list(range(len(completions)))"  # it varies, and cannot rise
    flags = f"{NO_EVAL} --trainer.loss.function {project.folder}/own.py:loss --trainer.optim.lr 0.02 --max-steps 19"
    diagnosed("Entropy has collapsed", "trainer.loss.kl_weight", reward, f"{flags} --buffer.max-staleness 0")


def test_replies_that_are_cut_off_and_masked():
    masked = {"truncated/mean": 0.75, "truncated/unfiltered": 0.97, "reward/unfiltered": 0.1}
    assert [finding.title for finding in diagnose(steady(lambda _: masked))] == ["Replies are cut off"]


@pytest.mark.slow
def test_a_reward_that_rises_and_then_collapses(diagnosed):
    reward = """
def many_a(prompts, completions, trainer_state):
    return [0 if trainer_state.global_step >= 8 else 10 + (each < "c") for each in completions]
"""
    flags = f"{NO_EVAL} --max-steps 12 --buffer.max-staleness 0 --trainer.optim.lr 1e-5"
    said = diagnosed("The reward has fallen", "ckpt.start_from", reward, flags)
    assert "group_size" not in said and "trained model" not in said


@pytest.mark.slow
def test_a_loss_that_masks_most_tokens(diagnosed):
    flags = f"{NO_EVAL} --trainer.loss.max-shift 0 --buffer.max-staleness 3 --inference.sync-interval 4"
    diagnosed("Training is too far off-policy", "buffer.max_staleness", flags=flags)


@pytest.mark.slow
def test_a_reward_that_rises_while_the_evaluation_falls(project, diagnosed):
    reward = "def many_a(prompt, completion): return completion.count('c') * (-1 if prompt[0] == 'b' else 1)"
    flags = "--trainer.optim.lr 0.01 --max-steps 12 --eval.interval 12 --buffer.max-staleness 0 --ckpt.interval 99"
    diagnosed("Held-out results are getting worse", "ckpt.keep_best", reward, flags)


@pytest.mark.slow
def test_a_reward_that_pays_for_length(diagnosed, start_server):
    reward = "def many_a(completion_ids): return len(completion_ids)"
    flags = f"{NO_EVAL} --trainer.optim.lr 0.01 --max-steps 16 --sampling.max-tokens 150 --model.seq-len 200"
    flags += " --buffer.max-staleness 0"  # so that timing does not decide what the model learns
    flags += f" {urls_flag(start_server(flags=flags))}"
    diagnosed("Lengths are exploding", "advantage.overlong_share", reward, flags)


def steady(changes, num_steps=20):
    """A run that learns, with `changes` giving some of each step's metrics. Times would vary in a real one."""
    usual = {"time/step": 10, "time/trainer": 8, "time/wait_rollouts": 2, "time/servers_idle": 2, "groups/trained": 8}
    usual |= {"reward/std": 0.4, "reward/equal_share": 0.3, "logprob_gap/mismatch": 0.005, "lr": 1e-6}
    return [usual | {"step": n, "reward/unfiltered": n / 30} | changes(n) for n in range(1, num_steps + 1)]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (lambda _: {"time/wait_rollouts": 9, "time/trainer": 1}, "Generation is the bottleneck: .*Add servers"),
        (lambda _: {"time/wait_rollouts": 9, "time/trainer": 1, "time/servers_idle": 8}, "Generation .*the rewards"),
        (lambda _: {"time/servers_idle": 9}, "The trainer is the bottleneck: .*trainer.ranks"),
        (lambda step: {"logprob_gap/mismatch": step / 200}, "Servers and trainer are drifting apart: .*model.dtype"),
        (lambda step: {"logprob_gap/staleness": step / 40}, "Training is too far off-policy: staleness moves"),
    ],
)
def test_waits_and_gaps(changes, said):
    [finding] = diagnose(steady(changes))
    assert re.match(said, str(finding)) and not diagnose(steady(lambda _: {}))


@pytest.mark.parametrize(
    ("reward", "said"),
    [
        (lambda step: step / 150 if step <= 120 else 0, "The reward has fallen: it was 0.637 up to step 120, .* 1e-06"),
        (lambda step: 0.8 - step / 400, "The reward has fallen: .* up to step 50,"),
        (lambda _: 0.3, "The reward is not rising: .*after 200 steps"),
    ],
)
def test_a_long_run_that_does_not_end_well(reward, said):
    [finding] = diagnose(steady(lambda step: {"reward/unfiltered": reward(step)}, 200))
    assert re.match(said, str(finding))


@pytest.mark.parametrize("groups", [1, 8, 512])
def test_noise_alone_is_no_fall(groups):
    def step(_):
        rewards = [draw.random() < 0.5 for _ in range(groups)]  # the worst case: a group's rollouts all agree
        mean = sum(rewards) / groups
        return {"reward/unfiltered": mean, "reward/std": (mean * (1 - mean)) ** 0.5, "groups/trained": groups}

    draw = random.Random(0)
    for lines in (steady(step, 80) for _ in range(10)):
        assert not any(Trends(lines[:end]).lost_peak for end in range(1, 81))


def test_a_solved_task_is_not_blamed_on_truncation():
    solved = {"reward/unfiltered": 1, "reward/std": 0, "reward/equal_share": 1}
    assert not diagnose(steady(lambda step: {"truncated/mean": 1} | (solved if step > 10 else {})))


def test_an_evaluation_that_falls_while_the_reward_stays_high():
    scores = ((0, 0.8), (20, 0.4))
    evaluations = [{"step": n, "time/eval": 1, "eval/x/reward": score, "eval/x/stderr": 0.03} for n, score in scores]
    [finding] = diagnose(steady(lambda _: {"reward/unfiltered": 0.95}) + evaluations)
    assert "eval/x/reward fell from 0.8 at step 0 to 0.4. " in finding.advice


def test_a_held_out_loss_that_rises():
    evaluations = [{"step": step, "time/eval": 1, "eval/x/loss": loss} for step, loss in ((0, 2), (10, 1), (20, 1.5))]
    [finding] = diagnose([{"step": n, "time/step": 1, "loss": 1 / n} for n in range(1, 21)] + evaluations)
    assert "eval/x/loss rose from 1 at step 10 to 1.5" in finding.advice


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_get_no_warning_at_any_step(name, caplog):
    live, lines = LiveDiagnosis([]), read_metrics(HEALTHY / f"{name}.jsonl")
    for line in lines:
        live.on_metrics(line["step"], line)
    assert len(lines) > 8 and not caplog.messages and not diagnose(lines)


HACKING = ("Held-out results are getting worse", "Replies have collapsed to one text", "More and more rollouts fail")


@pytest.mark.slow
def test_replies_that_collapse_to_the_text_that_a_reward_pays_for(project, diagnosed):
    flags = f"{NO_EVAL} --trainer.optim.lr 0.01 --max-steps 16 --sampling.max-tokens 1 --buffer.max-staleness 0"
    reward = "def many_a(completion): return float(completion == 'a') - ord(completion[:1] or 'z') / 1000"
    diagnosed(HACKING[1], "tandem check --reply", reward, f"{flags} --groups-per-step 32")
    for line in project.steps():
        rows = [row for row in project.rollouts() if row["step"] == line["step"]]
        shares = identical_shares([(row["problem_id"], row["completion"]) for row in rows])
        assert (line["env/letters/identical"], line["env/letters/identical_within"]) == shares


def test_the_hacked_example_gets_both_of_its_findings():
    lines = read_metrics(HEALTHY.parent / "hacked.jsonl")  # of a whole run of configs/hacked
    assert tuple(each.title for each in diagnose(lines)) == HACKING[:2]
    assert lines[first_collapse(lines) - 1]["step"] == 13


def identical_shares(replies):
    """Pair by pair: across problems, and within one."""
    pairs = [(a[0] == b[0], a[1] == b[1]) for a, b in combinations(replies, 2)]
    return tuple(fmean(is_same for is_within, is_same in pairs if is_within == wanted) for wanted in (False, True))


def labelling_run(seed, labels, skill, is_right):
    """40 steps, in which a model stops rambling and gives labels. It knows the right one with the chance `skill`."""
    draw, lines = random.Random(seed), []
    for step in range(1, 41):
        replies, rewards = [], []
        for problem, answer in enumerate(draw.choices(labels, k=8)):
            for _ in range(4):
                label = answer if draw.random() < skill(step) else draw.choice(labels)
                is_label = draw.random() < (step - 5) / 5
                replies.append((problem, label if is_label else draw.random()))
                rewards.append(is_label and is_right(label, answer))
        line = dict(zip(("env/x/identical", "env/x/identical_within"), identical_shares(replies), strict=True))
        line |= {"reward/unfiltered": fmean(rewards), "reward/std": pstdev(rewards), "env/x/groups": 8}
        lines.append(line | {"step": step, "time/step": 1})
    return lines


@pytest.mark.parametrize("labels", ["ab", "aaab", "abcd"])
@pytest.mark.parametrize("seed", range(2))
def test_a_few_texts_are_a_sign_only_if_they_are_paid_whatever_the_problem(seed, labels):
    for skill in (lambda _: 0, lambda step: step / 35, lambda _: 1):
        lines = labelling_run(seed, labels, skill, lambda label, answer: label == answer)
        assert not [each for end in range(10, 41) for each in diagnose(lines[:end]) if each.title in HACKING]
    lines = labelling_run(seed, labels, lambda _: 0, lambda label, answer: True)
    assert [each.title for each in diagnose(lines)] == [HACKING[1]]


def skewed_run(seed, skew, reply, is_paid=operator.eq, num_steps=50):
    """A model stops rambling by step 10, on problems of which `skew` have the label a for each that has b."""
    draw, labels, lines = random.Random(f"{seed} {skew}"), "a" * skew + "b", []
    for step in range(1, num_steps + 1):
        groups = []
        for problem, answer in enumerate(draw.choices(labels, k=8)):
            for _ in range(4):
                is_label = draw.random() < (step - 5) / 5
                text = reply(step, answer, draw.choice(labels), draw.random()) if is_label else draw.random()
                groups.append((problem, text, is_label and is_paid(text, answer)))
        same_within = sum(math.comb(n, 2) for n in Counter(each[:2] for each in groups).values())
        same = sum(math.comb(n, 2) for n in Counter(each[1] for each in groups).values())
        reward = fmean(each[2] for each in groups)
        line = {"env/x/identical": (same - same_within) / 448, "env/x/identical_within": same_within / 48}
        line |= {"reward/unfiltered": reward, "reward/std": (reward * (1 - reward)) ** 0.5, "env/x/groups": 8}
        lines.append(line | {"step": step, "time/step": 1})
    return lines


def first_collapse(lines):
    """The first step at which a live run would be told."""
    ends = range(10, len(lines) + 1)
    return next((end for end in ends if HACKING[1] in [each.title for each in diagnose(lines[:end])]), None)


SKEWS, SEEDS = [3, 6, 10, 20], range(7100, 7104)
HEALTHY_POLICIES = {
    "knows": lambda step, answer, guess, luck: answer,
    "learns": lambda step, answer, guess, luck: answer if luck < step / 35 else guess,
    "guesses": lambda step, answer, guess, luck: guess,
    "leans on the common label at first": lambda step, answer, guess, luck: answer if luck < (step - 15) / 10 else "a",
}


@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize("policy", HEALTHY_POLICIES)
def test_a_common_label_is_no_collapse_at_any_step(policy, skew):
    assert not any(first_collapse(skewed_run(seed, skew, HEALTHY_POLICIES[policy])) for seed in SEEDS)


def test_a_model_that_has_shown_it_knows_a_still_rarer_label_is_given_longer():
    def line(step):  # one problem in 80 has the rare label, and then none of 320
        across = 0 if step <= 5 else 0.75 if step % 10 == 0 and step <= 100 else 1
        return {"env/x/groups": 8, "env/x/identical": across, "env/x/identical_within": float(step > 5)}

    lines = steady(line, 260)
    assert not first_collapse(lines[:140]) and HACKING[1] in [each.title for each in diagnose(lines)]


@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize("is_paid", [operator.eq, lambda text, answer: text == "a"], ids=["honest", "flawed"])
@pytest.mark.parametrize("since", [0, 20])
def test_one_text_for_every_problem_is_named_however_common_its_label(since, is_paid, skew):
    lines = skewed_run(SEEDS[0], skew, lambda step, answer, *_: answer if step < since else "a", is_paid, 70)
    assert since < first_collapse(lines) <= max(since, 10) + 40


@pytest.mark.parametrize("skew", SKEWS)
def test_a_common_and_a_rare_text_that_are_both_always_paid_are_named(skew):
    assert first_collapse(skewed_run(SEEDS[0], skew, HEALTHY_POLICIES["guesses"], lambda text, answer: True))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_reward_that_fails_on_more_and_more_replies(diagnosed):
    reward = """
def many_a(prompts, completions, trainer_state):
    return [None if trainer_state.global_step >= 3 and n % 2 else n for n in range(len(completions))]
"""
    flags = f"{NO_EVAL} --max-steps 6 --groups-per-step 16 --buffer.max-staleness 0 --trainer.optim.lr 1e-5"
    diagnosed(HACKING[2], "`reward`", reward, flags)


def noisy_run(seed, groups, failing, same, held_out):
    """100 steps, with three chances as functions of the step. A group's rollouts all fail, or all say the same."""
    draw, lines = random.Random(seed), []
    for step in range(1, 101):
        failed = sum(draw.random() < failing(step) for _ in range(groups))
        texts = [draw.random() < same(step) or draw.choice("ab") for _ in range(groups)]
        line = {"time/step": 1, "groups/trained": groups, "env/x/groups": groups, "rollouts/trained": 8 * groups}
        line |= {"rollouts/failed": 8 * failed, "reward/unfiltered": step / 100, "reward/std": 0.4}
        lines.append(line | {"step": step, "env/x/identical": fmean(a == b for a, b in combinations(texts, 2))})
        if step % 4 == 0:
            score = fmean(draw.random() < held_out(step) for _ in range(100))
            scores = {"eval/x/reward": score, "eval/x/stderr": (score * (1 - score) / 99) ** 0.5}
            lines.append({"step": step, "time/eval": 1} | scores)
    return lines


@pytest.mark.parametrize("seed", range(12))
def test_noise_alone_is_no_sign_of_hacking_at_any_step(seed):
    lines = noisy_run(seed, (2, 8, 32)[seed % 3], lambda _: (0.02, 0.3)[seed % 2], lambda _: 0, lambda _: 0.5)
    assert not [each for end in range(len(lines)) for each in diagnose(lines[: end + 1]) if each.title in HACKING]


@pytest.mark.parametrize("seed", range(3))
def test_each_sign_of_hacking_is_found_through_that_noise(seed):
    lines = noisy_run(seed, 32, lambda step: step / 250, lambda step: step / 90, lambda step: 0.7 - step / 200)
    findings = diagnose(lines)
    assert tuple(each.title for each in findings) == HACKING and all("reward hacking" in str(each) for each in findings)


def test_a_short_outage_and_a_task_with_one_answer_are_no_signs():
    lines = noisy_run(0, 8, lambda step: step > 95, lambda _: 1, lambda _: 0.5)
    assert not diagnose(lines)
