"""KTO on the one loop, held to TRL's KTOTrainer."""

import datasets
import numpy as np
import peft
import pytest
import torch
import trl
from safetensors.torch import load_file

from orchestrator.monitor.report import write_report
from shared.errors import InputError
from tandem.audit import audit
from tests.support import vision
from tests.support.models import load_reference
from tests.support.preferences import (
    LAYOUTS,
    chat,
    episodes_of,
    evaluations,
    kept_gradients,
    pair_project,
    rewrite,
    rows_of,
    run,
    sequences_of,
    train_with_trl,
    trl_settings,
    with_pairs,
)
from tests.support.project import Project

WEIGHTS = "--kto.beta 0.3 --kto.desirable-weight 2 --kto.undesirable-weight 0.5"  # so that the KL rises above 0


@pytest.fixture
def project(tmp_path):
    return pair_project(tmp_path)


def labelled(row, number):
    label = number % 3 > 0
    return {"prompt": row["prompt"], "completion": row["chosen" if label else "rejected"], "label": label}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "is_paired", "flags"),
    [
        ("messages", False, ""),
        ("texts", False, "--model.lora.rank 4 --trainer.optim.lr 3e-3"),
        ("whole conversations", True, ""),
        ("whole texts", True, ""),
    ],
)
def test_losses_gradients_and_held_out_results_are_trls(project, monkeypatch, layout, is_paired, flags):
    with_pairs(project, layout)
    if not is_paired:
        rewrite(project, labelled)
    flags = f"@ kto {WEIGHTS} {LAYOUTS[layout][1]} {flags}"
    model = load_reference(project.folder / "model")
    models = {"model": model, "ref_model": load_reference(project.folder / "model")}
    if "lora" in flags:  # both sides start from the same draw of the adapter
        run(project, f"{flags} --max-steps 1 --trainer.optim.lr 0 --output-dir {project.folder}/start")
        models = {
            "model": peft.PeftModel.from_pretrained(model, project.folder / "start/weights/step_1", is_trainable=True)
        }
    gradients = kept_gradients(monkeypatch)
    config = run(project, f"{flags} --max-steps 6")

    # TRL shuffles once more, after it has put all chosen replies before all rejected ones.
    order = np.arange(48).reshape(2, 6, 4).transpose(1, 0, 2).ravel() if is_paired else range(24)
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda rows, seed: rows.select(order))
    size = 8 if is_paired else 4
    own = config.kto.model_dump() | {"per_device_eval_batch_size": size}
    settings = trl.KTOConfig(**own, **trl_settings(project, config, size))
    logs, expected, held_out = train_with_trl(project, trl.KTOTrainer, settings, **models)

    assert len(logs) == len(gradients) == 6 and max(log["kl"] for log in logs) > 0.1
    names = {"loss": "loss", "algorithm/kl": "kl", "margin": "rewards/margins", "grad_norm": "grad_norm"}
    names |= {"algorithm/desirable": "rewards/chosen", "algorithm/undesirable": "rewards/rejected"}
    for step, log in zip(project.steps(), logs, strict=True):
        assert list(map(step.get, names)) == pytest.approx(list(map(log.get, names.values())), abs=1e-4)
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=0)
    last = [evaluations(project)[6].get(f"eval/letters/{name}") for name in names]
    assert last == pytest.approx([held_out.get(f"eval_{name}") for name in names.values()], abs=1e-4)


@pytest.mark.slow
def test_a_resumed_run_has_the_bits_of_an_unbroken_one_and_a_report(project, caplog):
    rewrite(project, lambda row, number: labelled(row, number) if number % 4 else row)  # both kinds of row
    flags = "@ kto --deterministic --epochs 2 --max-steps 99 --groups-per-step 5"
    run(project, flags)
    unbroken = load_file(project.run.weights_at(5) / "model.safetensors"), evaluations(project)[5]
    run(project, f"{flags} --ckpt.resume-step 2")

    torch.testing.assert_close(load_file(project.run.weights_at(5) / "model.safetensors"), unbroken[0], atol=0, rtol=0)
    assert evaluations(project)[5]["eval/letters/margin"] == unbroken[1]["eval/letters/margin"] > 0
    assert sorted(group["problem_id"] for group in project.groups()) == sorted([*range(12)] * 2)
    assert not audit(project.run.root).breaches
    write_report([project.run.root], project.run.report)
    assert all(f"eval/letters/{name}" in project.run.report.read_text() for name in ("loss", "margin", "algorithm/kl"))
    assert "9 desirable replies and 6 undesirable" in caplog.text and "desirable_weight = 0.667" in caplog.text


@pytest.mark.slow
def test_held_out_pairs_score_the_same_when_they_are_saved_as_labelled_rows(project):
    """Side by side, the two replies to a prompt would make a pair that is not mismatched."""
    flags = f"@ kto {WEIGHTS} --deterministic"
    run(project, flags)
    as_pairs, rows = evaluations(project)[4], rows_of(project, "test.jsonl")
    project.write_data("test.jsonl", [labelled(row, number) for row in rows for number in (1, 0)])
    run(project, f"{flags} --ckpt.resume-step 2")
    names = ["eval/letters/loss", "eval/letters/algorithm/kl"]
    assert [evaluations(project)[4][name] for name in names] == pytest.approx([as_pairs[name] for name in names])
    assert as_pairs["eval/letters/algorithm/kl"] > 0


