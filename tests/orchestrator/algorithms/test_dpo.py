"""DPO on the one loop, held to TRL's DPOTrainer."""

import peft
import pytest
import torch
import trl
from safetensors.torch import load_file

from orchestrator.monitor.report import write_report
from shared.errors import InputError
from shared.rpc.samples import Sample
from tandem.audit import audit
from tests.orchestrator.algorithms.test_supervised import rows_in, sft
from tests.support.models import load_reference
from tests.support.preferences import (
    LAYOUTS,
    chat,
    evaluations,
    kept_gradients,
    pair_project,
    run,
    sequences_of,
    train_with_trl,
    trl_settings,
    with_pairs,
)
from tests.support.threads import single_world
from trainer.learner import Learner


@pytest.fixture
def project(tmp_path):
    return pair_project(tmp_path)


def dpo(project, flags=""):
    return run(project, f"@ dpo {flags}")


def with_trl(project, config, adapter=None):
    model = load_reference(config.model.name)
    return train_with_trl(
        project,
        trl.DPOTrainer,
        trl.DPOConfig(beta=config.dpo.beta, **trl_settings(project, config)),
        model=peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model,
        ref_model=None if adapter else load_reference(config.model.name),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "flags"), [*((each, "") for each in LAYOUTS), ("messages", "--model.lora.rank 4")])
def test_losses_gradients_and_held_out_results_are_trls(project, monkeypatch, layout, flags):
    adapter = None
    if flags:  # both sides start from the same draw of the adapter
        dpo(project, f"{flags} --max-steps 1 --trainer.optim.lr 0 --output-dir {project.folder}/start")
        adapter = project.folder / "start/weights/step_1"
    gradients = kept_gradients(monkeypatch)
    config = dpo(with_pairs(project, layout), f"--max-steps 6 --dpo.beta 0.3 {LAYOUTS[layout][1]} {flags}")
    logs, expected, held_out = with_trl(project, config, adapter)

    assert len(logs) == len(gradients) == 6 and logs[-1]["loss"] < 0.68
    for step, log in zip(project.steps(), logs, strict=True):
        found = step["loss"], step["margin"], step["grad_norm"]
        assert found == pytest.approx((log["loss"], log["rewards/margins"], log["grad_norm"]), abs=1e-4)
        assert step["accuracy"] == log["rewards/accuracies"] or step["step"] == 1  # its margins are rounding alone
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=0)
    last = [evaluations(project)[6][f"eval/letters/{name}"] for name in ("loss", "margin", "accuracy")]
    assert last == pytest.approx(
        [held_out[f"eval_{name}"] for name in ("loss", "rewards/margins", "rewards/accuracies")], abs=1e-4
    )


def test_a_prompt_is_computed_once_and_the_reference_once_for_all_epochs_and_a_resume(project, monkeypatch):
    scored, score = [], Learner.score

    def counting(learner, samples, temperature, reference):
        scored.extend(sample.token_bytes for sample in samples if reference)
        return score(learner, samples, temperature, reference=reference)

    monkeypatch.setattr(Learner, "score", counting)
    flags = "--trainer.micro-batch-tokens 20"  # less than any one pair
    dpo(project, f"{flags} --max-steps 4")
    dpo(project, f"{flags} --max-steps 9 --ckpt.resume-step latest")

    assert len(scored) == len(set(scored)) == 2 * (12 + 4)
    for step in project.steps():
        pairs = [row["sequences"][0] for row in project.rollouts() if row["step"] == step["step"]]
        prompts = sum(each["positions"][0] for each in pairs) / 2
        assert step["tokens/computed"] <= prompts + sum(len(each["positions"]) - 1 for each in pairs)


@pytest.mark.slow
def test_a_resumed_run_has_the_bits_of_an_unbroken_one_and_a_report(project):
    flags = "--deterministic --epochs 2 --max-steps 99 --trainer.optim.decay linear"
    dpo(project, flags)
    unbroken = load_file(project.run.weights_at(6) / "model.safetensors"), evaluations(project)[6]
    dpo(project, f"{flags} --ckpt.resume-step 2")

    torch.testing.assert_close(load_file(project.run.weights_at(6) / "model.safetensors"), unbroken[0], atol=0, rtol=0)
    assert evaluations(project)[6]["eval/letters/margin"] == unbroken[1]["eval/letters/margin"] > 0
    assert sorted(group["problem_id"] for group in project.groups()) == sorted([*range(12)] * 2)
    assert not audit(project.run.root).breaches
    assert not [key for key in project.steps()[0] if "reward" in key or "staleness" in key or "server" in key]
    write_report([project.run.root], project.run.report)
    assert all(f"eval/letters/{name}" in project.run.report.read_text() for name in ("loss", "accuracy", "margin"))


