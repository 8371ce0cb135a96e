import json

import pytest
import torch

from inference.stock_vllm import serve_arguments
from shared.config import Config, ModelConfig
from shared.errors import InputError
from shared.modeling.architecture import changed_fields, load_architecture
from shared.modeling.loading import load_model
from shared.rpc.wire import agreed_config


def architecture(folder, **overrides):
    return load_architecture(ModelConfig(name=str(folder), seq_len=64, overrides=overrides))


def test_overrides_reach_nested_aliased_and_null_fields(model_of):
    llama = architecture(model_of("llama"), rope_parameters={"rope_theta": 50.0})
    assert llama.rope_parameters == {"rope_theta": 50.0, "rope_type": "default"}
    assert architecture(model_of("gpt2"), num_hidden_layers=1).n_layer == 1
    assert architecture(model_of("sliding"), sliding_window="None").sliding_window is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_hiden_layers": 1}, "model.overrides.num_hiden_layers.*Did you mean num_hidden_layers"),
        ({"rope_theta": 1.0}, "Did you mean rope_parameters.rope_theta"),
        ({"rope_parameters": {"rope_thta": 1.0}}, "rope_parameters.rope_thta.*Did you mean rope_theta"),
        ({"rope_parameters": {"rope_theta": "big"}}, "rope_parameters.rope_theta: should be like"),
        ({"num_attention_heads": 5}, "LlamaConfig refuses them"),
        ({"num_hidden_layers": "two"}, "(?s)model.overrides.*num_hidden_layers"),
        ({"max_position_embeddings": 32}, "model.seq_len: 64 is more than the 32 positions"),
    ],
)
def test_overrides_are_checked(model_of, overrides, message):
    with pytest.raises(InputError, match=message):
        architecture(model_of("llama"), **overrides)


@pytest.mark.parametrize("overrides", [{"num_hidden_layers": 3}, {"intermediate_size": 64}])
def test_an_override_never_leaves_random_weights(model_of, overrides):
    with pytest.raises(InputError, match="no weights of the right shape"):
        load_model(str(model_of("llama")), architecture(model_of("llama"), **overrides), torch.float32)


def test_what_follows_from_an_override_is_derived_again(model_of):
    assert architecture(model_of("qwen3"), num_hidden_layers=1).layer_types == ["full_attention"]
    assert architecture(model_of("mixed"), num_hidden_layers=1).layer_types == ["sliding_attention"]
    windowed = architecture(model_of("qwen3"), sliding_window=8, use_sliding_window=True, max_window_layers=1)
    assert windowed.layer_types == ["full_attention", "sliding_attention"]
    with pytest.raises(InputError, match="sliding_window: has no effect"):
        architecture(model_of("qwen3"), sliding_window=8)


def test_an_override_beats_the_older_spelling_in_a_published_config(model_of, tmp_path):
    fields = json.loads((model_of("llama") / "config.json").read_text())
    del fields["rope_parameters"]
    older = {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    (tmp_path / "config.json").write_text(json.dumps(fields | older))
    rope = architecture(tmp_path, rope_parameters={"rope_theta": 50.0}).rope_parameters
    assert (rope["rope_theta"], rope["factor"]) == (50, 2)


def test_a_folder_that_is_not_there_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(InputError, match="absent does not exist"):
        load_architecture(ModelConfig(name=str(tmp_path / "absent")))


def test_the_overrides_for_vllm_are_held_to_seq_len_too(model_of):
    with pytest.raises(InputError, match="more than the 32 positions"):
        changed_fields(ModelConfig(name=str(model_of("llama")), seq_len=64, overrides={"max_position_embeddings": 32}))


def test_the_default_seq_len_follows_the_model_in_every_process(model_of):
    config = Config(model={"name": str(model_of("llama"))})
    agreed = agreed_config(config)
    load_architecture(config.model)
    assert config.model.seq_len == 1024
    assert agreed_config(config) == agreed == agreed_config(Config.model_validate_json(config.for_child()))
    assert "--max-model-len=1024" in serve_arguments(
        Config(model={"name": config.model.name}), None, is_colocated=False
    )
