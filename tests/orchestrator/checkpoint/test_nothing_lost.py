"""What a failure, a resume or a copy of the run must not cost."""

import asyncio
import errno
import shutil

import pytest
import tomli
import torch

from orchestrator.checkpoint import buffer_dataset
from orchestrator.monitor.best_score import read_record
from shared.errors import TandemError, TrainerLost
from shared.runtime.layout import RunFolder, steps_in
from tandem.audit import audit
from tests.orchestrator.checkpoint.test_best import BEST, BY_STEP, weights_in
from trainer.learner import Learner

pytestmark = pytest.mark.slow

ALL_EQUAL_FROM_STEP = """
def many_a(completions, trainer_state):
    return [0 if trainer_state.global_step >= {} else place for place in range(len(completions))]
"""


def fail_after(project, step):
    async def beside(teardown):
        while not project.run.rollouts_at(step).exists():
            await asyncio.sleep(0.005)
        raise TandemError("any failure")

    return beside


def test_the_problems_that_a_broken_reward_dropped_are_trained_once_it_is_mended(project, train):
    flags = "--max-steps 99 --epochs 1 --eval.env [] --buffer.max-staleness 0 --buffer.filter-equal-rewards"
    project.set_reward(ALL_EQUAL_FROM_STEP.format(3))
    with pytest.raises(TandemError, match="none of the last 12 groups"):
        train(f"{flags} --buffer.max-consecutive-drops 12")
    assert project.checkpoints() == [2, 3]
    project.set_reward(ALL_EQUAL_FROM_STEP.format(99))
    train(f"{flags} --ckpt.resume-step latest")
    assert sorted(group["problem_id"] for group in project.groups()) == list(range(40))
    assert not audit(project.run.root).breaches


def test_a_failure_before_the_first_step_leaves_a_folder_that_starts_again(project, train):
    project.set_reward(ALL_EQUAL_FROM_STEP.format(0))
    with pytest.raises(TandemError, match="none of the last 12 groups"):
        train("--buffer.filter-equal-rewards --buffer.max-consecutive-drops 12")
    assert not project.checkpoints()
    train("--max-steps 1")


def test_a_failures_checkpoint_holds_no_suspect_rollouts_and_does_not_push_out_the_last_regular_one(project, train):
    train("--max-steps 2 --ckpt.keep 1")
    with pytest.raises(TandemError, match="any failure"):
        train("--max-steps 9999 --ckpt.interval 9999 --ckpt.keep 1 --ckpt.resume-step 2", fail_after(project, 3))
    step = project.steps()[-1]["step"]
    assert project.checkpoints() == [2, step]
    saved = buffer_dataset.load(project.run.checkpoint_at(step) / "buffer")
    assert not any(group.rollouts for group in saved.pending.values()) and not audit(project.run.root).breaches


def test_a_trainer_whose_pass_fails_saves_before_it_ends(project, train, monkeypatch):
    def fail_in_step_4(learner, *args):
        if learner.version == 3:
            raise TandemError("out of memory")
        original(learner, *args)

    original = Learner.forward_backward
    monkeypatch.setattr(Learner, "forward_backward", fail_in_step_4)
    with pytest.raises(TrainerLost):
        train()
    assert project.checkpoints() == [2, 3] and not audit(project.run.root).breaches


def test_a_log_that_cannot_be_written_does_not_cost_the_weights(project, train, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TandemError, match="cannot write the metrics"):
        patch.setattr("orchestrator.monitor.run_log.append_line", full)
        train("--eval.env []")
    assert project.checkpoints() == [1]
    train("--eval.env [] --ckpt.resume-step latest")
    assert audit(project.run.root).breaches == ["step 1 has 0 lines in metrics.jsonl"]


def test_a_resume_sets_aside_weights_that_no_checkpoint_holds(project, train):
    train("--max-steps 3")
    last = weights_in(project.run.weights_at(3))
    shutil.rmtree(project.run.checkpoint_at(3))  # as if it was killed with these on their way to the servers
    (project.run.weights_at(3) / ".keep").unlink()
    train("--ckpt.resume-step latest")
    torch.testing.assert_close(weights_in(project.run.superseded(2).weights_at(3)), last, rtol=0, atol=0)


def test_a_resume_without_its_flags_lists_them_and_keeps_the_old_config_and_checkpoints(project, train, caplog):
    project.config_path.write_text(project.config_path.read_text().replace("keep = 100\n", ""))
    train("--trainer.optim.lr 0.05 --ckpt.keep 9 --ckpt.interval 1")
    train("--ckpt.resume-step latest --max-steps 5")
    [message] = [line for line in caplog.messages if "settings have changed" in line]
    assert [line.strip() for line in message.splitlines()[1:]] == [
        "ckpt.interval: 1 -> 2",
        "ckpt.keep: 9 -> 3",
        "max_steps: 4 -> 5",
        "trainer.optim.lr: 0.05 -> 0.001",
    ]
    assert project.checkpoints() == [1, 2, 3, 4, 5]
    caplog.clear()
    train("--ckpt.resume-step latest --max-steps 5")
    assert "have changed" not in caplog.text
    [kept] = (project.run.root / "earlier_configs").iterdir()
    assert kept.name == "attempt_1.toml" and tomli.loads(kept.read_text())["trainer"]["optim"]["lr"] == 0.05


@pytest.mark.parametrize("left_out", [(), ["best"], ["best_so_far"]], ids=["cp -rL", "no links", "the best alone"])
def test_a_copy_without_its_link_to_the_best_weights_resumes(project, train, left_out):
    project.set_reward(BY_STEP)
    train(BEST)
    original, project.run = project.run, RunFolder(project.folder / "copy")
    shutil.copytree(original.root, project.run.root, ignore=shutil.ignore_patterns(*left_out))
    train(f"{BEST} --output-dir {project.run.root} --ckpt.resume-step latest --max-steps 5")
    assert read_record(project.run).step == max(steps_in(project.run.best_so_far)) == 3
    torch.testing.assert_close(weights_in(project.run.best), weights_in(original.best), rtol=0, atol=0)
