"""Each rule on a run that is broken in its way, and none on the examples' recorded metrics."""

import asyncio
import re
from pathlib import Path

import pytest

from orchestrator.monitor.closing import write_closing
from orchestrator.monitor.diagnosis import LiveDiagnosis, diagnose
from orchestrator.monitor.metrics_file import read_metrics
from shared.runtime.teardown import Teardown
from tests.orchestrator.monitor.test_report import Page
from tests.support.threads import urls_flag

HEALTHY = sorted((Path(__file__).parents[2] / "fixtures" / "healthy").glob("*.jsonl"))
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


def test_a_reward_that_is_always_0(diagnosed):
    said = diagnosed("Rewards are constant", "tandem check", "def many_a(): return 0", "--sampling.max-tokens 40")
    assert "No step changed the weights" in said and "trained model" not in said


def test_a_reward_that_depends_only_on_the_problem(diagnosed):
    diagnosed("Rewards are constant", "group_size", "def many_a(answer): return answer", "--sampling.max-tokens 40")


def test_replies_that_are_all_cut_off(project, diagnosed):
    project.write_data("train.jsonl", [{"prompt": "b0"}])  # on which the model's likeliest reply goes on and on
    reward = "def many_a(completion, finish_reason): return finish_reason == 'stop' and len(completion) > 3"
    said = diagnosed(
        "Replies are cut off", "sampling.max_tokens", reward, "--sampling.max-tokens 2 --sampling.temperature 0.05"
    )
    assert "Rewards are constant" not in said and "trained model" not in said


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_rate_that_is_far_too_large(diagnosed, staleness):
    reward = "def many_a(completion): return len(set(completion)) >= 5"
    flags = f"{NO_EVAL} --trainer.optim.lr 1 --max-steps 6 --buffer.max-staleness {staleness}"
    said = diagnosed("The updates have broken the model", "trainer.optim.lr", reward, flags)
    assert "The last weights are in" in said and "trained model" not in said


def test_entropy_that_collapses_with_no_gain(project, diagnosed):
    (project.folder / "own.py").write_text("def loss(logprobs): return -logprobs * (logprobs.detach() > -3)")
    reward = "def many_a(): return __import__('random').random()"
    flags = f"{NO_EVAL} --trainer.loss.function {project.folder}/own.py:loss --trainer.optim.lr 0.02 --max-steps 19"
    diagnosed("Entropy has collapsed", "trainer.loss.kl_weight", reward, f"{flags} --buffer.max-staleness 0")


def test_a_loss_that_masks_most_tokens(diagnosed):
    flags = f"{NO_EVAL} --trainer.loss.max-shift 0 --buffer.max-staleness 3 --inference.sync-interval 4"
    diagnosed("Training is too far off-policy", "buffer.max_staleness", flags=flags)


def test_a_reward_that_rises_while_the_evaluation_falls(project, diagnosed):
    reward = "def many_a(prompt, completion): return completion.count('c') * (-1 if prompt[0] == 'b' else 1)"
    flags = "--trainer.optim.lr 0.01 --max-steps 12 --eval.interval 12 --buffer.max-staleness 0 --ckpt.interval 99"
    diagnosed("Held-out results are getting worse", "ckpt.keep_best", reward, flags)


def test_a_reward_that_pays_for_length(diagnosed, start_server):
    reward = "def many_a(completion_ids): return len(completion_ids)"
    flags = f"{NO_EVAL} --trainer.optim.lr 0.01 --max-steps 12 --sampling.max-tokens 150 --model.seq-len 200"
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


def test_a_held_out_loss_that_rises():
    evaluations = [{"step": step, "time/eval": 1, "eval/x/loss": loss} for step, loss in ((0, 2), (10, 1), (20, 1.5))]
    [finding] = diagnose([{"step": n, "time/step": 1, "loss": 1 / n} for n in range(1, 21)] + evaluations)
    assert "eval/x/loss rose from 1 at step 10 to 1.5" in finding.advice


@pytest.mark.parametrize("path", HEALTHY, ids=lambda path: path.stem)
def test_the_examples_get_no_warning_at_any_step(path, caplog):
    live, lines = LiveDiagnosis([]), read_metrics(path)
    for line in lines:
        live.on_metrics(line["step"], line)
    assert len(lines) > 8 and not caplog.messages and not diagnose(lines)