@pytest.mark.slow
def test_two_ranks_train_as_one_does_through_the_real_command(project, command):
    run = command("rl", "@ dpo --trainer.ranks 2 --groups-per-step 3").succeeds()
    assert "eval at step 4: letters loss" in run.output and "accuracy 1.000 margin" in run.output
    assert not project.run.log("inference").exists()
    on_two = load_file(project.run.weights_at(4) / "model.safetensors"), [step["loss"] for step in project.steps()]

    dpo(project, f"--groups-per-step 3 --output-dir {project.folder}/one")
    on_one = [line["loss"] for line in rows_in(project.folder / "one/metrics.jsonl") if "loss" in line]
    assert on_two[1] == pytest.approx(on_one, abs=1e-5)
    weights = load_file(project.folder / "one/weights/step_4/model.safetensors")
    torch.testing.assert_close(on_two[0], weights, atol=2e-4, rtol=0)


def test_a_subclass_changes_the_loss_of_a_pair(project):
    (project.folder / "hinge.py").write_text(
        "import numpy as np, tandem\n"
        "class Hinge(tandem.DPO):\n"
        "    def pair_loss(self, margins): return np.maximum(0, 1 - margins), -1.0 * (margins < 1)"
    )
    dpo(project, f"--algorithm {project.folder}/hinge.py:Hinge")
    assert project.steps()[0]["loss"] == pytest.approx(1, abs=1e-5) and project.steps()[-1]["loss"] < 0.95


def test_a_checkpoint_of_another_algorithm_is_refused_since_it_is_not_the_reference(project):
    sft(project, "--env.0.answer-column chosen --eval.env [] --max-steps 2")
    with pytest.raises(InputError, match=r"takes model\.name as its reference"):
        dpo(project, project.branch(2)[1])


def test_a_pair_counts_once_however_many_sequences_and_calls_it_takes(project):
    def norm_of(*calls):
        for call in calls:
            samples = [Sample.of([0, 4, 5], [2], advantages=1) for _ in call]
            for sample, bundle in zip(samples, call, strict=True):
                sample.bundle = bundle
            learner.forward_backward(samples, 1.0, "weighted")
        return learner.optim_step(0)["grad_norm"]

    learner = Learner(project.config("@ dpo"), single_world())
    assert norm_of([0, 0, 0], [0, 1, 1]) == pytest.approx(6 / 2 * norm_of([None]))


def sharegpt(*texts):
    return [{"from": ["human", "gpt"][place % 2], "value": text} for place, text in enumerate(texts)]


@pytest.mark.parametrize("name", ["data.jsonl", "data.csv"])
@pytest.mark.parametrize(
    ("row", "env"),
    [
        ({"prompt": "hi", "chosen": "7", "rejected": ""}, {}),
        ({"Prompt": "hi", "Chosen": 7, "Rejected": ""}, {}),
        ({"question": "hi", "chosen": "7", "rejected": ""}, {"prompt_column": "question"}),
        ({"prompt": chat("hi"), "chosen": "7", "rejected": chat("", first="assistant")}, {}),
        ({"prompt": "hi", "chosen": chat("hi", "7"), "rejected": chat("hi", ""), "messages": chat("hi", "7")}, {}),
        ({"conversations": sharegpt("hi"), "chosen": sharegpt("", "7")[1], "rejected": sharegpt("", "")[1]}, {}),
        ({"chosen": sharegpt("hi", "7"), "rejected": sharegpt("hi", "")}, {}),
    ],
)
def test_each_layout_gives_the_same_pair(tmp_path, row, env, name):
    prompt = "<s>user: hi</s>\nassistant: "
    assert sequences_of(tmp_path, row, name, **env) == [f"{prompt}|7</s>\n", f"{prompt}|</s>\n"]


def test_a_row_that_has_lost_its_prompt_is_not_read_as_one_with_the_prompt_inside(tmp_path):
    replies = {"chosen": "3 + 4 = 7", "rejected": "3 + 4 = 8"}
    with pytest.raises(InputError, match="row 2 has no prompt of its own"):
        sequences_of(tmp_path, {"prompt": "hi"} | replies, then=replies)
    with pytest.raises(InputError, match="row 2 has a prompt of its own"):
        sequences_of(tmp_path, replies, then={"prompt": "hi"} | replies)


def test_orcas_system_column_is_the_system_prompt(tmp_path):
    row = {"system": "Be brief.", "question": "hi", "chosen": "7", "rejected": "8"}
    assert sequences_of(tmp_path, row, prompt_column="question")[0].startswith("<s>system: Be brief.</s>\nuser: hi")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "hi", "answer": "7"}, r"row 1 has no column 'chosen'.*\['prompt', 'answer'\]"),
        ({"prompt": "hi", "chosen": "7", "rejected": None}, "row 1 has null in the column 'rejected'"),
        ({"question": "hi", "chosen": "7", "rejected": "8"}, "no prompt apart from its replies.*'question'"),
        ({"chosen": chat("a", "7"), "rejected": chat("b", "8")}, "do not begin with the same prompt"),
        ({"chosen": chat("a", "b", "c", "7"), "rejected": chat("a", "b", "d", "8")}, "do not go on from the prompt"),
        ({"prompt": "hi", "chosen": "7", "rejected": "8" * 99}, r"seq_len = 100 is too short.*row 1"),
        ({"chosen": "a 7", "rejected": "a " + "8" * 99}, r"seq_len = 100 is too short.*row 1"),
    ],
)
def test_a_row_that_is_no_pair_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        sequences_of(tmp_path, row)
