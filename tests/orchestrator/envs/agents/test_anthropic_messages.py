"""The Messages API over a real socket, with Anthropic's own client."""

import aiohttp
import anthropic
import numpy as np
import pydantic
import pytest

from orchestrator.envs.agents.gateway import MAX_BODY_BYTES
from orchestrator.rollouts.generation import Completion
from orchestrator.servers.engine import ServerError
from tests.orchestrator.envs.agents.test_gateway import ADD, FUNCTION, HELLO
from tests.orchestrator.envs.agents.test_gateway_formats import prompts_of
from tests.support.families import ANSWER, THOUGHT, family_of
from tests.support.families import TOOLS as WEATHER
from tests.support.scripted import play, text_of

CACHED = {"cache_control": {"type": "ephemeral"}}
BASICS = {"model": "any", "max_tokens": 999}


def as_anthropics(function):
    return {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}


TOOLS = [as_anthropics(FUNCTION)]


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(call, content, **more):
    return {"type": "tool_result", "tool_use_id": call.id, "content": content, **more}


async def ask(api, messages, stream=False, **options):
    """The reply, which has to fit the client's own types."""
    options = BASICS | {"messages": messages} | options
    if stream:
        async with api.stream(**options) as events:
            reply = await events.get_final_message()
    else:
        reply = await api.create(**options)
    anthropic.types.Message.model_validate(reply.to_dict())
    return reply


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_beta", [False, True])
def test_tools_blocks_and_usage(serve, stream, is_beta):
    async def test(own):
        api = own.anthropic.beta.messages if is_beta else own.anthropic.messages
        options = {"system": [text("Add."), text("Be brief.") | CACHED], "tools": [TOOLS[0] | CACHED]}
        messages = [user(text("3 + 4?") | CACHED), {"role": "user", "content": "Twice."}]
        first = await ask(api, messages, stream, **options, metadata={"user_id": "me"})
        words, one, two = first.content
        assert (first.stop_reason, words.text, one.name, one.input) == ("tool_use", "So.", "add", {"a": 3, "b": 4})
        assert one.id != two.id

        results = [result(one, [text("7"), text("exactly")]), result(two, "no more", is_error=True)]
        messages = [user(text("3 + 4?")), messages[1], {"role": "assistant", "content": first.content}]
        messages.append(user(*results, text("Go on.") | CACHED))
        counted = await api.count_tokens(model="any", messages=messages, **options)
        second = await ask(api, messages, stream, **options)
        assert ([each.text for each in second.content], second.stop_reason) == (["It is 7."], "end_turn")
        assert counted.input_tokens == second.usage.input_tokens == len(own.server.prompts[1])
        assert second.usage.output_tokens == 9

    [sequence] = serve(test, [f"So.{ADD}{ADD}", "It is 7."], max_calls=2).session.calls.sequences()
    assert text_of(sequence.token_ids).endswith(
        f"system: Add.\n\nBe brief.</s>\nuser: 3 + 4?\nTwice.</s>\nassistant: So.{ADD}{ADD}</s>\n"
        "tool: 7\nexactly</s>\ntool: Error: no more</s>\nuser: Go on.</s>\nassistant: It is 7.</s>"
    )
    assert text_of(sequence.token_ids[sequence.positions]) == f"So.{ADD}{ADD}</s>It is 7.</s>"


def test_the_model_sees_the_same_prompt_as_through_chat_completions(serve):
    async def test(own):
        call = {"id": "call00000", "name": "weather"}
        theirs = [
            *HELLO,
            {"role": "assistant", "content": [text("So."), {"type": "tool_use", **call, "input": {"days": 2}}]},
            user({"type": "tool_result", "tool_use_id": call["id"], "content": "Rain."}),
        ]
        await ask(own.anthropic.messages, theirs, system="Rule.", tools=[as_anthropics(WEATHER[0]["function"])])
        made = {"id": call["id"], "type": "function", "function": {"name": "weather", "arguments": '{"days": 2}'}}
        messages = [{"role": "system", "content": "Rule."}, *HELLO]
        messages += [{"role": "assistant", "content": "So.", "tool_calls": [made]}]
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": "Rain."}]
        await own.client.chat.completions.create(model="any", messages=messages, tools=WEATHER[:1])

    first, second = prompts_of(serve(test, ["7", "7"], template="qwen3"))
    assert first == second and "Rain." in first


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_own_tool_runner_makes_one_sequence(serve, stream):
    @anthropic.beta_async_tool
    async def add(a: int, b: int) -> str:
        """Add."""
        return str(a + b)

    async def test(own):
        options = {"system": "Add.", "messages": HELLO}
        runner = own.anthropic.beta.messages.tool_runner(**BASICS, **options, tools=[add], stream=stream)
        assert (await runner.until_done()).content[0].text == "It is 7."

    [sequence] = serve(test, [ADD, ADD, "It is 7."]).session.calls.sequences()
    assert text_of(sequence.token_ids).count(f"{ADD}</s>\ntool: 7</s>") == 2


