"""Replies as models really write them, the untidy and the broken ones too."""

import json
import random

import pytest

from orchestrator.formats.argument_types import Untyped, with_types
from tests.support.families import CALL, FAMILIES, TEMPLATES, TOOLS, family_of, format_of

ONE_OF_EACH = list({id(family_of(name)): name for name in reversed(TEMPLATES)}.values())
FINAL, ANALYSIS = "<|start|>assistant<|channel|>final<|message|>", "<|channel|>analysis<|message|>"


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory):
    made = {}
    return lambda name: made.get(name) or made.setdefault(name, format_of(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize(
    ("template", "context", "reply", "reasoning", "answer"),
    [
        ("qwen3", "", "<think>\na\n</think>\n\n7", "a", "7"),
        ("qwen3", "", "<think>a</think>5<think>b</think>7", "a</think>5<think>b", "7"),
        ("qwen3", "", "<think>a</think>5? No.</think>7", "a</think>5? No.", "7"),
        ("qwen3", "", "<think>a</think>5<think>Or 7", "a\nOr 7", "5"),
        ("qwen3", "", "Okay. <think>It is 7", "It is 7", "Okay."),
        ("mistral_medium_3_5", "", "[THINK]a[/THINK]5[THINK]Or 7", "a\nOr 7", "5"),
        ("gptoss", "", "<|channel|>analysis to=python code<|message|>print(7)", "print(7)", ""),
        (
            "gptoss",
            "",
            "<|channel|>final<|message|>5<|end|><|start|>assistant<|channel|>commentary<|message|>7",
            "",
            "5",
        ),
        ("inkling", "<|content_text|>It is", " 7<|end_message|>", "", "7"),
        ("qwen3", "", "<think>It is 7", "It is 7", ""),
        ("qwen3", "Use <think> tags.<|im_end|>\n<|im_start|>assistant\n", "7", "", "7"),
        ("qwen3", "", "a[/THINK]7", "", "a[/THINK]7"),
        ("qwen3_5_think", "assistant\n<think>\n", "a\n</think>\n\n7", "a", "7"),
        ("qwen3_5_think", "assistant\n<think>\n", "It is 7", "It is 7", ""),
        ("qwen3_5_think", "assistant\n<think>\n\n</think>\n\n", "7", "", "7"),
        ("smollm2", "", "a</think>7", "a", "7"),
        ("gemma4", "", "<|channel>thought\na\n<channel|>7", "a", "7"),
        ("gemma4", "", "<|channel>thought\nIt is 7", "It is 7", ""),
        ("gemma4", "", "<|channel>thought\n</think>5<channel|>7", "</think>5", "7"),
        ("gemma4_v10", "model\n<|channel>thought\n<channel|>", "7", "", "7"),
        ("mistral_medium_3_5", "", "[THINK]a[/THINK]7", "a", "7"),
        ("mistral_medium_3_5", "", "[THINK]It is 7", "It is 7", ""),
        ("mistral_medium_3_5", "", "<think>a</think>7", "a", "7"),
        ("gptoss", "", "<|channel|>final<|message|>7", "", "7"),
        ("gptoss", "<|channel|>final<|message|>It is", " 7", "", " 7"),
        ("gptoss", "", "<|channel|>final<|message|>a</think>7", "", "a</think>7"),
        ("gptoss", "", "<|channel|>anal", "", ""),
        ("gptoss", "", f"{ANALYSIS}It is 7", "It is 7", ""),
        ("gptoss", "", f"{ANALYSIS}a<|end|><|start|>assistant<|channel|>", "a", ""),
        ("gptoss", "", f"{ANALYSIS}a<|end|><|start|>assistant{ANALYSIS}b<|end|>{FINAL}7", "a\nb", "7"),
        ("gptoss", "", f"<|channel|>commentary<|message|>5?<|end|>{FINAL}7<|end|>", "", "7"),
        ("gptoss", "", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("cohere2", "", "7<|END_RESPONSE|>", "", "7"),
    ],
)
def test_where_reasoning_begins_and_ends(chat_of, template, context, reply, reasoning, answer):
    parsed = chat_of(template).parse(reply, context)
    assert (parsed.reasoning, parsed.content) == (reasoning, answer)


def test_the_tags_of_an_unknown_family_are_learnt_from_its_template(tmp_path):
    source = (
        "{% for m in messages %}{{ m.role }}: {% if m.thinking %}[ponder]{{ m.thinking }}[/ponder]{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}@do {{ c.function.name }} with {{ c.function.arguments | tojson }}"
        "@done{% endfor %}<|im_end|>{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    )
    call = '@do weather with {"city": "007", "days": 2}@done'
    parsed = format_of(tmp_path, "smollm2", source=source).parse(f"[ponder]{call}[/ponder]So.{call}", "", TOOLS)
    assert (parsed.reasoning, parsed.content, parsed.calls) == (call, "So.", [CALL])


def test_a_tokenizers_own_response_template_is_used_for_calls_that_no_other_reads(tmp_path):
    source = (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
        "<do {{ c.function.name }}>{% for k, v in c.function.arguments.items() %}{{ k }}: {{ v }}\n{% endfor %}</do>"
        "{% endfor %}<|im_end|>{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    )
    chat = format_of(tmp_path, "smollm2", source=source)
    calls = {"open_pattern": r"<do (?P<name>\w+)>", "close": "</do>", "content": "kv-lines", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    chat.tokenizer.own.response_template = {
        "start_anchor": "assistant: ",
        "fields": {"tool_calls": calls, "content": {}},
    }
    parsed = chat.parse("So.<do weather>city: 007\ndays: 2\n</do>", "user: ?<|im_end|>assistant: ", TOOLS)
    assert (parsed.content, parsed.calls) == ("So.", [CALL])


ARGUMENTS = json.dumps(CALL["arguments"])
LLAMA, HERMES = f'{{"name": "weather", "parameters": {ARGUMENTS}}}', family_of("qwen3").call
CODER, GLM = family_of("qwen3_coder").call, family_of("glm5").call


@pytest.mark.parametrize(
    ("template", "reply", "count"),
    [
        ("llama3_1", f'{{"type": "function", "name": "weather", "parameters": {ARGUMENTS}}}', 1),
        ("llama3_1", json.dumps({"parameters": CALL["arguments"], "name": "weather"}, indent=2), 1),
        ("llama3_1", f"<|python_tag|>{LLAMA}; {LLAMA}", 2),
        ("llama3_1", '{"name": "Al", "age": 3}', 0),
        ("llama3_1", f"One writes {LLAMA}", 0),
        ("qwen3", f"<think>{HERMES}</think>No.", 0),
        ("qwen3", f"<think>I must ask.{HERMES}", 1),
        ("qwen3", f"{HERMES}\n{HERMES.removesuffix('</tool_call>')}", 2),
        ("qwen3_coder", CODER.removeprefix("<tool_call>\n"), 1),
        ("qwen3_coder", CODER.replace("\n", ""), 1),
        ("glm5", f"a</think>{GLM}{GLM}", 2),
        ("glm4_7", f"</think>{GLM}", 1),
        ("gptoss", f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}", 1),
        ("gptoss", f"<|channel|>analysis to=functions.weather code<|message|>{ARGUMENTS}", 1),
        ("mistral_medium_3_5", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}" * 2, 2),
        (
            "olmo3_instruct",
            '<function_calls>weather(city="007", days=2)\nweather(days=2, city="007")</function_calls>',
            2,
        ),
    ],
)
def test_calls_are_read_however_they_are_spaced_and_ordered(chat_of, template, reply, count):
    parsed = chat_of(template).parse(reply, "", TOOLS)
    assert parsed.calls == [CALL] * count
    assert parsed.content == "" if count else reply.endswith(parsed.content) and parsed.content


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("qwen3_coder", CODER.replace("</parameter>", "", 1)),
        ("qwen3_coder", CODER.replace("2\n</parameter>", "2")),
        ("qwen3_coder", HERMES),
        ("glm5", GLM.replace("</arg_value>", "", 1)),
        ("qwen3", HERMES.replace("}}", "}")),
        ("qwen3", HERMES.replace("arguments", "values")),
        ("qwen3", HERMES * 33),
        ("qwen3", "<tool_call>" * 50_000),
        ("llama3_1", LLAMA[:-1]),
        ("gemma4", "<|tool_call>call:weather{city:Paris}<tool_call|>"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_call_counts_as_one_and_stays_text(chat_of, template, reply):
    parsed = chat_of(template).parse(reply, "", TOOLS)
    assert [set(call) for call in parsed.calls] == [{"name", "arguments", "error"}] and parsed.content == reply


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder", "glm5", "gemma4", "muse_spark", "llama3_1"])
def test_an_argument_may_spell_the_formats_own_marks(chat_of, template):
    text = "a </think> b </tool_call> <tool_call|> c, d: {e} None"
    [call] = chat_of(template).parse(family_of(template).call.replace("007", text), "", TOOLS).calls
    assert call["arguments"] == {"city": text, "days": 2}


def test_gemmas_arguments_may_nest(chat_of):
    reply = '<|tool_call>call:weather{max-days:[1,{a b:None,c:true}],to:<|"|>{x:1}<|"|>}<tool_call|>'
    [call] = chat_of("gemma4").parse(reply, "", TOOLS).calls
    assert call["arguments"] == {"max-days": [1, {"a b": None, "c": True}], "to": "{x:1}"}


TEXT, NULL, WHOLE = {"type": "string"}, {"type": "null"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [TEXT, NULL]}, "3.10", "3.10"),
        ({"anyOf": [TEXT, NULL]}, "10115", "10115"),
        ({"anyOf": [TEXT, NULL]}, '{"a": 1}', '{"a": 1}'),
        ({"anyOf": [TEXT, NULL]}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        (TEXT | {"nullable": True}, "null", None),
        (TEXT, "null", "null"),
        (TEXT, '"7"', '"7"'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "1"}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"$ref": "#/$defs/Version"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/Version"}]}, "3", "3"),
        ({"$ref": "#/properties/x"}, "3", 3),
        ({"oneOf": [WHOLE, TEXT]}, "7", 7),
        ({"oneOf": [WHOLE, TEXT]}, "007", "007"),
        ({"oneOf": [WHOLE, TEXT]}, "7.5", "7.5"),
        ({"type": ["number", "string"]}, "3.10", "3.10"),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "number"}, "NaN", "NaN"),
        ({"anyOf": [WHOLE, NULL]}, "2.0", 2),
        (WHOLE, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array", "items": TEXT}, '["1"]', ["1"]),
        ({}, "[1]", [1]),
        ({"type": "str, optional"}, "10115", "10115"),
        ({"type": "STRING"}, "true", "true"),
        ({"type": "List[str]"}, "['a', 'b']", ["a", "b"]),
        ({"type": "object"}, "{'a': {1}}", "{'a': {1}}"),
        ({"type": "boolean"}, "TRUE", True),
        ({"enum": ["None", "a", None]}, "None", "None"),
    ],
)
def test_bare_text_becomes_only_a_type_that_the_schema_allows(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"Version": {"enum": ["3", "3.10"]}}}
    found = with_types("f", {"x": Untyped(text)}, [{"function": {"name": "f", "parameters": parameters}}])["x"]
    assert (found, type(found)) == (value, type(value))


def test_every_family_has_a_template():
    assert len({id(each) for each in FAMILIES.values()}) == len(ONE_OF_EACH)


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_no_reply_crashes_the_parser(chat_of, template):
    chat, family, rng = (
        chat_of(template),
        family_of(template),
        random.Random(template),
    )
    reply = family.thought + family.call
    pieces = [*'{}[]",:<>', "NaN", "\\ud800", "1e999", "null", "</think>", "[" * 5000, "9" * 5000, reply, reply * 40]
    num_read = num_refused = 0
    for _ in range(100):
        text = reply
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(text) + 1)
            text = text[:place] + rng.choice([*pieces, ""]) + text[place + rng.choice([0, 0, 1, 5, 999]) :]
        parsed = chat.parse(text, "", TOOLS)
        json.dumps([parsed.content, parsed.reasoning, parsed.calls], ensure_ascii=False, allow_nan=False).encode()
        assert all(isinstance(call["name"], str) and isinstance(call["arguments"], dict) for call in parsed.calls)
        is_refused = not parsed.calls or "error" in parsed.calls[0]
        num_read, num_refused = num_read + (not is_refused), num_refused + is_refused
    assert num_read and num_refused