def test_a_mismatched_pair_that_is_too_long_is_cut_short(project):
    rows = [{"prompt": "a" * 45, "completion": "b", "label": 1}, {"prompt": "c", "completion": "d" * 45, "label": 0}]
    project.write_data("train.jsonl", rows)
    run(project, "@ kto --groups-per-step 2 --max-steps 2")
    assert project.steps()[1]["loss"] < project.steps()[0]["loss"] == pytest.approx(0.5, abs=1e-5)


@pytest.mark.slow
def test_a_mismatched_pair_has_the_images_of_its_prompt(tmp_path, vlm_of):
    project = Project(tmp_path, vlm_of("qwen2_vl"))
    rows = [
        row | {"completion": "ab" * (1 + place % 3), "label": True}
        for place, row in enumerate(vision.give_pictures(project))
    ]
    project.write_data("train.jsonl", rows)
    flags = "--model.seq-len 256 --eval.env [] --groups-per-step 8 --max-steps 2 --ckpt.keep-weights-every 1"
    config = run(project, f"@ kto {flags}")

    policy, reference = vision.load_whole(project.run.weights_at(1)), vision.load_whole(config.model.name)
    batch, ratios = [each for each in project.groups() if each["step"] == 2], []
    for own, other in zip(batch, [batch[-1], *batch], strict=False):
        ids = own["prompt_ids"] + other["completion_ids"]
        wanted = ids, list(range(len(own["prompt_ids"]), len(ids))), vision.images_of(project, rows[own["problem_id"]])
        ratios.append(
            (vision.reference_logprobs(policy, *wanted) - vision.reference_logprobs(reference, *wanted)).sum()
        )
    assert 0 < project.steps()[1]["algorithm/kl"] == pytest.approx(torch.stack(ratios).mean().item(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_ranks_train_as_one_does_through_the_real_command(project, command):
    rewrite(project, labelled)
    assert "eval at step 4: letters loss" in command("rl", f"@ kto {WEIGHTS} --trainer.ranks 2").succeeds().output
    on_two = [step["loss"] for step in project.steps()]
    run(project, f"@ kto {WEIGHTS} --ckpt.resume-step 2")
    assert on_two == pytest.approx([step["loss"] for step in project.steps()], abs=1e-5)


@pytest.mark.parametrize("name", ["data.jsonl", "data.csv"])
@pytest.mark.parametrize(
    ("row", "env"),
    [
        ({"prompt": "hi", "completion": "7", "label": False}, {}),
        ({"Prompt": "hi", "Completion": 7, "Label": "FALSE", "chosen": None, "rejected": None}, {}),
        ({"prompt": chat("hi"), "completion": chat("7", first="assistant"), "label": 0}, {}),
        ({"messages": chat("hi", "7"), "label": "False"}, {}),
        (
            {"instruction": "hi", "output": "7", "kto_tag": 0.0},
            {"prompt_column": "instruction", "answer_column": "output"},
        ),
    ],
)
def test_each_layout_gives_the_same_reply(tmp_path, row, env, name):
    row = {key: "" if cell is None and name.endswith("csv") else cell for key, cell in row.items()}
    assert sequences_of(tmp_path, row, name, algorithm="kto", **env) == ["<s>user: hi</s>\nassistant: |7</s>\n"]
    assert episodes_of(tmp_path, row, name, algorithm="kto", **env)[0].metrics == {"is_desirable": 0}


@pytest.mark.parametrize("label", [True, "True", " true", 1, "1", 1.0, "yes"])
def test_each_spelling_of_a_desirable_label(tmp_path, label):
    [episode] = episodes_of(tmp_path, {"prompt": "hi", "completion": "7", "label": label}, algorithm="kto")
    assert episode.metrics == {"is_desirable": 1}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "hi", "completion": "7"}, r"row 2 has neither a column 'label' nor 'chosen'.*'completion'\]"),
        *(
            ({"prompt": "hi", "completion": "7", "label": each}, "row 2 has .* in the column 'label'")
            for each in (None, "", -1, 0.5, "good")
        ),
        ({"prompt": "hi", "answer": "7", "label": True}, "row 2 has no column 'completion'"),
        ({"completion": "7", "label": True}, "row 2 has no prompt"),
        ({"prompt": "hi", "chosen": "7"}, "row 2 has no column 'rejected'"),
        ({"prompt": "hi", "completion": "7" * 99, "label": True}, r"seq_len = 100 is too short.*row 2"),
    ],
)
def test_a_row_that_does_not_fit_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        episodes_of(tmp_path, {"prompt": "hi", "completion": "7", "label": True}, then=row, algorithm="kto")


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--groups-per-step 1", "groups_per_step: must be at least 2"), ("@ dpo", r"has both \[dpo\] and \[kto\]")],
)
def test_a_config_that_does_not_fit_is_refused(project, flags, message):
    with pytest.raises(InputError, match=message):
        project.config(f"@ kto {flags}")
