"""A filter, a callback and advantages normalised over the batch, in whole runs."""

import numpy as np
import pytest

from shared.errors import InputError, TandemError
from tandem.audit import audit

pytestmark = pytest.mark.slow

CODE = """
def odd_only(problem_id, rewards, completions):
    return problem_id % 2 == 1 and len(rewards) == len(completions) == 4

def watch(step, metrics, rollouts):
    trained = [each for each in rollouts if each["outcome"] == "trained"]
    return {"tokens": sum(each["length"] for each in trained), "loss": metrics["loss"], "stop": step == 3}

def report(logprobs, advantages):
    return -advantages * logprobs, {"sum": advantages.sum(), "squares": advantages.square().sum()}

def forgets(rewards): pass
def fails(step): raise KeyError("gone")
def asks(weather): pass
"""


@pytest.fixture
def code(project):
    (path := project.folder / "hooks.py").write_text(CODE)
    return path


def test_a_run_is_filtered_watched_and_stopped_and_goes_on_afterwards(project, train, code):
    flags = f"--max-steps 5 --buffer.filter {code}:odd_only --callback {code}:watch --trainer.minibatches 2"
    train(flags)
    assert [line["step"] for line in project.steps()] == [1, 2, 3] and project.checkpoints()[-1] == 3
    assert project.evals()[-1]["step"] == 3 and project.run.weights_at(3).is_dir()
    train(f"{flags} --ckpt.resume-step latest")
    steps = project.steps()
    assert [line["step"] for line in steps] == [1, 2, 3, 4, 5] and not audit(project.run.root).breaches
    assert all(
        (line["callback/tokens"], line["callback/loss"]) == (line["tokens/trained"], line["loss"]) for line in steps
    )
    assert {row["problem_id"] % 2 for row in project.rollouts("trained")} == {1}
    assert {(row["problem_id"] % 2, row["reason"]) for row in project.rollouts("filtered")} == {
        (0, "buffer.filter left it out")
    }


def test_the_trainer_gets_advantages_of_mean_0_and_deviation_1_over_the_whole_step(project, train, code):
    train(f"--max-steps 2 --eval.env [] --advantage.normalize-batch --trainer.loss.function {code}:report")
    for line in project.steps():  # the metrics are means over the step's 16 rollouts
        totals = 16 * np.array([line["loss/sum"], line["loss/squares"]])
        assert totals == pytest.approx([0, line["tokens/trained"] - 1], abs=1e-2)


@pytest.mark.parametrize(
    ("flag", "error", "message"),
    [
        ("--buffer.filter {}:forgets", TandemError, "returned None, where it should give True"),
        ("--callback {}:fails", TandemError, "callback raised KeyError: 'gone'"),
        ("--callback {}:asks", InputError, "takes 'weather'"),
    ],
)
def test_a_hook_that_fails_stops_the_run(train, code, flag, error, message):
    with pytest.raises(error, match=message):
        train(f"--eval.env [] {flag.format(code)}")
