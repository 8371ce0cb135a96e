import asyncio

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from orchestrator.checkpoint.best import BestWeights, needed_records
from orchestrator.monitor.best_score import read_record
from orchestrator.monitor.diagnosis import diagnose
from orchestrator.monitor.metrics_file import read_metrics
from orchestrator.monitor.report import write_report
from shared.config import Config
from shared.errors import InputError
from shared.runtime.layout import RunFolder, steps_in
from tests.orchestrator.algorithms.test_supervised import sft
from tests.support.threads import urls_flag

BEST = "--ckpt.keep-best eval/letters/reward --eval.interval 1"
BY_STEP = """
def many_a(prompts, completions, trainer_state):
    score = [1, 3, 2, 5, 4, 0][trainer_state.global_step]
    return [score if prompts[0][0] == "b" else each.count("a") + len(set(each)) for each in completions]
"""


def weights_in(folder):
    return load_file(next(folder.glob("*.safetensors")))


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--model.lora.rank 2", "--inference.colocate", "two servers"])
def test_the_best_weights_are_those_of_the_step_that_scored_best(project, train, start_server, flags):
    project.set_reward(BY_STEP)
    flags = urls_flag(start_server(), start_server()) if flags == "two servers" else flags
    train(f"{BEST} --max-steps 5 --ckpt.keep-weights-every 1 {flags}")
    assert (read_record(project.run).step, read_record(project.run).value) == (3, 5)
    torch.testing.assert_close(weights_in(project.run.best), weights_in(project.run.weights_at(3)), rtol=0, atol=0)
    assert sorted(path.name for path in project.run.best_so_far.iterdir()) == ["step_1", "step_3"]


@pytest.mark.slow
def test_a_rewind_brings_back_the_best_of_its_own_history(project, train):
    project.set_reward(BY_STEP)
    train(BEST)
    train(f"{BEST} --ckpt.resume-step 2 --max-steps 2")
    assert read_record(project.run).step == 1 and list(steps_in(project.run.evaluations)) == [0, 1, 2]
    assert (project.run.superseded(2).best_so_far / "step_3" / "model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--inference.colocate"])
def test_the_weights_that_a_branch_starts_from_take_part(project, train, flags):
    project.set_reward(BY_STEP)
    train(f"--ckpt.keep-weights-every 4 {flags}")
    parent, start = project.branch(4)
    train(f"{BEST} --max-steps 5 {start} {flags}")
    assert (read_record(project.run).step, read_record(project.run).value) == (4, 4)
    torch.testing.assert_close(weights_in(project.run.best), weights_in(parent.weights_at(4)), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["code", "data", "sampling"])
def test_scores_from_before_the_evaluation_changed_do_not_compete(project, train, caplog, change):
    project.set_reward(BY_STEP)
    train(BEST)
    flags = f"{BEST} --ckpt.resume-step latest --max-steps 5" + " --eval.max-tokens 3" * (change == "sampling")
    project.set_reward(BY_STEP + "# edited" * (change == "code"))
    if change == "data":
        project.write_data("test.jsonl", [{"prompt": "b9"}])
    train(flags)
    assert (read_record(project.run).step, read_record(project.run).value) == (4, 4)
    assert [line["step"] for line in project.evals()] == [0, 1, 2, 3, 4, 5]
    setups = [line["eval/letters/setup"] for line in project.evals()]
    assert [each == setups[0] for each in setups] == [True] * 4 + [False] * 2
    aside = project.run.superseded(2)
    assert f"It is now {aside.best_so_far / 'step_3'}" in caplog.text and weights_in(aside.best_so_far / "step_3")
    assert aside.evaluation_at(4).exists() and [line["step"] for line in read_metrics(aside.metrics)] == [4]


@pytest.mark.slow
def test_a_resume_that_changes_only_the_training_keeps_the_best_and_evaluates_nothing_twice(project, train):
    project.set_reward(BY_STEP)
    train(BEST)
    train(f"{BEST} --ckpt.resume-step latest --max-steps 5 --sampling.temperature 0.9 --trainer.optim.lr 1e-4")
    assert read_record(project.run).step == 3 and not project.run.superseded(2).root.exists()


@pytest.mark.slow
def test_the_report_does_not_pass_off_old_scores_as_those_of_a_changed_evaluation(project, train):
    def report():
        write_report([project.run.root], project.run.report)
        return project.run.report.read_text()

    project.set_reward(BY_STEP)
    train(BEST)
    assert (
        "reward 1.000 → 4.000" in (page := report()) and "last changed" not in page and "evaluation changed" not in page
    )
    project.set_reward(BY_STEP.replace("4, 0]", "40, 50]"))
    train("--ckpt.resume-step latest --max-steps 5")
    assert "reward 40.000 → 50.000" in (page := report()) and "its evaluation last changed" in page
    assert "from step 3, with eval/letters/reward 5 before the evaluation changed" in page


@pytest.mark.slow
def test_a_branch_with_another_evaluation_scores_its_start_itself(project, train):
    project.set_reward(BY_STEP)
    train()
    project.set_reward(BY_STEP.replace("[1, 3, 2, 5, 4, 0]", "[0, 0, 0, 0, 1, 2]"))
    _, start = project.branch(4)
    train(f"{BEST} --max-steps 5 {start}")
    assert [line["eval/letters/reward"] for line in project.evals()] == [1, 2, 1, 2]
    assert read_record(project.run).step == 5 and not diagnose(read_metrics(project.run.metrics))


@pytest.mark.slow
def test_the_best_loss_is_the_lowest(project):
    sft(project, "--ckpt.keep-best eval/letters/loss --eval.interval 1 --trainer.optim.lr 0.003")
    assert read_record(project.run).step == 4 and list(steps_in(project.run.weights)) == [4]


@pytest.mark.slow
def test_a_wrong_metric_is_refused_early(project, train):
    with pytest.raises(InputError, match="such as eval/letters/reward"):
        project.config("--ckpt.keep-best reward/mean")
    with pytest.raises(InputError, match=r"has no eval/letters/accuracy\. It has eval/letters/reward"):
        train("--ckpt.keep-best eval/letters/accuracy")
    assert not project.steps()


@given(st.sets(st.integers(0, 40), min_size=1), st.integers(1, 9), st.integers(0, 2))
def test_every_checkpoint_keeps_its_best_even_while_it_is_written(records, interval, num_unwritten):
    due = list(range(interval, 41, interval))
    needed = needed_records(sorted(records), due[: len(due) - num_unwritten][-2:], interval, 40)
    for step in [*due[-2 - num_unwritten :], 40]:
        assert {each for each in records if each <= step} == set() or max(r for r in records if r <= step) in needed
    assert len(needed) <= 3 + num_unwritten


def test_a_record_stays_for_a_checkpoint_that_began_under_an_earlier_interval(tmp_path):
    async def save(path):
        path.mkdir(parents=True)

    async def main():
        for step, interval in ((2, 2), (3, 100)):  # the checkpoint of step 2 is not on the disk yet
            config.ckpt.interval = interval
            await best.save_candidate()
            await best.judge(step, {"eval/a/reward": float(step)}, step)

    config = Config(output_dir=tmp_path, model={"name": "any"})
    config.ckpt.interval, config.ckpt.keep_best = 2, "eval/a/reward"
    best = BestWeights(config, save, 0, [])
    asyncio.run(main())
    assert list(steps_in(RunFolder(tmp_path).best_so_far)) == [2, 3]