def test_a_thread_goes_on_from_its_own_reply_and_one_that_is_lost_is_sent_again(serve):
    async def test(own):
        thread = own.anthropic.beta.messages.thread(**BASICS, system="Rule.", messages=HELLO)
        await thread.send()
        await thread.send(*HELLO)
        own.session.stored.clear()
        await thread.send(*HELLO)

    own = serve(test, "abc")
    [sequence] = own.session.calls.sequences()
    turns = "".join(f"\nuser: hi</s>\nassistant: {each}</s>" for each in "abc")
    assert text_of(sequence.token_ids) == f"<s>system: Rule.</s>{turns}" and own.session.num_requests == 4


@pytest.mark.parametrize(
    ("thinking", "shown", "stream"),
    [
        ({"type": "enabled", "budget_tokens": 1024}, [THOUGHT], False),
        ({"type": "adaptive"}, [THOUGHT], True),
        ({"type": "adaptive", "display": "omitted"}, [""], True),
        (anthropic.omit, [], False),
    ],
)
def test_the_call_after_thinking_extends_its_tokens(serve, thinking, shown, stream):
    async def test(own):
        options = {"thinking": thinking, "tools": [as_anthropics(WEATHER[0]["function"])]}
        first = await ask(own.anthropic.messages, HELLO, stream, **options)
        *thoughts, use = first.content
        assert [each.thinking for each in thoughts] == shown and all(each.signature for each in thoughts)
        later = [*HELLO, {"role": "assistant", "content": first.content}, user(result(use, "Rain."))]
        assert (await ask(own.anthropic.messages, later, stream, **options)).content[-1].text == ANSWER

    call, thought = family_of("qwen3_5_think").call, f"{THOUGHT}\n</think>\n\n"
    own = serve(test, [thought + call, thought + ANSWER], template="qwen3_5_think")
    [sequence] = own.session.calls.sequences()
    trained = own.server.tokenizer.decode(sequence.token_ids[sequence.positions])
    assert trained == f"{thought}{call}<|im_end|>{thought}{ANSWER}<|im_end|>"


def test_a_signature_says_which_thinking_is_meant_even_in_a_rewritten_history(serve):
    async def test(own):
        hidden = {"thinking": {"type": "adaptive", "display": "omitted"}}
        replies = [await ask(own.anthropic.messages, HELLO, **hidden) for _ in range(2)]
        for start in (HELLO, [user(text("A summary."))]):
            later = [*start, {"role": "assistant", "content": replies[1].content}, *HELLO]
            await ask(own.anthropic.messages, later, **hidden)

    own = serve(test, ["first\n</think>\n\n7", "second\n</think>\n\n7", "</think>", "</think>"], template="qwen3_8")
    assert all("second\n</think>" in each for each in prompts_of(own)[2:]) and len(own.session.calls.sequences()) == 3


