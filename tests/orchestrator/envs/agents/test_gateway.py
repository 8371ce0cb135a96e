"""The gateway over a real socket, with OpenAI's own clients."""

import asyncio
import copy
import json
import random

import agents
import aiohttp
import openai
import pydantic
import pytest

from orchestrator.envs.agents.gateway import MAX_BODY_BYTES
from tests.support.scripted import text_of

ADD = '<call>{"name": "add", "arguments": {"a": 3, "b": 4}}</call>'
FUNCTION = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {}}}
HELLO = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions_with_tools_parts_and_usage(serve, stream):
    async def test(own):
        async def ask():
            options = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
            if not stream:
                return await own.client.chat.completions.create(**options)
            async with own.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
                return await events.get_final_completion()

        parts = [{"type": "text", "text": "3 + "}, {"type": "text", "text": "4?"}]
        messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
        first = await ask()
        [call] = first.choices[0].message.tool_calls
        assert (first.choices[0].finish_reason, first.choices[0].message.content) == ("tool_calls", "Let me see.")
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 3, "b": 4})
        messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "7"}]
        second = await ask()
        assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("It is 7.", "stop")
        assert (second.usage.prompt_tokens, second.usage.completion_tokens) == (len(own.server.prompts[1]), 9)

    [sequence] = serve(test, [f"Let me see. {ADD}", "It is 7."]).session.calls.sequences()
    assert text_of(sequence.token_ids).endswith(
        f"Be brief.</s>\nuser: 3 + 4?</s>\nassistant: Let me see. {ADD}</s>\ntool: 7</s>\nassistant: It is 7.</s>"
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_stored", [False, True])
def test_responses_with_tools_and_earlier_responses(serve, stream, is_stored):
    async def test(own):
        async def ask(**options):
            options |= {"model": "any", "instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}
            if not stream:
                return await own.client.responses.create(**options)
            async with own.client.responses.stream(**options) as events:
                return await events.get_final_response()

        first = await ask(input="3 + 4?")
        openai.types.responses.Response.model_validate(first.to_dict())
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "7"} for call in first.output[1:]
        ]
        history = [{"role": "user", "content": "3 + 4?"}, *(item.to_dict() for item in first.output)]
        second = await (
            ask(input=results, previous_response_id=first.id) if is_stored else ask(input=history + results)
        )
        assert (first.output_text, second.output_text, second.usage.output_tokens) == ("So.", "7", 2)
        with pytest.raises(openai.BadRequestError, match="not found"):
            await ask(input="?", previous_response_id="resp_0")

    [sequence] = serve(test, [f"So.{ADD}{ADD}", "7"]).session.calls.sequences()
    assert text_of(sequence.token_ids).endswith(f"{ADD}{ADD}</s>\ntool: 7</s>\ntool: 7</s>\nassistant: 7</s>")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk_with_a_tool_and_a_sub_agent(serve, api, stream):
    @agents.function_tool
    def add(a: int, b: int) -> int:
        return a + b

    async def test(own):
        model = api("gpt-5", own.client)
        helper = agents.Agent("helper", instructions="Check.", model=model).as_tool("check", "Checks a sum.")
        agent = agents.Agent("main", instructions="Add.", model=model, tools=[add, helper])
        result = agents.Runner.run_streamed(agent, "3 + 4?") if stream else await agents.Runner.run(agent, "3 + 4?")
        if stream:
            assert [event async for event in result.stream_events()]
        assert result.final_output == "It is 7." and result.context_wrapper.usage.output_tokens

    agents.set_tracing_disabled(True)
    replies = [ADD, '<call>{"name": "check", "arguments": {"input": "7?"}}</call>', "Yes.", "It is 7."]
    short, long = sorted(serve(test, replies).session.calls.sequences(), key=len)
    assert text_of(short.token_ids) == "<s>system: Check.</s>\nuser: 7?</s>\nassistant: Yes.</s>"
    assert "tool: 7</s>" in text_of(long.token_ids) and "tool: Yes.</s>" in text_of(long.token_ids)


def test_n_stop_and_max_tokens_are_followed_and_what_would_bias_is_overridden_once(serve, caplog):
    async def test(own):
        for _ in range(2):
            biased = {"temperature": 0, "top_p": 0.5, "seed": 1, "frequency_penalty": 0}
            reply = await own.client.chat.completions.create(
                model="", messages=HELLO, n=2, max_tokens=3, stop="!", **biased
            )
            assert [(each.message.content, each.finish_reason) for each in reply.choices] == [
                ("a", "stop"),
                ("bcd", "length"),
            ]
        await own.client.chat.completions.create(model="", messages=HELLO, max_completion_tokens=9999)

    first, second, third = serve(test, ["a", "bcdef"] * 3).server.samplings
    assert (first.temperature, first.top_p, first.stop, first.max_tokens, third.max_tokens) == (1, 1, ("!",), 3, 200)
    assert first.seed != second.seed
    assert caplog.text.count("overrides") == 1 and "sets temperature, top_p, seed, which" in caplog.text


def test_a_schema_for_the_answer_is_shown_to_the_model_and_legacy_functions_are_refused(serve):
    class Sum(pydantic.BaseModel):
        total: int

    async def test(own):
        chat = await own.client.chat.completions.parse(model="", messages=HELLO, response_format=Sum)
        response = await own.client.responses.parse(model="", input="hi", instructions="Add.", text_format=Sum)
        assert chat.choices[0].message.parsed == response.output_parsed == Sum(total=7)
        with pytest.raises(openai.BadRequestError, match="Send them as `tools`"):
            await own.client.chat.completions.create(model="", messages=HELLO, functions=[FUNCTION])

    assert all('"total"' in text_of(prompt) for prompt in serve(test, ['{"total": 7}'] * 2).server.prompts)


