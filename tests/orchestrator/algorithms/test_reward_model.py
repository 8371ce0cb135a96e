"""Training a reward model, held to TRL's RewardTrainer, and using the result as the reward `classifier`."""

import asyncio

import peft
import pytest
import torch
import trl
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from shared.config.adapters import with_adapters_merged
from shared.errors import InputError
from shared.modeling.text_classifier import TextClassifier
from shared.runtime.layout import RunFolder
from tandem.audit import audit
from tandem.export import export
from tests.support.models import ARCHITECTURES, make_model, make_multimodal_model, make_tokenizer
from tests.support.preferences import (
    LAYOUTS,
    TEMPLATE,
    chat,
    episodes_of,
    evaluations,
    kept_gradients,
    pair_project,
    rewrite,
    rows_of,
    run,
    train_with_trl,
    trl_settings,
    with_pairs,
)
from tests.support.threads import single_world
from trainer.learner import Learner

RECIPE, LORA, PLAIN = "@ reward_model", "--model.lora.rank 4", LAYOUTS["texts"][1]
NO_CLASSIFIER = {"gemma4", "scaled", "hybrid moe", "mamba", "recurrent"}  # in transformers


@pytest.fixture
def project(tmp_path):
    """Its model has a head of its own for the vocabulary, which a saved reward model lacks."""
    return pair_project(tmp_path, "qwen3")


def opened(folder, **options):
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()) and model.num_labels == 1
    return model


def held_out(project, step):
    return [evaluations(project)[step][f"eval/letters/{name}"] for name in ("margin", "algorithm/score")]


def summary_of(scores, tolerance=1e-5):
    """Of each pair's two, as `held_out` has it."""
    chosen, rejected = torch.tensor(scores).view(-1, 2).T
    return pytest.approx([(chosen - rejected).mean().item(), (chosen + rejected).mean().item() / 2], abs=tolerance)


def by_transformers(project, folder):
    model, tokenizer = opened(folder), AutoTokenizer.from_pretrained(folder)
    chats = [row["prompt"] + row[side] for row in rows_of(project, "test.jsonl") for side in ("chosen", "rejected")]
    return [model(**tokenizer.apply_chat_template(each, return_tensors="pt")).logits.item() for each in chats]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "has_margins", "flags"),
    [
        ("messages", True, "--reward-model.center-weight 0.1"),
        ("whole conversations", False, LORA),
        ("texts", False, ""),
        ("whole texts", True, ""),
    ],
)
def test_losses_gradients_and_held_out_results_are_trls(project, monkeypatch, layout, has_margins, flags):
    with_pairs(project, layout)
    if has_margins:
        rewrite(project, lambda row, number: row | {"margin": number % 3 / 2})
    flags, start = f"{RECIPE} {LAYOUTS[layout][1]} {flags}", project.folder / "start/weights/step_1"
    run(project, f"{flags} --max-steps 1 --trainer.optim.lr 0 --output-dir {project.folder}/start")  # for the same head
    gradients = kept_gradients(monkeypatch)
    config = run(project, f"{flags} --max-steps 6")

    model = AutoModelForSequenceClassification.from_pretrained(config.model.name, num_labels=1)
    if LORA in flags:
        model = peft.PeftModel.from_pretrained(model, start / "adapter", is_trainable=True)
    else:
        model.score.weight.data = load_file(start / "model.safetensors")["score.weight"].clone()
    center = config.reward_model.center_weight or None
    settings = trl.RewardConfig(center_rewards_coefficient=center, **trl_settings(project, config))
    logs, expected, last = train_with_trl(project, trl.RewardTrainer, settings, model=model)

    assert len(logs) == len(gradients) == 6 and logs[-1]["loss"] < logs[0]["loss"]
    names = {each: each for each in ("loss", "accuracy", "margin", "grad_norm")} | {"algorithm/score": "mean_reward"}
    for step, log in zip(project.steps(), logs, strict=True):
        assert [step[name] for name in names] == pytest.approx([log[name] for name in names.values()], abs=1e-4)
    expected = [{"lm_head.weight" if "score" in name else name: each for name, each in own.items()} for own in expected]
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=0)
    found = [evaluations(project)[6].get(f"eval/letters/{name}") for name in names]
    assert found == pytest.approx([last.get(f"eval_{name}") for name in names.values()], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["", LORA, PLAIN, "--env.0.chat-template-args.mark 7 --eval.env.0.chat-template-args.mark 7"]
)
def test_the_reward_classifier_gives_the_scores_of_training(project, monkeypatch, flags):
    monkeypatch.setattr("trainer.world.join_world", single_world)
    make_tokenizer(template=TEMPLATE.replace("<s>", "<s>{{ mark }}")).save_pretrained(project.folder / "model")
    openings = [[{"role": "system", "content": "a b"}, *chat("c", "d", "e")], chat("f"), chat("g"), chat("h")]
    replies = [("ab", "01"), (" cd ", "2\n"), ("a</s>b", "<end>"), ("", "3")]
    rows = [
        {"prompt": each, "chosen": one, "rejected": other} for each, (one, other) in zip(openings, replies, strict=True)
    ]
    project.write_data("test.jsonl", rows)
    run(project, f"{RECIPE} {flags}")
    export(project.run.checkpoint_at(2), project.folder / "exported", "float32", merge=True)

    async def scores(classifier):
        chats = [row["prompt"] + chat(row[side], first="assistant") for row in rows for side in ("chosen", "rejected")]
        return [
            each["score"]
            for each in await asyncio.gather(*(classifier(each[-1]["content"].strip(), each) for each in chats))
        ]

    for step, folder in ((4, project.run.weights_at(4)), (2, project.folder / "exported")):
        assert held_out(project, step) == summary_of(asyncio.run(scores(TextClassifier(str(folder)))))
    assert [each.name for each in project.run.weights.iterdir()] == ["step_4"]


