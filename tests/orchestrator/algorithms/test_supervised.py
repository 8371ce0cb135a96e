"""Supervised runs on the one loop, held to a plain transformers loop."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from shared.config.adapters import with_adapters_merged
from shared.errors import InputError
from tandem.audit import audit
from tests.support.models import EOS, load_reference, make_tokenizer
from tests.support.threads import orchestrate_here, trainer_thread


def sft(project, flags=""):
    with trainer_thread(config := project.config(f"--supervised {flags}")):
        orchestrate_here(config)
    return config


def plain_loss(model, rows):
    """Padded, with labels, as any transformers script has it."""
    tokenizer, inputs, labels = make_tokenizer(), [], []
    for row in rows:
        messages = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer.encode(str(row["answer"]), add_special_tokens=False), EOS]
        inputs.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([-100] * len(prompt) + answer))
    pad = torch.nn.utils.rnn.pad_sequence
    return model(input_ids=pad(inputs, True), labels=pad(labels, True, -100)).loss


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_losses_and_weights_are_those_of_a_plain_loop(project):
    config = sft(project)

    model, rows = load_reference(config.model.name), rows_in(project.folder / "train.jsonl")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    held_out = {0: plain_loss(model, rows_in(project.folder / "test.jsonl")).item()}
    for step in project.steps():
        loss = plain_loss(model, [rows[row["problem_id"]] for row in project.rollouts() if row["step"] == step["step"]])
        assert step["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert step["rollouts/trained"] == 4
        assert not [key for key in step if "reward" in key or "staleness" in key or "gap" in key]
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        held_out[step["step"]] = plain_loss(model, rows_in(project.folder / "test.jsonl")).item()

    found = {line["step"]: line["eval/letters/loss"] for line in rows_in(project.run.metrics) if "time/eval" in line}
    assert found == pytest.approx({step: held_out[step] for step in (0, 2, 4)}, abs=1e-4)
    trained = load_reference(project.run.weights_at(4)).state_dict()
    torch.testing.assert_close(trained, model.state_dict(), atol=2e-4, rtol=0)


def test_a_shared_system_prompt_is_computed_once(project):
    project.configure(system_prompt="abcdefgh" * 5)
    sft(project, "--max-steps 1 --groups-per-step 40")
    assert project.steps()[0]["tokens/computed"] < 42 + 40 * 7


@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one_and_trains_each_row_once(project):
    flags = "--epochs 1 --max-steps 100 --groups-per-step 6 --trainer.optim.decay linear"
    sft(project, flags)
    unbroken = load_file(project.run.weights_at(7) / "model.safetensors")
    sft(project, f"{flags} --ckpt.resume-step 2")

    assert sorted(row["problem_id"] for row in project.rollouts("trained")) == list(range(40))
    torch.testing.assert_close(load_file(project.run.weights_at(7) / "model.safetensors"), unbroken, atol=1e-4, rtol=0)
    assert not audit(project.run.root).breaches


@pytest.mark.slow
@pytest.mark.parametrize("merge", ["true", "false"])
def test_an_adapter_is_a_model_to_go_on_from(project, merge, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    base = sft(project, f"--model.lora.merge {merge} --trainer.optim.lr 1e-2").model.name
    config = with_adapters_merged(project.config(f"--model.name {project.run.weights_at(4)}"))

    rows = rows_in(project.folder / "test.jsonl")
    wanted = plain_loss(PeftModel.from_pretrained(load_reference(base), project.run.weights_at(4)), rows).item()
    assert plain_loss(load_reference(config.model.name), rows).item() == pytest.approx(wanted, abs=1e-5)
    assert abs(plain_loss(load_reference(base), rows).item() - wanted) > 0.01


def test_an_adapter_whose_base_is_gone_says_so(project, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text('{"base_model_name_or_path": "/gone"}')
    (tmp_path / "adapter/adapter_model.safetensors").touch()
    with pytest.raises(InputError, match="name: cannot find /gone"):
        with_adapters_merged(project.config(f"--model.name {tmp_path / 'adapter'}"))


def test_keys_of_rl_are_named_and_left_out(project, caplog):
    config = project.config("--supervised --trainer.loss.kl-weight 1")
    assert "sampling, buffer.max_staleness, env.0.reward, eval.env.0.reward, group_size, trainer.loss" in caplog.text
    assert (config.group_size, config.trainer.loss.kl_weight, config.env[0].reward) == (1, 0, [])
    caplog.clear()
    assert type(config).model_validate_json(config.for_child()) == config
    assert not caplog.text


@pytest.mark.slow
def test_sft_starts_no_server_and_rl_goes_on_from_its_adapter(project, command):
    run = command("sft", "--model.lora").succeeds()
    assert "step 4/4  loss" in run.output and "eval at step 4: letters loss" in run.output
    assert not project.run.log("inference").exists()
    assert "eval/letters/loss" in project.run.report.read_text()
    assert "0\n  | :[[0</s>]]" in command("tandem", args=["check", *project.args("--supervised")]).succeeds().output

    command("rl", f"--model.name {project.run.weights_at(4)} --output-dir second --max-steps 1").succeeds()
    assert "step_4/merged" in (project.folder / "second/config.toml").read_text()
