"""Whole runs and evaluations with a reward that crashes, declines or is down."""

import asyncio
import json
import re
from statistics import fmean

import pytest

from orchestrator.monitor.best_score import read_record
from orchestrator.monitor.failure_counts import failure_summary
from orchestrator.monitor.metrics_file import read_metrics
from orchestrator.monitor.report import write_report
from shared.errors import TandemError
from tandem.audit import audit
from tandem.evaluate import evaluate
from tests.support.threads import urls_flag

# It pays for letters, so only its failures can teach the model not to begin with one.
FRAGILE_GRADER = """
def many_a(completion):
    if completion.startswith(tuple("abcd")):
        {fault}
    return 1 + sum(each in "abcdefgh" for each in completion[1:]) / 5
"""
LEARNING = "--max-steps 12 --group-size 16 --trainer.optim.lr 0.01 --eval.env [] --ckpt.interval 99"


def fragile_shares(project):
    """For each step, the share of all its replies that break that grader."""
    rows = [row for row in project.rollouts() if row["completion"] is not None]
    steps = sorted({row["step"] for row in rows})
    return [fmean(row["completion"].startswith(tuple("abcd")) for row in rows if row["step"] == step) for step in steps]


@pytest.mark.slow
def test_the_model_learns_to_stop_crashing_its_grader(project, train, caplog):
    project.set_reward(FRAGILE_GRADER.format(fault="raise ValueError('cannot read it')"))
    train(LEARNING)
    shares = fragile_shares(project)
    assert fmean(shares[:2]) > 0.1 and fmean(shares[-3:]) < fmean(shares[:2]) / 3, shares
    trained = [row for row in project.rollouts("trained") if row["step"] == 1]
    assert project.steps()[0]["reward/mean"] == pytest.approx(fmean(row["reward"] for row in trained))
    assert len(trained) == 64 and {row["reward"] for row in trained if row["failure"]} == {0}

    num_failed = sum(bool(row["failure"]) for row in project.rollouts())
    said = {
        f"In training, {num_failed} rollouts failed": [
            f"{num_failed} ranked lowest: the reward raised ValueError: cannot read it"
        ]
    }
    assert failure_summary(project.run, read_metrics(project.run.metrics)) == said
    write_report([project.run.root], project.run.report)
    assert f"<li>{num_failed} ranked lowest: the reward raised ValueError" in project.run.report.read_text()
    assert caplog.text.count('rewards.py", line 4, in many_a') == 1 and not audit(project.run.root).breaches


def evaluation(project, server, reward, num_problems=100, flags=""):
    project.set_reward(reward)
    project.write_data("test.jsonl", [{"prompt": f"b{each}", "answer": each} for each in range(num_problems)])
    metrics = asyncio.run(evaluate(project.config(f"{urls_flag(server)} {flags}"), None))
    return {key.removeprefix("eval/letters/"): value for key, value in metrics.items()}


@pytest.mark.slow
def test_a_model_that_is_right_on_10_of_100_and_crashes_the_reward_otherwise_scores_a_tenth(project, server, command):
    project.set_reward("def many_a(answer): return {'score': int('1' if answer >= 90 else 'words'), 'acc': 1}")
    project.write_data("test.jsonl", [{"prompt": f"b{each}", "answer": each} for each in range(100)])
    output = command("tandem", args=["eval", *project.args(urls_flag(server))]).succeeds().output
    metrics = json.loads(output[output.rindex("\n{") :][: output[output.rindex("\n{") :].index("}") + 1])
    names = ("reward", "pass@1", "reward/many_a", "metric/many_a/acc", "stderr", "failed", "incomplete")
    assert [metrics[f"eval/letters/{name}"] for name in names] == pytest.approx([0.1] * 4 + [0.03, 90, 0], abs=1e-3)
    assert "of 100 rollouts: 90 ranked lowest: the reward raised ValueError" in output


@pytest.mark.slow
def test_eval_exits_1_for_a_score_that_lacks_rollouts(project, server, command):
    project.set_reward(GOES_DOWN.format(seconds=1000))
    project.configure(max_concurrent_calls=1)
    project.write_data("test.jsonl", [{"prompt": f"b{each}", "answer": each} for each in range(50)])
    process = command("tandem", args=["eval", *project.args(f"{urls_flag(server)} --inference.outage-timeout 2")])
    assert process.wait() == 1, process.output
    metrics = json.JSONDecoder().raw_decode(process.output, process.output.rindex("\n{") + 1)[0]
    assert metrics["eval/letters/incomplete"] >= 10 and metrics["eval/letters/reward"] > 0


def test_a_crash_is_no_top_score_among_negative_rewards(project, server):
    metrics = evaluation(project, server, "def many_a(answer): return [-4, -2][answer]", 4)
    assert (metrics["reward"], metrics["failed"]) == (-3.5, 2)


