import pytest
import torch

from shared.architecture import load_architecture
from shared.config import ModelConfig
from shared.errors import InputError
from shared.models import load_model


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
