"""A call that waits for the model longer than its client waits for a byte, in each API with its own client."""

import asyncio

import aiohttp
import anthropic
import openai
import pytest

from orchestrator.servers.engine import RequestRefused
from tests.orchestrator.envs.agents.test_gateway import HELLO

READ_SECONDS = 2


async def chat_completions(own, stream):
    api = own.client.with_options(timeout=READ_SECONDS).chat.completions
    if not stream:
        return (await api.create(model="any", messages=HELLO)).choices[0].message.content
    async with api.stream(model="any", messages=HELLO) as events:
        return (await events.get_final_completion()).choices[0].message.content


async def responses(own, stream):
    api = own.client.with_options(timeout=READ_SECONDS).responses
    if not stream:
        return (await api.create(model="any", input="hi")).output_text
    async with api.stream(model="any", input="hi") as events:
        return (await events.get_final_response()).output_text


async def messages(own, stream):
    api = own.anthropic.with_options(timeout=READ_SECONDS).messages
    if not stream:
        return (await api.create(model="any", max_tokens=9, messages=HELLO)).content[0].text
    async with api.stream(model="any", max_tokens=9, messages=HELLO) as events:
        return await events.get_final_text()


def outcomes(serve, refusal=None):
    """By API, and by whether it streams."""

    async def test(own):
        async def slowly(*args):
            await asyncio.sleep(READ_SECONDS + 0.5)
            if refusal:
                raise RequestRefused(refusal)
            return await generate(*args)

        for ask, stream in ways:  # a client's first reply builds its models, which would hold up the gateway's pings
            assert await ask(own, stream) == "7"
        generate, own.server.generate = own.server.generate, slowly
        found.extend(await asyncio.gather(*(ask(own, stream) for ask, stream in ways), return_exceptions=True))

    ways, found = [(ask, stream) for ask in (chat_completions, responses, messages) for stream in (False, True)], []
    serve(test, ["7"] * 2 * len(ways))
    return dict(zip(ways, found, strict=True))


@pytest.mark.slow
def test_every_client_is_kept_waiting_for_its_reply(serve):
    assert list(outcomes(serve).values()) == ["7"] * 6


def test_an_error_after_the_headers_reaches_every_client_as_an_error(serve):
    for (ask, stream), error in outcomes(serve, "No room.").items():
        library = anthropic if ask is messages else openai
        assert isinstance(error, library.APIError) and not isinstance(error, library.APITimeoutError), (ask, error)
        assert "No room." in str(error) if stream else isinstance(error, library.APIConnectionError)


@pytest.mark.parametrize("said", [{}, {"X-Stainless-Read-Timeout": "None"}, {"X-Stainless-Read-Timeout": "nan"}])
def test_a_client_that_does_not_say_how_long_it_waits_gets_pings(serve, monkeypatch, said):
    async def test(own):
        async def once_pinged(*args):
            await pinged.wait()
            return await generate(*args)

        generate, own.server.generate, pinged = own.server.generate, once_pinged, asyncio.Event()
        options = {"json": {"messages": HELLO, "stream": True}, "headers": {"x-api-key": own.session.key} | said}
        async with aiohttp.request("POST", f"{own.url}/messages", **options) as reply:
            assert await reply.content.readuntil(b"\n\n") == b'event: ping\ndata: {"type":"ping"}\n\n'
            pinged.set()
            assert (await reply.read()).endswith(b'event: message_stop\ndata: {"type":"message_stop"}\n\n')

    monkeypatch.setattr("orchestrator.envs.agents.gateway.QUIET_SECONDS", 0.05)
    serve(test, ["7"])
