"""What `tandem eval --weights` checks before it starts a server."""

import asyncio
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from transformers import AutoConfig

from shared.errors import InputError
from tandem.evaluate import evaluate
from tandem.saved_models import check_weights
from tests.support.models import ARCHITECTURES, make_model, make_multimodal_model
from tests.support.project import ImageProject


def write_adapter(folder, config='{"r": 2}'):
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(config)
    save_file({"a": np.ones(64)}, folder / "adapter_model.safetensors")
    return folder


def refuses(project, weights, message):
    with pytest.raises(InputError, match=f"--weights: .*{message}"):
        asyncio.run(evaluate(project.config(), weights))


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("llama", {"num_hidden_layers": 3}, "num_hidden_layers = 3, but the config's model has 2"),
        ("llama", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("llama", {"rope_theta": 50.0}, "rope_theta = 50.0"),
        ("qwen3", {}, "model_type = 'qwen3'"),
    ],
)
def test_another_architecture_is_refused(project, tmp_path, kind, fields, message):
    refuses(project, make_model(tmp_path / "other", kind, **fields), f"{message}.* --model.name")


def test_another_denoiser_is_refused(tmp_path, pipeline_of):
    project, other = (
        ImageProject(tmp_path, pipeline_of("ddpm")),
        shutil.copytree(pipeline_of("ddpm"), tmp_path / "other"),
    )
    check_weights(project.config(), other)
    changed = shutil.copytree(other, tmp_path / "changed")
    path = changed / "unet" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"act_fn": "relu"}))
    refuses(project, changed, "act_fn = 'relu'")


def test_weights_with_no_config_get_a_warning(project, tmp_path, caplog):
    (make_model(tmp_path / "bare") / "config.json").unlink()
    check_weights(project.config(), tmp_path / "bare")
    assert "has no config.json" in caplog.text


def test_fields_that_leave_the_logits_alone_and_overrides_are_not_refused(project, tmp_path, caplog):
    other = make_model(tmp_path / "other", use_cache=False, pad_token_id=0, attention_dropout=0.1, own_note="x")
    check_weights(project.config(), other)
    assert not caplog.messages
    check_weights(project.config("--model.overrides.rms_norm_eps 0.1"), other)
    assert "the config's model has 0.1, by model.overrides" in caplog.text


@pytest.mark.parametrize("kind", [*ARCHITECTURES, "sees", "its language model"])
def test_a_model_fits_its_own_config_saved_again(project, tmp_path, model_of, caplog, kind):
    base = model_of(kind) if kind in ARCHITECTURES else make_multimodal_model(tmp_path / "base")
    config, saved = AutoConfig.from_pretrained(base, dtype="bfloat16"), shutil.copytree(base, tmp_path / "saved")
    (config.get_text_config() if kind == "its language model" else config).save_pretrained(saved)
    check_weights(project.config(f"--model.name {base}"), saved)
    assert "--weights" not in caplog.text


def test_damaged_and_missing_files_are_named(project, tmp_path):
    model, adapter = make_model(tmp_path / "model"), write_adapter(tmp_path / "adapter")
    (model / "config.json").write_text('{"model_type": "llama", "hidden_size": "x"}')
    refuses(project, model, "hidden_size")
    (index := model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-2.safetensors"}}')
    refuses(project, model, "model-2.safetensors is damaged or incomplete")
    index.unlink()
    (model / "config.json").write_text("{")
    refuses(project, model, "not a valid JSON file")
    for path in (model / "model.safetensors", adapter / "adapter_model.safetensors"):
        path.write_bytes(path.read_bytes()[:-9])
        refuses(project, path.parent, f"{path.name} is damaged or incomplete")
    path.unlink()
    refuses(project, adapter, "holds no adapter_model.safetensors")
    refuses(project, tmp_path / "absent", "holds no model, adapter or checkpoint")


@pytest.mark.parametrize(("text", "message"), [("{", "is no JSON object"), ("{}", "no rank"), ('{"r": 0}', "no rank")])
def test_a_damaged_adapter_config_is_named(project, tmp_path, text, message):
    refuses(project, write_adapter(tmp_path / "adapter", text), message)


@pytest.mark.parametrize(("text", "warns"), [("[model", True), ('model = "x"', False)])
def test_a_damaged_config_beside_whole_weights_does_not_stop_them(project, caplog, text, warns):
    weights = write_adapter(project.run.weights_at(2))
    project.run.identity.write_text("{}")
    project.run.config.write_text(text)
    check_weights(project.config(), weights)
    assert ("config.toml is not valid TOML" in caplog.text) == warns
