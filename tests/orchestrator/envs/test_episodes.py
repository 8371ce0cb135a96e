import json

import numpy as np
import pytest

from shared.errors import InputError
from tests.support.scripted import CHAT, WITHOUT_TOOLS, play, sequence_of, text_of

GAME = """
import os, time
class Game:
    def reset(self, answer, seed):
        self.answer = answer
        return "guess"
    {kind} step(self, reply):
        if reply.startswith("do "):
            return eval(reply[3:])
        return (None, 1) if reply.endswith(self.answer) else ("no</s>", -0.25)
def turns(messages, num_turns, completion):
    assert [each["role"] for each in messages] == ["user", "assistant"] * num_turns
    assert completion == messages[-1]["content"]
    return 0
"""
TOOLS = '''
import asyncio, time
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b
async def fail(why: str):
    raise KeyError(why)
def hang():
    time.sleep(99)
'''
WITH_TOOLS = {"tools": ["code.py:add", "code.py:fail", "code.py:hang"], "reward": "exact_match", "turn_timeout": 1}


def play_game(tmp_path, replies, kind="def", env=(), **options):
    env = {"environment": "code.py:Game", "reward": "code.py:turns"} | dict(env)
    return play(tmp_path, env, replies, code=GAME.format(kind=kind), row={"answer": "7"}, **options)


def trained_text(rollout):
    [sample] = rollout.payload.to_samples(np.ones(rollout.size))
    assert (sample.logprobs < 0).all()
    return text_of(sample.tokens[sample.positions])


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_earlier_reasoning_keeps_its_ids_and_the_environments_tokens_carry_no_loss(tmp_path, kind):
    [rollout] = play_game(tmp_path, ["<think>hm</think>3", "<think>so</think>7"], kind)
    assert text_of(sequence_of(rollout).token_ids) == (
        "<s>user: guess</s>\nassistant: <think>hm</think>3</s>\nuser: no</s></s>\nassistant: <think>so</think>7</s>"
    )
    assert trained_text(rollout) == "<think>hm</think>3</s><think>so</think>7</s>"
    assert (rollout.reward, rollout.num_turns, rollout.finish_reason) == (0.75, 2, "stop")


@pytest.mark.parametrize(
    ("options", "num_turns", "finish_reason"),
    [({"env": {"max_turns": 3}}, 3, "max_turns"), ({"seq_len": 70}, 2, "length"), ({"max_tokens": 2}, 1, "length")],
)
def test_turns_and_length_are_capped(tmp_path, options, num_turns, finish_reason):
    [rollout] = play_game(tmp_path, ["111"] * 9, **options)
    assert (rollout.num_turns, rollout.finish_reason, rollout.reward) == (num_turns, finish_reason, -0.25 * num_turns)
    assert len(sequence_of(rollout).token_ids) <= options.get("seq_len", 2000)
    assert sequence_of(rollout).positions[-1] == len(sequence_of(rollout)) - 1


def test_an_episode_that_goes_wrong_fails_alone(tmp_path):
    replies = ["do 1 / 0", "do 'bare'", "do None, None", "do time.sleep(99)", "7"]
    rollouts = play_game(tmp_path, replies, n=5, env={"turn_timeout": 1, "max_concurrent_calls": 1})
    assert {each.failure or each.reward for each in rollouts} == {
        "`step` raised ZeroDivisionError: division by zero",
        "`step` returned 'bare', not (the next message or None, a reward)",
        "`step` returned None as its reward",
        "`step` took more than 1 s",
        1,
    }


def test_a_class_without_the_two_methods_or_their_columns_is_refused(tmp_path):
    with pytest.raises(InputError, match="should be a class with the methods"):
        play_game(tmp_path, [], env={"environment": "code.py:turns"})
    with pytest.raises(InputError, match="row 1 has no column 'solution', which `reset` takes"):
        play_game(tmp_path, [], env={"answer_column": "solution"})


def test_tools_are_shown_called_and_answered_in_the_templates_own_format(tmp_path):
    first = f"<think>{call('hang')}</think>{call('add', a='3', b=4)}\n{call('add', a=1)}"
    [rollout] = play(tmp_path, WITH_TOOLS, [first, "7"], code=TOOLS)
    schema = json.loads(rollout.payload.prompt.removeprefix("<s>tools: ").partition("</s>")[0])[0]["function"]
    assert (schema["name"], schema["description"], schema["parameters"]["required"]) == (
        "add",
        "Add two numbers.",
        ["a"],
    )
    assert text_of(sequence_of(rollout).completion_ids) == f"{first}</s>\ntool: 7</s>\ntool: 2</s>\nassistant: 7</s>"
    assert trained_text(rollout) == f"{first}</s>7</s>" and rollout.reward == 1


