import asyncio

import aiohttp
import pytest

from inference.listening import require_key_beyond_loopback
from orchestrator.clients import connect_servers
from shared.config import InferenceConfig
from shared.errors import InputError
from shared.runtime.teardown import Teardown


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


@pytest.mark.slow
def test_the_command_refuses_before_it_listens(command):
    """With no model, it could not come to listen even if it did not refuse."""
    inference = command("inference", "--inference.host 0.0.0.0 --model.name /no/model", {"TANDEM_API_KEY": ""})
    assert inference.wait() == 2 and "Set TANDEM_API_KEY" in inference.output


@pytest.mark.slow
def test_a_runs_own_server_has_a_key_though_the_user_set_none(project, monkeypatch):
    async def main():
        async with Teardown() as teardown, aiohttp.ClientSession() as stranger:
            [server] = (await connect_servers(project.config(), teardown)).servers
            async with stranger.post(f"{server.url}/pause?mode=keep") as reply:
                return reply.status, await server.engine.is_paused()

    monkeypatch.delenv("TANDEM_API_KEY", raising=False)
    assert asyncio.run(main()) == (401, False)
