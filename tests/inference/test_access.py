import pytest

from inference.access import require_key_beyond_loopback
from shared.config import InferenceConfig
from shared.errors import InputError


@pytest.mark.parametrize(
    "settings",
    [
        {"host": "0.0.0.0"},
        {"host": "::"},
        {"host": ""},
        {"vllm_args": ["--seed", "1", "--host", "0.0.0.0"]},
        {"vllm_args": ["--host=0.0.0.0"]},
    ],
)
def test_beyond_loopback_a_server_needs_a_key(settings, monkeypatch):
    monkeypatch.setenv("TANDEM_API_KEY", "")
    require_key_beyond_loopback(InferenceConfig(vllm_args=["--hf-overrides={}"]))
    with pytest.raises(InputError, match=f"inference.{next(iter(settings))}: .*TANDEM_API_KEY"):
        require_key_beyond_loopback(InferenceConfig(**settings))
    monkeypatch.setenv("TANDEM_API_KEY", "sesame")
    require_key_beyond_loopback(InferenceConfig(**settings))


def test_the_command_refuses_before_it_listens(command):
    """With no model, it could not come to listen even if it did not refuse."""
    inference = command("inference", "--inference.host 0.0.0.0 --model.name /no/model", {"TANDEM_API_KEY": ""})
    assert inference.wait() == 2 and "Set TANDEM_API_KEY" in inference.output
