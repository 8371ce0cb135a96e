"""From a row to the tokens that supervised training teaches."""

import asyncio
import json

import numpy as np
import pytest

from orchestrator.algorithms.loading import open_algorithm
from orchestrator.workers.pool import WorkerPools
from shared.config.sources import load_config
from shared.errors import InputError
from shared.runtime.teardown import Teardown
from tests.support.models import EOS
from tests.support.scripted import CHAT, save_scripted_model, text_of

KEEPS_LAST_REASONING = CHAT.replace(
    "m.content.split('</think>')[-1]", "m.content if loop.last else m.content.split('</think>')[-1]"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def payload_of(folder, row, template=CHAT, **env):
    save_scripted_model(folder / "model", template)
    (folder / "data.jsonl").write_text(json.dumps(row))
    tables = {"supervised": True, "model": {"name": str(folder / "model"), "seq_len": 300}}
    config = load_config(tables | {"env": [{"data": str(folder / "data.jsonl")} | env]}, [], {})

    async def main():
        async with Teardown() as teardown:
            env = (await open_algorithm(config, config.env, WorkerPools(folder / "log", teardown))).envs["default"]
            return env.runner.episodes_of(env.problems[0])[0].payload

    return asyncio.run(main())


def taught(*args, **keys):
    """Each sequence, with brackets around what carries loss."""
    texts = []
    for each in payload_of(*args, **keys).sequences:
        has_loss = np.isin(np.arange(len(each)), each.positions)
        tokens = zip(each.token_ids, has_loss, strict=True)
        texts.append(
            "".join(f"«{text_of([token])}»" if own else text_of([token]) for token, own in tokens).replace("»«", "")
        )
    return texts


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hi", "answer": "7"},
        {"prompt": "hi", "answer": 7},
        {"prompt": "hi", "completion": "7"},
        {"prompt": chat("hi"), "completion": chat("", "7")[1:]},
        {"prompt": chat("hi", "7")},
        {"messages": chat("hi", "7", "thanks")},
        {"messages": chat("hi", "7"), "answer": "a short form, for a reward"},
        {"prompt": "hi", "messages": chat("hi", "7")},
        {"prompt": "hi", "messages": chat("hi", "7"), "answer": "a short form"},
        {"prompt": "hi", "answer": chat("hi", "7")},
        {"messages": chat("hi", "7", "more?", "")},
        {"messages": json.dumps(chat("hi", "7"))},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "7"}]},
    ],
)
def test_every_layout_teaches_the_reply_and_its_stop_token(tmp_path, row):
    assert taught(tmp_path, row) == ["<s>user: hi</s>\nassistant: «7</s>»"]


