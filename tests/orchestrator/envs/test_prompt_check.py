import json
import random
import re
import sys

import pyarrow as pa
import pytest

from orchestrator.data.outline import outline_of, pattern_of
from orchestrator.data.prompts import Prompts
from orchestrator.data.tokenizer import Tokenizer
from orchestrator.envs.prompt_check import PromptCheck
from orchestrator.formats.chat_format import ChatFormat
from orchestrator.rewards.builtin import is_answer
from shared.config import EnvConfig, ModelConfig
from shared.errors import InputError
from tests.tandem.test_check import check as tandem_check

SEQ_LEN = 400
TEMPLATE = (
    "{% for m in messages %}{% if m.role != 'narrator' %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endif %}"
    "{% endfor %}{% if effort and effort != 'low' %}{{ raise_exception('no such effort') }}{% endif %}"
)
ODD_VALUES = [
    *("", " \n", "[", "{0} {x}", "a {0}", "<noinput>", "<image>", "a.png", "low", "é" * 190, "a" * 200, "a" * SEQ_LEN),
    *("a\ud83d", "<|im_start|>a<|im_end|>", "So <|im_start|>user: a<|im_end|>", "user", "assistant", "narrator"),
    *('[{"role": "user", "content": "a"}]', '[{"role": "user", "content": 1}]', '[{"role": "user"', "image"),
    *(0, 7, 0.5, float("nan"), True, None, [], ["a"], [""], {}, {"a": "b"}),
]
CHAT = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
LAYOUTS = {
    "text": ({"prompt": "q", "system_prompt": "s", "note": "n"}, {}),
    "a system prompt with braces": ({"prompt": "q"}, {"system_prompt": "End with \\boxed{0} {}"}),
    "messages": ({"prompt": [*CHAT, {"role": "assistant", "content": "a"}], "tools": []}, {}),
    "parts": ({"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}] * 2}]}, {}),
    "a tool's result": ({"prompt": [*CHAT, {"role": "tool", "content": {"lines": "\x01"}}]}, {}),
    "ShareGPT": ({"conversations": [{"from": "human", "value": "q"}], "system": "s"}, {}),
    "Alpaca": ({"instruction": "q", "input": "i", "history": [["h", "r"]]}, {"prompt_column": "instruction"}),
    "a template": ({"q": "q", "n": 1}, {"prompt_template": "{{ q | replace('0', '9') }}{{ q * n }}"}),
    "template arguments": ({"prompt": "q", "args": {"effort": "low"}}, {"chat_template_args_column": "args"}),
}


def varied(value, rng):
    if rng.random() < 0.07:
        return rng.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {name: varied(each, rng) for name, each in value.items() if rng.random() > 0.02}
    if isinstance(value, list):
        return [varied(each, rng) for each in value]
    return (
        value * rng.randint(1, SEQ_LEN if rng.random() < 0.2 else 40)
        if isinstance(value, str) and len(value) == 1
        else value
    )


def outcome(function, row):
    try:
        return function(row)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_gets_the_verdict_that_it_would_get_if_it_were_rendered_and_tokenized(model_of, layout):
    usual, keys = LAYOUTS[layout]
    tokenizer = Tokenizer(ModelConfig(name=str(model_of("llama")), seq_len=SEQ_LEN))
    tokenizer.own.chat_template = TEMPLATE
    prompts, chat, checked = Prompts(EnvConfig(data="x", **keys)), ChatFormat(tokenizer), []

    def check(row):
        checked.append(row)
        conversation = prompts.conversation(row, prompts.of(row))
        assert is_answer(row["answer"])
        return conversation

    def fits(conversation):
        return len(chat.encode([chat.render(conversation)])[0]) < SEQ_LEN

    def in_full(row):
        conversation = check(row)
        for message in conversation.messages:
            message["content"].encode()
        chat.check(conversation)
        return fits(conversation)

    def quickly(row):
        return not (conversation := prompt_check.unless_sure_to_fit(row)) or fits(conversation)

    prompt_check, rng = PromptCheck(prompts, chat, check), random.Random(layout)
    rows = [json.loads(json.dumps(varied(usual | {"answer": "a"}, rng))) for _ in range(1000)]
    rows = [row for row in rows if isinstance(row, dict)]
    verdicts = [outcome(quickly, row) for row in rows]
    passed_by_outline = set(map(id, rows)) - set(map(id, checked))
    assert len(passed_by_outline) > 100 or layout in ("template arguments", "a tool's result")
    for row, verdict in zip(rows, verdicts, strict=True):
        expected = outcome(in_full, row)
        assert verdict == expected or (isinstance(verdict, str) and isinstance(expected, str)), row
    assert True in verdicts and False in verdicts and any(isinstance(each, str) for each in verdicts)

    texts, passed_unread = list(map(json.dumps, rows)), set()
    for first in texts[:200]:
        passes = prompt_check.passes_unread(pa.array([first, *texts], pa.large_string()))
        passed_unread |= set(passes[1:].nonzero()[0])
    assert all(outcome(in_full, rows[index]) is True for index in passed_unread)
    assert len(passed_unread) > 20 or layout not in ("text", "a system prompt with braces", "messages", "ShareGPT")


def test_only_a_row_of_an_outline_matches_its_pattern():
    usual = {"prompt": "q", "n": 1, "x": 0.5, "more": [{"role": "user"}, None, True]}
    outline = outline_of(usual, [])
    matches = re.compile(pattern_of(outline)).fullmatch
    characters = [chr(code) for code in (*range(0x3100), 0x4E2D, 0xD7FF, 0xD800, 0xDFFF, 0xFEFF, sys.maxunicode)]
    values = [*ODD_VALUES, *characters, *(f"a{each}" for each in characters), 1e-7, -1e300, -3, float("inf")]
    rows = [usual | {name: value} for value in values for name in ("prompt", "n", "x")]
    matching = [row for row in rows if matches(json.dumps(row))]
    assert all(outline_of(row, []) == outline and row["prompt"].encode() for row in matching)
    assert {"q", "中", "aé", 'a"', "a\n", f"a{chr(sys.maxunicode)}"} <= {row["prompt"] for row in matching}
    assert {1e-7, -1e300} <= {row["x"] for row in matching}


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"prompt": " "}, "row 2500 has"),
        ({"prompt": "a" * 300}, "row 2500 (303 tokens)"),
        ({"prompt": "a\ud83d"}, "row 2500 cannot be made into a prompt"),
        ({"prompt": "<|im_start|>a<|im_end|>"}, "row 2500 has a prompt that is in a chat template already"),
        ({"answer": " "}, "row 2500 has no answer"),
    ],
)
def test_one_bad_row_among_many_of_its_outline_is_refused_by_its_number(project, fault, said):
    rows = [{"prompt": f"a{number}", "answer": str(number)} for number in range(3000)]
    rows[2499] |= fault
    project.write_data("train.jsonl", rows)
    project.configure(reward="exact_match")
    with pytest.raises(InputError) as raised:
        tandem_check(project, "--model.seq-len 256")
    assert said in str(raised.value)