@pytest.mark.slow
def test_what_goes_wrong_in_a_call_goes_back_to_the_model(tmp_path):
    replies = [call("fail", why="x"), call("add", a="one"), call("sub"), "<call>{oops", call("hang"), "7"]
    [rollout] = play(tmp_path, WITH_TOOLS, replies, code=TOOLS, seq_len=2048)
    results = [
        line.removeprefix("tool: Error: ") for line in rollout.payload.completion.split("\n") if "tool: " in line
    ]
    starts = ["fail raised KeyError: 'x'", "add raised ValidationError: a: Input should be a valid integer"]
    starts += ["there is no tool 'sub'", "the tool call cannot be read", "hang took more than 1 s"]
    assert [result[: len(start)] for result, start in zip(results, starts, strict=True)] == starts
    assert rollout.reward == 1


def test_an_episode_that_only_calls_tools_gets_the_classs_reward_of_0(tmp_path):
    env = {"tools": ["code.py:add"], "environment": "code.py:Game", "max_turns": 2}
    [rollout] = play(tmp_path, env, [call("add", a=1)] * 2, code=TOOLS + GAME.format(kind="def"))
    assert (rollout.reward, rollout.finish_reason) == (0, "max_turns")


def test_a_template_without_tools_gets_them_in_its_system_prompt(tmp_path):
    template = WITHOUT_TOOLS
    reply = call("add", a=6).replace("call>", "tool_call>")
    [rollout] = play(tmp_path, WITH_TOOLS | {"system_prompt": "Be brief."}, [reply, "7"], code=TOOLS, template=template)
    assert rollout.payload.prompt.startswith("<s>system: Be brief.\n\nThese tools are available")
    assert text_of(sequence_of(rollout).completion_ids).endswith(
        "</s>\nuser: <tool_response>7</tool_response></s>\nassistant: 7</s>"
    )


def test_a_tool_format_that_cannot_be_read_is_refused(tmp_path):
    template = CHAT.replace("{{ c.function | tojson }}", "{{ c.function.name }}({{ c.function.arguments.argument }})")
    with pytest.raises(InputError, match=r"cannot read the tool calls.*its_name\("):
        play(tmp_path, WITH_TOOLS, [], code=TOOLS, template=template)


@pytest.mark.parametrize(
    ("env", "template", "prompt"),
    [
        ({"prompt_template": r"{{ Q }} \boxed{} {{ row['a b'] }}"}, CHAT, "<s>user: 1 \\boxed{} 2</s>\nassistant: "),
        (
            {"system_prompt": "S", "chat_template_args": {"lead": "A"}},
            CHAT,
            "<s>system: S</s>\nuser: p</s>\nassistant: A",
        ),
        ({"system_prompt": "S"}, None, "<s>S\n\np"),
        ({"use_chat_template": False}, CHAT, "<s>p"),
        ({"prompt_column": "quoted"}, CHAT, "<s>user: it's</s>\nassistant: "),
    ],
)
def test_prompts(tmp_path, env, template, prompt):
    row = {"prompt": "p", "q": 1, "a b": 2, "answer": 7, "quoted": str([{"role": "user", "content": "it's"}])}
    [rollout] = play(tmp_path, env | {"reward": "exact_match"}, ["7"], row=row, template=template)
    assert text_of(sequence_of(rollout).prompt_ids) == prompt


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"prompt_template": "Solve {q}"}, "uses no column"),
        ({"prompt_template": "{{ qq }}"}, "row 1 has no column 'qq'"),
        ({"prompt_template": "{{ q"}, "no Jinja template"),
        ({"prompt_template": "{{ empty }}"}, "row 1 has null in a column"),
        ({"prompt_template": "{{ row['empty'] }}"}, "row 1 has null in a column"),
        ({"prompt_template": "Solve {{ blank }}"}, "row 1 has nothing in the columns"),
        ({"prompt_template": "{{ dialogue }}"}, "in a column that prompt_template writes as text"),
        ({"prompt_column": "cut"}, "looks like chat messages"),
        ({"prompt_column": "dialogue"}, "would give the reply away"),
    ],
)
def test_a_prompt_that_would_be_wrong_is_refused(tmp_path, env, message):
    row = {
        "q": 1,
        "blank": "",
        "cut": '[{"role": "us',
        "empty": None,
        "answer": 7,
        "dialogue": [{"role": "assistant", "content": "7"}],
    }
    with pytest.raises(InputError, match=message):
        play(tmp_path, env | {"reward": "exact_match"}, [], row=row)