def test_calls_carry_loss_and_their_results_do_not(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    messages = [*chat("hi"), call, {"role": "tool", "content": "7"}, *chat("", "It is 7")[1:]]
    [text] = taught(tmp_path, {"messages": messages, "tools": [{"name": "f", "parameters": {}}]})
    assert text.startswith("<s>tools: ") and text.endswith(
        'assistant: «<call>{"name": "f", "arguments": {"x": 1}}</call></s>»\ntool: 7</s>\nassistant: «It is 7</s>»'
    )


def test_a_template_that_knows_no_tools_is_taught_the_format_that_rl_reads(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    results = [{"role": "tool", "content": each} for each in "67"]
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    assert taught(tmp_path, {"messages": [*chat("hi"), call, *results, *chat("", "13")[1:]]}, template) == [
        'user: hi</s>assistant: «<tool_call>{"name": "f", "arguments": {}}</tool_call></s>»'
        "user: <tool_response>6</tool_response>\n<tool_response>7</tool_response></s>assistant: «13</s>»"
    ]


def test_an_answer_that_is_other_json_is_text(tmp_path):
    answer = '[{"name": "Ann", "role": "engineer"}]'
    assert taught(tmp_path, {"prompt": "hi", "answer": answer})[0].endswith(f"«{answer}</s>»")


def test_earlier_replies_are_only_context_in_a_prompt_or_with_a_weight_of_0(tmp_path):
    messages, wanted = chat("a", "b", "c", "d"), ["<s>user: a</s>\nassistant: b</s>\nuser: c</s>\nassistant: «d</s>»"]
    assert taught(tmp_path, {"prompt": messages[:3], "answer": "d"}) == wanted
    messages[1]["weight"] = 0
    assert taught(tmp_path, {"messages": messages}) == wanted


def test_each_reply_is_taught_in_the_context_that_the_template_would_ask_for_it_in(tmp_path):
    assert taught(
        tmp_path, {"messages": chat("a", "<think>x</think>b", "c", "<think>y</think>d")}, KEEPS_LAST_REASONING
    ) == [
        "<s>user: a</s>\nassistant: «<think>x</think>b</s>»",
        "<s>user: a</s>\nassistant: b</s>\nuser: c</s>\nassistant: «<think>y</think>d</s>»",
    ]


@pytest.mark.parametrize("lead", ["", "<think>"])
def test_reasoning_is_taught_though_the_template_would_drop_it(tmp_path, lead):
    [text] = taught(tmp_path, {"prompt": "a", "answer": "<think>x</think>b"}, chat_template_args={"lead": lead})
    assert text.endswith(f"assistant: {lead}«{'<think>'.removeprefix(lead)}x</think>b</s>»")


@pytest.mark.parametrize("reasoning", ["x", ""])
def test_a_block_of_reasoning_that_the_template_opens_is_filled_and_closed(tmp_path, reasoning):
    messages = chat("a", "b")
    messages[1]["reasoning_content"] = reasoning
    [text] = taught(tmp_path, {"messages": messages}, chat_template_args={"lead": "<think>"})
    assert text.endswith(f"assistant: <think>«{reasoning}\n</think>\n\nb</s>»")


def test_an_answer_column_that_is_named_must_be_there(tmp_path):
    with pytest.raises(InputError, match="has no column 'anser'"):
        payload_of(tmp_path, {"messages": chat("a", "b", "c"), "answer": "d"}, answer_column="anser")


def test_a_prefill_a_system_prompt_and_plain_text(tmp_path):
    row = {"prompt": chat("hi", "It is"), "answer": " 7"}
    assert taught(tmp_path, row, system_prompt="s") == ["<s>system: s</s>\nuser: hi</s>\nassistant: It is« 7</s>»"]
    assert taught(tmp_path, {"prompt": "1+1=", "answer": 2}, use_chat_template=False) == ["<s>1+1=«2</s>»"]


def test_a_stop_token_that_an_answer_spells_stays_text(tmp_path):
    [sequence] = payload_of(tmp_path, {"prompt": "a", "answer": "b</s>c"}).sequences
    assert text_of(sequence.completion_ids) == "b</s>c</s>" and list(sequence.completion_ids).count(EOS) == 1


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"prompt": "hi", "output": "7"}, "row 1 has nothing to teach"),
        ({"prompt": "hi", "answer": chat("hello", "7")}, "do not answer its prompt"),
        ({"messages": [*chat("hi"), {"role": "assistant", "content": "7", "thinking": "x"}]}, "template drops"),
        ({"prompt": "hi", "answer": None}, "row 1 has null in the column 'answer'"),
        ({"prompt": "hi", "answer": " "}, "the answer to teach is one text"),
        ({"prompt": "hi", "answer": ["7", "seven"]}, "the answer to teach is one text"),
        ({"prompt": "hi", "answer": "7" * 300}, r"too short for 1 of the rows: row 1 \(323 tokens\)"),
    ],
)
def test_a_row_that_cannot_be_taught_is_named(tmp_path, row, said):
    with pytest.raises(InputError, match=said):
        payload_of(tmp_path, row)