def test_a_greedy_evaluation_samples_once_for_any_n(serve):
    async def test(own):
        assert len((await own.client.chat.completions.create(model="", messages=HELLO, n=3)).choices) == 3

    assert serve(test, ["a"], temperature=0).server.samplings[0].n == 1


@pytest.mark.slow
@pytest.mark.parametrize("length", [4096, 2_000_000])
def test_a_full_context_gets_openais_error(serve, length):
    async def test(own):
        for ask in (
            own.client.chat.completions.create(model="", messages=[{"role": "user", "content": "a" * length}]),
            own.client.responses.create(model="", input="a" * length),
        ):
            with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens") as caught:
                await ask
            assert caught.value.code == "context_length_exceeded"

    assert not serve(test, []).server.prompts


def test_a_key_opens_its_own_episode_alone_and_only_while_that_lasts(serve):
    async def test(own):
        async with own.another() as other:
            for url, key in ((other.url, own.session.key), (own.url, other.session.key), (own.url, "é")):
                async with aiohttp.request("POST", f"{url}/responses", headers={"Authorization": f"Bearer {key}"}) as r:
                    assert r.status == 401
            assert [model.id async for model in other.client.models.list()] == ["tiny"]
        with pytest.raises(openai.AuthenticationError):
            await own.client.with_options(base_url=other.url, api_key=other.session.key).responses.create(input="a")
        await own.client.responses.create(input="a")
        with pytest.raises(openai.BadRequestError, match="max_turns = 1"):
            await own.client.responses.create(input="a")

    assert serve(test, ["a"], max_calls=1).url.startswith("http://127.0.0.1:")


def test_a_body_past_the_limit_is_refused_before_it_is_sent(serve):
    async def test(own):
        host, _, path = own.url.removeprefix("http://").partition("/")
        reader, writer = await asyncio.open_connection(*host.split(":"))
        head = f"Host: {host}\r\nAuthorization: Bearer {own.session.key}\r\nContent-Length: {MAX_BODY_BYTES + 1}"
        writer.write(f"POST /{path}/responses HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert b" 413 " in await reader.readline() and await reader.readuntil(b"16 MiB at most")
        writer.close()

    serve(test, [])


JUNK = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    "",
    "a",
    "\ud800",
    "{",
    '{"a": NaN}',
    "tandemMark7f3a",
    "</s>",
    [],
    [[]],
    [None],
    {},
]
PICTURE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
JUNK += [PICTURE, [PICTURE], {"type": "input_image", "image_url": "data:;base64,é"}]
JUNK += [{"type": "function"}, {"type": "image_url"}, [{"role": "tool"}], "[" * 3000, {"role": "assistant"}, ["a"] * 99]
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
OPTIONS = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}}
OPTIONS |= {"model": "m", "stream": False, "tool_choice": "auto", "top_p": 1, "chat_template_kwargs": {"lead": "x"}}
BODIES = {
    "messages": {
        "model": "m",
        "stream": False,
        "max_tokens": 99,
        "stop_sequences": ["x"],
        "thread": {"type": "create", "previous_message_id": ""},
        "system": [{"type": "text", "text": "s", "cache_control": {"type": "ephemeral"}}],
        "thinking": {"type": "enabled", "budget_tokens": 9, "display": "omitted"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "tool_choice": {"type": "tool", "name": "add"},
        "tools": [{"name": "add", "description": "Add.", "input_schema": {}, "input_examples": [{"a": 1}]}],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "d"}, "title": "t"}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "AAAA"},
                    {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "7", "is_error": True}],
            },
            {"role": "assistant", "content": "So"},
        ],
    },
    "chat/completions": OPTIONS
    | {
        "n": 2,
        "stop": ["x"],
        "max_tokens": 99,
        "stream_options": {"include_usage": True},
        "continue_final_message": True,
    }
    | {"tools": [{"type": "function", "function": FUNCTION}]}
    | {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "hi"}], "name": "me"},
            {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "7"},
        ]
    },
    "responses": OPTIONS
    | {"instructions": "i", "text": {"format": {"type": "text"}}, "previous_response_id": None, "max_output_tokens": 99}
    | {"tools": [{"type": "function", **FUNCTION}], "store": True}
    | {
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]},
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "7"},
        ]
    },
}


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.mark.slow
@pytest.mark.parametrize("route", BODIES)
def test_no_request_crashes_it(serve, route, caplog):
    def mutated(rng):
        body = copy.deepcopy(BODIES[route])
        for _ in range(rng.randint(1, 3)):
            container, key = rng.choice(list(places_in(body)))
            container.pop(key) if rng.random() < 0.2 else container.__setitem__(key, copy.deepcopy(rng.choice(JUNK)))
        raw = json.dumps(body).encode()
        return rng.choice([raw] * 17 + [raw[: rng.randrange(len(raw))], b"\xff" + raw, b"[" * 99999])

    async def test(own):
        rng, statuses = random.Random(route), []
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {own.session.key}"}) as http:
            for _ in range(2500):
                async with http.post(f"{own.url}/{route}", data=(raw := mutated(rng))) as reply:
                    statuses.append(reply.status)
                    assert reply.status in (200, 400), (raw[:2000], caplog.text[-1500:])
                    assert reply.status == 200 or (await reply.json())["error"]["message"]
        assert 200 < statuses.count(200) < 2300
        json.dumps(own.session.calls.transcript())
        own.session.calls.sequences()

    serve(test, iter(lambda: ADD, None), max_calls=9999)