def test_none_from_a_group_reward_means_in_groups_of_one_what_it_means_in_training(project, server):
    """It does not apply to the odd problems, and declines one reply."""
    reward = """
def many_a(completions, answer):
    first = REPLIES.setdefault("first", completions[0]) if answer[0] == 0 else None
    return [None if answer[0] % 2 or completions[0] == first else 1]
REPLIES = {}
def other(): return 10
"""
    project.configure(reward=["rewards.py:many_a", "rewards.py:other"], max_concurrent_calls=1)
    metrics = evaluation(project, server, reward, 4, "--eval.temperature 1")
    assert (metrics["failed"], metrics["declined"], metrics["reward"]) == (1, 0.25, pytest.approx(31 / 3))


BY_STEP = """
def many_a(prompts, completions, answer, trainer_state):
    step = trainer_state.global_step
    if prompts[0][0] != "b":
        return [len(set(each)) for each in completions]
    if step == 0:
        return [answer[0] < 12]
    if step == 1:
        return [1 if answer[0] < 2 else 1 / 0]
    if step == 2:
        return [1 if answer[0] < 2 else None]
    CALLS.append(1)
    if len(CALLS) > 15:
        open(__file__ + ".down", "w")
    return [1]
CALLS = []
working = many_a
def many_a(prompts, completions, answer, trainer_state):
    import os
    if os.path.exists(__file__ + ".down"):
        raise ConnectionError("the judge is down")
    return working(prompts, completions, answer, trainer_state)
"""


@pytest.mark.slow
def test_failures_never_make_a_step_the_best_and_an_incomplete_score_is_marked(project, train, caplog):
    caplog.set_level("INFO", "tandem")
    project.set_reward(BY_STEP)
    project.configure(max_concurrent_calls=1)
    project.write_data("test.jsonl", [{"prompt": f"b{each}", "answer": each} for each in range(20)])
    train("--max-steps 3 --eval.interval 1 --ckpt.keep-best eval/letters/reward --inference.outage-timeout 2")
    names = ("reward", "pass@1", "failed", "incomplete")
    assert [[line[f"eval/letters/{name}"] for name in names] for line in project.evals()] == [
        [0.6, 0.6, 0, 0],
        [0.1, 0.1, 18, 0],
        [1, 0.1, 18, 0],
        [0.8, 0.8, 4, 4],
    ]
    assert (read_record(project.run).step, read_record(project.run).value) == (0, 0.6)
    assert "step 1: letters 0.100 (18 rollouts failed)" in caplog.text
    write_report([project.run.root], project.run.report)
    for text in (caplog.text, project.run.report.read_text()):
        assert "0.800 (incomplete: 4 rollouts are missing)" in text and "4 not scored: the reward many_a raised" in text


GOES_DOWN = """
import time
CALLS = []
def many_a(completion):
    CALLS.append(time.monotonic())
    if len(CALLS) > 40 and time.monotonic() < CALLS[40] + {seconds}:
        raise ConnectionError("the service is down")
    return 1 + len(set(completion))
"""
ONE_EPOCH = "--max-steps 10 --eval.env [] --env.0.max-concurrent-calls 1 --buffer.max-staleness 0"


@pytest.mark.slow
def test_the_rows_of_an_outage_are_trained_later(project, train, caplog):
    project.set_reward(GOES_DOWN.format(seconds=2))
    train(ONE_EPOCH)
    assert sorted(group["problem_id"] for group in project.groups()) == list(range(40))
    assert all(row["reward"] >= 1 for row in project.rollouts()) and "Waiting for the reward many_a" in caplog.text


@pytest.mark.slow
def test_an_outage_that_lasts_stops_the_run_and_a_resume_trains_every_row(project, train):
    project.set_reward(GOES_DOWN.format(seconds=999))
    with pytest.raises(TandemError, match=re.compile(r"outage_timeout = 2 s.*is down.*in many_a", re.DOTALL)):
        train(f"{ONE_EPOCH} --inference.outage-timeout 2")
    assert project.checkpoints() == [2]
    project.set_reward(GOES_DOWN.format(seconds=0))
    train(f"{ONE_EPOCH} --ckpt.resume-step latest")
    assert sorted(group["problem_id"] for group in project.groups()) == list(range(40))
    assert not audit(project.run.root).breaches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "verdict"), [("len(completoin)", "a bug in the code"), ("1 / 0", "every rollout of 16 groups")]
)
def test_a_reward_with_a_bug_stops_the_run_early_with_its_traceback(project, server, train, value, verdict):
    project.set_reward(f"def many_a(completion):\n    return {value}")
    with pytest.raises(TandemError, match=re.compile(rf"{verdict}.*line 2, in many_a", re.DOTALL)):
        train()
    assert len(server.group_requests()) <= 16 + 8 and not project.steps()