@pytest.mark.slow
def test_rl_takes_it_as_its_reward_and_it_can_be_trained_on(project, train):
    run(project, f"{RECIPE} {LORA} --ckpt.keep-best eval/letters/loss")
    saved, scores = project.run.best, held_out(project, 4)
    assert scores == summary_of(by_transformers(project, saved))

    project.run = RunFolder(project.folder / "second")
    run(project, f"{RECIPE} --model.name {saved} --output-dir {project.run.root}")
    assert held_out(project, 0) == pytest.approx(scores, abs=1e-5) and held_out(project, 4)[0] > scores[0]

    project.run = RunFolder(project.folder / "rl")
    project.configure(reward={"function": "classifier", "args": {"model": str(saved)}})
    train(f"--max-steps 1 --eval.env [] --output-dir {project.run.root}")
    model, tokenizer, rows = opened(saved), AutoTokenizer.from_pretrained(saved), rows_of(project, "train.jsonl")
    plain = [each for each in project.rollouts("trained") if not {"<", "?"} & {*each["completion"]}]
    for each in plain:
        messages = rows[each["problem_id"]]["prompt"] + chat(each["completion"], first="assistant")
        logits = model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits
        assert each["reward"] == pytest.approx(logits.item(), abs=1e-5)
    assert len(plain) > 4


@pytest.mark.slow
def test_a_resumed_run_has_the_bits_of_an_unbroken_one_and_no_other_algorithm_goes_on_from_it(project):
    rewrite(project, lambda row, number: row | {"margin": number / 7})
    flags = f"{RECIPE} {LORA} --deterministic --epochs 2 --max-steps 99"
    run(project, flags)
    unbroken = load_file(project.run.weights_at(6) / "model.safetensors")
    run(project, f"{flags} --ckpt.resume-step 2")

    torch.testing.assert_close(load_file(project.run.weights_at(6) / "model.safetensors"), unbroken, atol=0, rtol=0)
    assert not audit(project.run.root).breaches
    with pytest.raises(InputError, match="is a reward model, which writes no text"):
        Learner(project.config(f"--model.name {project.run.weights_at(6)}"), single_world())
    with pytest.raises(InputError, match="is the adapter of a classifier"):
        with_adapters_merged(project.config(f"--model.name {project.run.weights_at(6)}/adapter"))
    with pytest.raises(InputError, match="step_2 is of a reward model"):
        run(project, f"--supervised {LORA} --env.0.answer-column chosen --eval.env [] {project.branch(2)[1]}")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [LORA, pytest.param("", marks=pytest.mark.exhaustive)])