def test_thinking_and_effort_go_to_the_template(serve):
    async def test(own):
        await ask(own.anthropic.messages, HELLO, thinking={"type": "disabled"})
        await ask(own.anthropic.messages, HELLO, thinking={"type": "adaptive"}, output_config={"effort": "high"})

    assert ["</think>" in each for each in prompts_of(serve(test, ["7", "7"], template="qwen3"))] == [True, False]
    assert ["Reasoning: high" in each for each in prompts_of(serve(test, ["7", "7"], template="gptoss"))] == [0, 1]


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_prefill_is_continued_and_not_trained_and_the_next_call_extends_both(serve, is_joined):
    async def test(own):
        prefill = {"role": "assistant", "content": "It is"}
        words, use = (await ask(own.anthropic.messages, [*HELLO, prefill], tools=TOOLS)).content
        assert words.text == " so."
        back = [text("It is so."), use] if is_joined else [words, use]
        later = [*HELLO, *[prefill] * (not is_joined), {"role": "assistant", "content": back}, user(result(use, "7"))]
        await ask(own.anthropic.messages, [*later, {"role": "assistant", "content": "Thus"}], tools=TOOLS)

    [sequence] = serve(test, [f" so.{ADD}", " 7"]).session.calls.sequences()
    assert text_of(sequence.token_ids).endswith(f"assistant: It is so.{ADD}</s>\ntool: 7</s>\nassistant: Thus 7</s>")
    assert text_of(sequence.token_ids[sequence.positions]) == f" so.{ADD}</s> 7</s>"


@pytest.mark.parametrize("stream", [False, True])
def test_the_reason_for_stopping(serve, stream):
    async def test(own):
        async def until_a_stop(prompt, sampling):
            assert sampling.stop == ("END", "\n\n")
            ids = np.int32(own.server.tokenizer.encode("ab\n\n", add_special_tokens=False))
            return [Completion("ab", ids, np.zeros(len(ids), np.float32), "stop", None)]

        cut = await ask(own.anthropic.messages, HELLO, stream, max_tokens=3)
        empty = await ask(own.anthropic.messages, HELLO, stream, stop_sequences=["END"])
        own.server.generate = until_a_stop
        stopped = await ask(own.anthropic.messages, HELLO, stream, stop_sequences=["END", "\n\n"])
        assert [(each.content[0].text, each.stop_reason, each.stop_sequence) for each in (cut, empty, stopped)] == [
            ("abc", "max_tokens", None),
            ("", "end_turn", None),
            ("ab", "stop_sequence", "\n\n"),
        ]

    serve(test, ["abcdef", ""])


def test_what_cannot_be_forced_is_asked_for_and_named_in_the_log(serve, caplog):
    class Sum(pydantic.BaseModel):
        total: int

    async def test(own):
        async def num_calls(**choice):
            reply = await ask(own.anthropic.messages, HELLO, tools=TOOLS, tool_choice=choice)
            return sum(each.type == "tool_use" for each in reply.content)

        assert [await num_calls(type="auto", disable_parallel_tool_use=True), await num_calls(type="none")] == [1, 0]
        assert "overrides" not in caplog.text
        assert [await num_calls(type="any"), await num_calls(type="tool", name="add")] == [2, 2]
        options = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "extra_body": {"top_k": 5}}
        parsed = await own.anthropic.messages.parse(**BASICS, **options, messages=HELLO, output_format=Sum)
        assert parsed.parsed_output == Sum(total=7)

    prompts = list(map(text_of, serve(test, [ADD * 2] * 4 + ['```json\n{"total": 7}\n```']).server.prompts))
    assert "Call one of the tools" in prompts[2] and "Call the tool add" in prompts[3] and '"total"' in prompts[4]
    assert "sets tool_choice, " in caplog.text and "top_k, output_config.format, thinking.budget_tokens" in caplog.text


def test_what_is_meant_for_anthropics_server_does_not_split_the_sequence(serve):
    async def test(own):
        messages = list(HELLO)
        for number in range(2):
            system = [text(f"x-anthropic-billing-header: cch={number};"), text("Rule.")]
            edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
            options = {"system": system, "context_management": edits, "betas": ["any"], "mcp_servers": []}
            reply = await ask(own.anthropic.beta.messages, messages, **options)
            messages += [{"role": "assistant", "content": reply.content}, *HELLO]

    [sequence] = serve(test, ["a", "b"]).session.calls.sequences()
    assert text_of(sequence.token_ids).startswith("<s>system: Rule.</s>")


