"""The replies in `tests/support/families.py` mean to two other parsers what Tandem's tests take them to mean."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from renderers import parsing

from tests.support.families import ANSWER, CALL, TEMPLATES, THOUGHT, TOOLS, family_of, save_tokenizer

PYTHON = os.environ.get("TANDEM_TEST_PINNED_VLLM")
ONE_OF_EACH = list({id(family_of(name)): name for name in reversed(TEMPLATES)}.values())
_THINK = {"think_id": "<think>", "think_end_id": "</think>"}
_CALL = {"tool_call_id": "<tool_call>", "tool_call_end_id": "</tool_call>"}
_KEYS = {f"arg_{name}{end}_id": f"<{'/' * bool(end)}arg_{name}>" for name in ("key", "value") for end in ("", "_end")}
_HARMONY = {
    f"{name}_id": f"<|{name}|>" for name in ("return", "call", "start", "end", "channel", "message", "constrain")
}
RENDERERS = {  # the function, and the tokens whose ids it takes
    "qwen3": (parsing.parse_qwen3, _CALL | {"reasoning_end_id": "</think>"}),
    "qwen3_5_think": (parsing.parse_qwen35, _THINK | _CALL),
    "nemotron_3_nano": (parsing.parse_qwen35, _THINK | _CALL),
    "glm4moe": (parsing.parse_glm, _THINK | _CALL | _KEYS),
    "glm5": (parsing.parse_glm, _THINK | _CALL | _KEYS),
    "laguna": (parsing.parse_laguna_xs2, _THINK | _CALL),
    "llama3_1": (parsing.parse_llama_3, {}),
    "gptoss": (parsing.parse_gpt_oss, _HARMONY),
}


def replies_of(family):
    """Each with its reasoning, its answer and its calls."""
    thought = THOUGHT if family.thought else ""
    return {family.thought + family.answer: [thought, ANSWER, []], family.thought + family.call: [thought, "", [CALL]]}


@pytest.mark.parametrize("template", RENDERERS)
def test_renderers_reads_them_alike(tmp_path, template):
    tokenizer, family, (read, tokens) = save_tokenizer(tmp_path, template), family_of(template), RENDERERS[template]
    options = {name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    options |= {} if template == "gptoss" else {"stop_ids": set(tokenizer.convert_tokens_to_ids(list(family.stops)))}
    options |= {"tools": TOOLS} if "think_id" in tokens else {}
    for reply, meaning in replies_of(family).items():
        stop = (meaning[2] and family.call_stop) or family.stops[0]
        header = "<|start|>assistant" if template == "gptoss" else ""  # this one takes the prompt's too
        parsed = read(tokenizer, tokenizer.encode(header + reply + stop, add_special_tokens=False), **options)
        calls = [{"name": call.name, "arguments": call.arguments} for call in parsed.tool_calls]
        assert [(parsed.reasoning_content or "").strip(), parsed.content.strip(), calls] == meaning


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="TANDEM_TEST_PINNED_VLLM is not set")
def test_vllm_reads_them_alike(tmp_path):
    cases, meanings = [], []
    for template in (name for name in ONE_OF_EACH if family_of(name).vllm):
        save_tokenizer(tmp_path / template, template)
        for reply, meaning in replies_of(family := family_of(template)).items():
            cases.append({"folder": str(tmp_path / template), "parsers": family.vllm, "tools": TOOLS, "reply": reply})
            meanings.append(meaning)
    script = Path(__file__).with_name("vllm_parsers.py")
    output = subprocess.run([PYTHON, script], input=json.dumps(cases), capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    found = zip(cases, json.loads(output.stdout.splitlines()[-1]), meanings, strict=True)
    assert not "\n".join(f"{case['folder']}: {read}" for case, read, meaning in found if read != meaning)