def test_two_ranks_train_a_saved_one_as_one_rank_does_through_the_real_command(project, command, flags):
    run(project, f"{RECIPE} --max-steps 1 --output-dir {project.folder}/start")
    flags = f"{RECIPE} {flags} --model.name {project.folder}/start/weights/step_1 --groups-per-step 3"
    assert "eval at step 4: letters loss" in command("rl", f"{flags} --trainer.ranks 2").succeeds().output
    on_two = [step["loss"] for step in project.steps()]
    assert held_out(project, 4) == summary_of(by_transformers(project, project.run.weights_at(4)))

    project.run = RunFolder(project.folder / "one")
    run(project, f"{flags} --output-dir {project.run.root}")
    assert on_two == pytest.approx([step["loss"] for step in project.steps()], abs=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["", LORA])
@pytest.mark.parametrize("kind", [*sorted(ARCHITECTURES.keys() - NO_CLASSIFIER), "multimodal"])
def test_transformers_gives_the_scores_of_training_for_each_family(project, kind, flags):
    folder = project.folder / "family"
    make_multimodal_model(folder) if kind == "multimodal" else make_model(folder, kind)
    make_tokenizer(template=TEMPLATE).save_pretrained(folder)
    for name in ("first", "second"):  # from a language model, and then from the result
        project.run = RunFolder(project.folder / name)
        run(project, f"{RECIPE} {flags} --model.name {folder} --max-steps 2 --output-dir {project.run.root}")
        folder = project.run.weights_at(2)
        assert held_out(project, 2) == summary_of(by_transformers(project, folder))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["", LORA])
def test_it_trains_in_bfloat16(project, flags):
    run(project, f"{RECIPE} {flags} --model.dtype bfloat16")
    scores = by_transformers(project, project.run.weights_at(4))
    assert held_out(project, 4) == summary_of(scores, 0.02) and held_out(project, 4)[0] > held_out(project, 0)[0]


def test_a_model_that_cannot_become_one_is_refused(project, model_of):
    with pytest.raises(InputError, match="transformers has none of the type mamba"):
        Learner(project.config(f"{RECIPE} --model.name {model_of('mamba')}"), single_world())
    model = project.folder / "model"
    AutoModelForSequenceClassification.from_pretrained(model, num_labels=3).save_pretrained(other := model / "other")
    make_tokenizer().save_pretrained(other)
    with pytest.raises(InputError, match=r"has no score\.weight with one output"):
        Learner(project.config(f"{RECIPE} --model.name {other}"), single_world())


def test_a_pair_may_fill_seq_len_and_all_envs_have_one_layout(project):
    project.write_data("train.jsonl", [{"prompt": "a" * 53, "chosen": "bc", "rejected": "01"}] * 4)
    run(project, f"{RECIPE} --max-steps 1")
    assert {len(row["sequences"][0]["token_ids"]) for row in project.rollouts()} == {64}
    with pytest.raises(InputError, match=r"eval\.env\.0\.use_chat_template: must be that of env\.0"):
        project.config(f"{RECIPE} --env.0.use-chat-template false")


PAIR = {"prompt": "hi", "chosen": "7", "rejected": "8"}


def test_a_margin_is_read_from_a_table(tmp_path):
    chosen, _ = episodes_of(tmp_path, PAIR | {"Margin": "1.5"}, "data.csv", algorithm="reward_model")
    assert chosen.metrics == {"is_chosen": 1, "required_margin": 1.5}


@pytest.mark.parametrize("margin", [None, "", "much", True, [1], "nan"])
def test_a_margin_that_is_no_number_is_named(tmp_path, margin):
    with pytest.raises(InputError, match=r"row 2 has .* in the column 'margin'"):
        episodes_of(tmp_path, PAIR | {"margin": 0}, then=PAIR | {"margin": margin}, algorithm="reward_model")


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"chosen": "a 7", "rejected": "a 8"}, "Set use_chat_template = false"),
        (PAIR | {"chosen": "<think>a</think>7"}, "their reasoning, which `classifier` leaves out"),
        (PAIR | {"chat_template_kwargs": {"mark": 1}}, "which `classifier` does not pass on"),
    ],
)
def test_what_the_classifier_will_not_read_is_named(tmp_path, caplog, row, warning):
    episodes_of(tmp_path, row, algorithm="reward_model")
    assert warning in caplog.text
