"""Tool calls as the published chat templates of each family write them. The templates come with TRL."""

import importlib.util
import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, PreTrainedTokenizerFast

from orchestrator.data.chat import Chat
from orchestrator.data.prompts import Conversation
from orchestrator.data.tokenizer import Tokenizer
from orchestrator.envs.agents.call_tree import CallTree
from orchestrator.envs.tool_format import ToolFormat, assistant_message, results_of
from orchestrator.servers.engine import Completion
from shared.config import ModelConfig

TRL = importlib.util.find_spec("trl")
pytestmark = pytest.mark.skipif(not TRL, reason="needs `uv sync --group bench`")
FAMILIES = {  # the type of model, and the tokens that end its replies
    "qwen2_5": ("qwen2", ["<|im_end|>"]),
    "qwen3": ("qwen3", ["<|im_end|>"]),
    "qwen3_5_nothink": ("qwen3_5", ["<|im_end|>"]),
    "qwen3_coder": ("qwen3_moe", ["<|im_end|>"]),
    "llama3_1": ("llama", ["<|eot_id|>", "<|eom_id|>"]),
    "nemotron_3_nano": ("llama", ["<|im_end|>"]),
    "mistral_medium_3_5": ("mistral", ["</s>"]),
    "gemma4": ("gemma4", ["<turn|>", "<|tool_response>"]),
    "glm4moe": ("glm4_moe", ["<|user|>", "<|observation|>"]),
    "glm5": ("glm4_moe", ["<|user|>", "<|observation|>"]),
    "gptoss": ("gpt_oss", ["<|return|>", "<|call|>"]),
    "deepseekv3_v4": ("deepseek_v3", ["<\uff5cend\u2581of\u2581sentence\uff5c>"]),
    "smollm2": ("llama", ["<|im_end|>"]),
}
PROPERTIES = {"city": {"type": "string", "description": "?"}, "days": {"type": "integer", "description": "?"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
SCHEMAS = [{"type": "function", "function": {"name": "weather", "description": "?", "parameters": PARAMETERS}}]
CALL = {"name": "weather", "arguments": {"city": "007", "days": 2}}
QUESTION = [{"role": "user", "content": "Rain?"}]


def format_of(folder, family):
    model_type, stops = FAMILIES[family]
    template = (Path(TRL.origin).parent / "chat_templates" / f"{family}.jinja").read_text()
    bytewise = tokenizers.Tokenizer(BPE({char: n for n, char in enumerate(sorted(ByteLevel.alphabet()))}, []))
    bytewise.pre_tokenizer, bytewise.decoder = ByteLevel(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bytewise, chat_template=template, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_special_tokens({"extra_special_tokens": stops})
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model(model_type).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.convert_tokens_to_ids(stops)}))
    return ToolFormat(Chat(Tokenizer(ModelConfig(name=str(folder), seq_len=2048))))


def written(format):
    """The context, the reply as the template writes it, with its stop token, and all that follows."""
    message, render = assistant_message("", [CALL]), format.chat.render
    context = render(Conversation(QUESTION, SCHEMAS))
    whole = render(Conversation(format.for_template([*QUESTION, message, *results_of(message, ["Dry."])]), SCHEMAS))
    start = next((place for place, (a, b) in enumerate(zip(context, whole, strict=False)) if a != b), len(context))
    after = whole.index("007", start)
    end, stop = min(
        (whole.index(stop, after), stop) for stop in format.chat.tokenizer.stop_texts if stop in whole[after:]
    )
    return context, whole[start:end], stop, whole[end:]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_read_back_and_its_result_follows_as_the_template_has_it(tmp_path, family):
    format = format_of(tmp_path, family)
    context, reply, stop, rest = written(format)
    content, calls = format.read(context, reply, SCHEMAS)
    assert calls == [CALL] and "weather" not in content
    assert format.read(context, "It is dry.", SCHEMAS) == ("It is dry.", [])

    tree, message = CallTree(format), assistant_message("", calls)
    [ids] = format.chat.encode([reply + stop], is_start=False)
    completion = Completion("", np.array(ids), np.zeros(len(ids)), "stop", None)
    tree.add(tree.context_of(Conversation(QUESTION, SCHEMAS)), completion, message, is_whole=True)
    later = tree.context_of(Conversation([*QUESTION, message, *results_of(message, ["Dry."])], SCHEMAS))
    assert later.parent and stop + format.chat.tokenizer.own.decode(later.ids) == rest


@pytest.mark.parametrize("family", FAMILIES)
def test_no_reply_crashes_the_reader(tmp_path, family):
    format, rng = format_of(tmp_path, family), random.Random(family)
    context, reply, *_ = written(format)
    pieces = [*'{}[]",:<>', "NaN", "\\ud800", "1e999", "null", "</think>", "[" * 5000, "9" * 5000, reply, reply * 40]
    num_read = num_refused = 0
    for _ in range(300):
        text = reply
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(text) + 1)
            text = text[:place] + rng.choice([*pieces, ""]) + text[place + rng.choice([0, 0, 1, 5, 999]) :]
        content, calls = format.read(context, text, SCHEMAS)
        json.dumps([content, calls], ensure_ascii=False, allow_nan=False).encode()
        assert all(isinstance(call["name"], str) and isinstance(call["arguments"], dict) for call in calls)
        is_refused = not calls or "error" in calls[0]
        num_read, num_refused = num_read + (not is_refused), num_refused + is_refused
    assert num_read and num_refused