def test_what_cannot_be_honoured_is_refused_by_name(serve):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "add", "input": {}}]}
    refused = {
        "`container`": {"container": "c"},
        "`mcp_servers`": {"mcp_servers": [{"type": "url", "name": "m"}]},
        "compact_20260112": {"context_management": {"edits": [{"type": "compact_20260112"}]}},
        "task_budget": {"output_config": {"task_budget": {"total": 9}}},
        "between_tools": {"thinking": {"type": "between_tools"}},
        "max_tokens": {"max_tokens": 0},
        "web_search_20250305": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        "`defer_loading`": {"tools": [TOOLS[0] | {"defer_loading": True}]},
        "document": {"messages": [user(pdf)]},
        "search_result": {"messages": [user({"type": "search_result"})]},
        "redacted_thinking": {"messages": [{"role": "assistant", "content": [{"type": "redacted_thinking"}]}]},
        "running": {"messages": [*HELLO, use, user({"type": "tool_result", "tool_use_id": "1", "status": "running"})]},
        "must end with text": {"messages": [*HELLO, use]},
    }

    async def test(own):
        for name, fields in refused.items():
            with pytest.raises(anthropic.BadRequestError, match=name):
                await own.anthropic.messages.create(**BASICS, messages=HELLO, extra_body=fields)

    assert not serve(test, []).server.prompts


def test_errors_have_anthropics_shape_and_are_not_tried_again(serve):
    async def test(own):
        async def error_of(call):
            with pytest.raises(anthropic.APIStatusError) as caught:
                await call
            assert caught.value.response.request.headers["x-stainless-retry-count"] == "0"
            assert caught.value.body["type"] == "error"
            return caught.value.status_code, *caught.value.body["error"].values()

        async def lost(*args):
            raise ServerError("gone")

        client, own.server.generate = own.anthropic.with_options(max_retries=2), lost
        too_long = await error_of(ask(client.messages, [user(text("a" * 5000))]))
        assert too_long == (400, "invalid_request_error", "prompt is too long: 5020 tokens > 4095 maximum")
        for expected, call in {
            (401, "authentication_error"): ask(client.with_options(api_key="other").messages, HELLO),
            (404, "not_found_error"): client.messages.batches.list(),
            (413, "request_too_large"): ask(client.messages, [user(text("a" * MAX_BODY_BYTES))]),
            (409, "conflict_error"): ask(client.messages, HELLO),
        }.items():
            assert (await error_of(call))[:2] == expected
        assert "max_turns = 2" in (await error_of(ask(client.messages, HELLO)))[2]

    serve(test, [], max_calls=2)


def test_either_header_may_hold_the_key_and_either_client_finds_the_model(serve):
    async def test(own):
        key = own.session.key
        for status, headers in (
            (200, {"x-api-key": key}),
            (200, {"x-api-key": key, "Authorization": "Bearer another"}),
            (200, {"x-api-key": "another", "Authorization": f"Bearer {key}"}),
            (401, {"x-api-key": key[:-1]}),
            (401, {}),
        ):
            async with aiohttp.request("POST", f"{own.url}/messages", json={"messages": HELLO}, headers=headers) as r:
                assert r.status == status
        [card] = [each async for each in own.anthropic.models.list()]
        assert anthropic.types.ModelInfo.model_validate(card.to_dict()).max_input_tokens == 4095
        assert (await own.anthropic.models.retrieve("any")).id == (await own.client.models.retrieve("a/b")).id == "tiny"

    serve(test, ["a"] * 3)


@pytest.mark.slow
def test_an_agents_client_reaches_its_own_episode_whatever_keys_the_user_has(tmp_path, monkeypatch):
    for name in ("API_KEY", "AUTH_TOKEN", "BASE_URL"):
        monkeypatch.setenv(f"ANTHROPIC_{name}", "the user's own")
    code = """
import os, anthropic
too_early = anthropic.Anthropic()

def ask(client):
    reply = client.messages.create(model="any", max_tokens=9, messages=[{"role": "user", "content": "hi"}])
    return reply.content[0].text

def run(base_url, api_key):
    assert "the user's own" not in os.environ.values()
    try:
        ask(too_early)
    except anthropic.AuthenticationError as error:
        assert "not when its file is imported" in str(error)
        return ask(anthropic.Anthropic()) + ask(anthropic.Anthropic(base_url=base_url, api_key=api_key))
"""
    env = {"agent": "code.py:run", "reward": "exact_match", "pass_env": ["ANTHROPIC_*"]}
    [rollout] = play(tmp_path, env, ["a", "b"], code=code)
    assert (rollout.payload.completion, rollout.failure) == ("ab", None)
