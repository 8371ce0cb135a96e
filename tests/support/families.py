"""The published chat templates that TRL ships, and replies written out as each family's models write them."""

import importlib.util
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import tokenizers
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import LlamaConfig, PreTrainedTokenizerFast

from orchestrator.data.tokenizer import Tokenizer
from orchestrator.formats.chat_format import ChatFormat
from shared.config import ModelConfig

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

THOUGHT, ANSWER = "Let me see.", "It is dry."
ARGUMENTS = {"city": "007", "days": 2}
PROPERTIES = {"city": {"type": "string", "description": "?"}, "days": {"type": "integer", "description": "?"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "?", "parameters": PARAMETERS}}]
CALL = {"name": "weather", "arguments": ARGUMENTS}


def wide(text):
    """In DeepSeek's spelling."""
    return text.replace("|", "\uff5c").replace("_", "\u2581")


@dataclass(frozen=True)
class Family:
    """A reply is `thought`, if it reasons, and then `answer` or `call`. The first stop token ends an answer."""

    stops: tuple
    call: str = f"<tool_call>{json.dumps(CALL)}</tool_call>"  # the plain format, for a template that knows no tools
    thought: str = ""
    answer: str = ANSWER
    call_stop: str = ""
    eos: str = ""
    vllm: tuple = (None, "hermes")  # its parsers for reasoning and for calls

    def reply(self, prompt, *, reasons, calls):
        """With its stop token, and whether it has reasoning. The prompt may have opened that, or turned it off."""
        opener, thought = re.match(r"\s*(<think>|<\|channel>thought)?\n?", self.thought)[0], self.thought
        if prompt.rstrip().endswith(("</think>", "<channel|>")):
            thought = ""
        elif prompt.rstrip().endswith(("<think>", "<|channel>thought")):
            thought = thought.removeprefix(opener)
        elif not reasons:
            thought = ""
        stop = (calls and self.call_stop) or self.stops[0]
        return thought + (self.call if calls else self.answer), stop, bool(thought)


_JSON = json.dumps(ARGUMENTS)
_THINK, _TIGHT = f"<think>\n{THOUGHT}\n</think>\n\n", f"<think>{THOUGHT}</think>"
_CHATML = Family(("<|im_end|>",))
_HERMES = replace(_CHATML, call=f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>")
_CODER = replace(
    _CHATML,
    call="<tool_call>\n<function=weather>\n<parameter=city>\n007\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>",
    vllm=(None, "qwen3_coder"),
)
_KEYS = ["<arg_key>city</arg_key>", "<arg_value>007</arg_value>", "<arg_key>days</arg_key>", "<arg_value>2</arg_value>"]
_IN_ONE_LINE, _IN_LINES = (gap.join(["<tool_call>weather", *_KEYS, "</tool_call>"]) for gap in ("", "\n"))
_GLM = Family(("<|user|>", "<|observation|>"), _IN_ONE_LINE, _TIGHT, call_stop="<|observation|>", eos="<|endoftext|>")
_DEEPSEEK = Family((wide("<|end_of_sentence|>"),), thought=_THINK, vllm=("deepseek_r1", "hermes"))
_BEGIN, _SEP, _END = map(
    wide, ["<|tool_calls_begin|><|tool_call_begin|>", "<|tool_sep|>", "<|tool_call_end|><|tool_calls_end|>"]
)
_LFM2 = replace(_CHATML, call="<|tool_call_start|>[weather(city='007', days=2)]<|tool_call_end|>", vllm=(None, "lfm2"))
_HARMONY = "<|end|><|start|>assistant"
FAMILIES = {  # by the start of a template's name; the first that fits
    "cohere2": Family(
        ("<|END_OF_TURN_TOKEN|>",), f"{Family.call}<|END_RESPONSE|>", answer=f"{ANSWER}<|END_RESPONSE|>", vllm=None
    ),
    "cohere": Family(("<|END_OF_TURN_TOKEN|>",)),
    "deepseek_r1": _DEEPSEEK,
    "deepseekv3_v3": _DEEPSEEK,
    "deepseekv3_v[56]": replace(
        _DEEPSEEK, call=f"{_BEGIN}weather{_SEP}{_JSON}{_END}", thought=_TIGHT, vllm=("deepseek_r1", "deepseek_v31")
    ),
    "deepseekv3": replace(
        _DEEPSEEK,
        call=f"{_BEGIN}function{_SEP}weather\n```json\n{_JSON}\n```{_END}",
        vllm=("deepseek_r1", "deepseek_v3"),
    ),
    "deepseekv4": replace(
        _DEEPSEEK,
        call=wide(
            '\n\n<|DSML| calls>\n<|DSML| invoke name="weather">\n'
            '<|DSML| parameter name="city" string="true">007</|DSML| parameter>\n'
            '<|DSML| parameter name="days" string="false">2</|DSML| parameter>\n</|DSML| invoke>\n</|DSML| calls>'
        ),
        thought=_TIGHT,
        vllm=("deepseek_v41", "deepseek_v41"),
    ),
    "gemma4_v[26]": Family(
        ("<turn|>",),
        '<|tool_call>call:weather{city:<|"|>007<|"|>,days:2}<tool_call|>',
        f"<|channel>thought\n{THOUGHT}\n<channel|>",
        eos="<eos>",
        vllm=("gemma4", "gemma4"),
    ),
    "gemma4|diffusion_gemma": Family(
        ("<turn|>", "<|tool_response>"),
        '<|tool_call>call:weather{city:<|"|>007<|"|>,days:2}<tool_call|>',
        f"<|channel>thought\n{THOUGHT}\n<channel|>",
        call_stop="<|tool_response>",
        eos="<eos>",
        vllm=("gemma4", "gemma4"),
    ),
    "gemma": Family(("<end_of_turn>",), eos="<eos>"),
    "glm4moe": replace(
        _GLM, call=f"\n{_IN_LINES}", thought=f"\n{_TIGHT}", answer=f"\n{ANSWER}", vllm=("glm45", "glm45")
    ),
    "glm": replace(_GLM, vllm=("glm47", "glm47")),
    "gptoss": Family(
        ("<|return|>", "<|call|>"),
        f" to=functions.weather<|channel|>commentary json<|message|>{_JSON}",
        f"<|channel|>analysis<|message|>{THOUGHT}{_HARMONY}",
        f"<|channel|>final<|message|>{ANSWER}",
        "<|call|>",
        vllm=None,  # its parser needs a vocabulary from the network
    ),
    "idefics|smolvlm": Family(("<end_of_utterance>",), f" {Family.call}", answer=f" {ANSWER}"),
    "inkling": Family(
        ("<|content_model_end_sampling|>",),
        'weather<|content_invoke_tool_json|>{"name":"weather","args":{"city":"007","days":2}}<|end_message|>',
        f"<|content_thinking|>{THOUGHT}<|end_message|><|message_model|>",
        f"<|content_text|>{ANSWER}<|end_message|>",
        vllm=("inkling", "inkling"),
    ),
    "laguna_v[34]": Family(("</assistant>",), _IN_ONE_LINE, _TIGHT, eos="<eos>", vllm=("poolside_v1", "poolside_v1")),
    "laguna": Family(
        ("</assistant>",),
        f"\n{_IN_LINES}\n",
        f"<think>\n{THOUGHT}\n</think>",
        f"\n{ANSWER}\n",
        eos="<eos>",
        vllm=("poolside_v1", "poolside_v1"),
    ),
    "lfm2_2_5": replace(_LFM2, thought=_TIGHT, vllm=("deepseek_r1", "lfm2")),
    "lfm2_v2": _LFM2,
    "lfm2": replace(_LFM2, call=_LFM2.call.replace("'", '"')),
    "llama3_1_v2": Family(("<|eot_id|>",)),
    "llama3_[12]": Family(
        ("<|eot_id|>", "<|eom_id|>"), f'{{"name": "weather", "parameters": {_JSON}}}', vllm=(None, "llama3_json")
    ),
    "llama3": Family(("<|eot_id|>",)),
    "mistral_(large|medium)": Family(
        ("</s>",), f"[TOOL_CALLS]weather[ARGS]{_JSON}", f"[THINK]{THOUGHT}[/THINK]", vllm=("mistral", "mistral")
    ),
    "mistral_v3": Family(("</s>",)),
    "mistral|llava": Family(("</s>",), f" {Family.call}", answer=f" {ANSWER}"),
    "muse": Family(
        ("<|eot|>",),
        ' to=weather<|message|><atem:function_calls>\n<atem:invoke name="weather">\n'
        '<atem:parameter name="city">007</atem:parameter>\n<atem:parameter name="days">2</atem:parameter>\n'
        "</atem:invoke>\n</atem:function_calls>",
        f" to=self<|message|>{THOUGHT}<|eom|><|start|>assistant",
        f" to=user<|message|>{ANSWER}",
        vllm=("muse", "muse"),
    ),
    "nemotron_3_(nano|super)": replace(
        _CODER, call=f"{_CODER.call}\n", thought=f"<think>\n{THOUGHT}\n</think>\n", vllm=("nemotron_v3", "qwen3_coder")
    ),
    "nemotron": replace(
        _CODER, call=f"\n{_CODER.call}\n", thought=f"<think>\n{THOUGHT}</think>", vllm=("nemotron_v3", "qwen3_coder")
    ),
    "olmo3_instruct": replace(
        _CHATML,
        call='<function_calls>weather(city="007", days=2)</function_calls>',
        eos="<|endoftext|>",
        vllm=(None, "olmo3"),
    ),
    "olmo3_think": replace(_CHATML, thought=_TIGHT, eos="<|endoftext|>", vllm=("deepseek_r1", "hermes")),
    "phi3|phi4_mini": Family(("<|end|>",), eos="<|endoftext|>"),
    "qwen3_coder": _CODER,
    r"qwen3_\d": replace(_CODER, thought=_THINK, vllm=("qwen3", "qwen3_coder")),
    "qwen2_5_vl": _CHATML,
    "qwen2_5|qwen3_vl|qwen3_instruct": _HERMES,
    "qwen3": replace(_HERMES, thought=_THINK, vllm=("qwen3", "hermes")),
    "qwen2|smollm2|phi4": _CHATML,
}
_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>\s\uff5c]+\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant|function_calls|\w+_of_\w+)>"
)


def family_of(template):
    return next(family for start, family in FAMILIES.items() if re.match(start, template))


def save_tokenizer(folder, template, *, stops=None, source=None):
    """A byte tokenizer with that template and its control tokens, and a config, but no weights."""
    family, source = family_of(template), source or (FOLDER / f"{template}.jinja").read_text()
    bytewise = tokenizers.Tokenizer(BPE({char: n for n, char in enumerate(sorted(ByteLevel.alphabet()))}, []))
    bytewise.pre_tokenizer, bytewise.decoder = ByteLevel(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    eos = stops[0] if stops else family.eos or family.stops[0]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, chat_template=source, bos_token="<s>", eos_token=eos)
    own = "".join([source, family.thought, family.call, family.answer, "<|constrain|>" * ("gptoss" in template)])
    tokenizer.add_special_tokens({"extra_special_tokens": sorted({*_TOKEN.findall(own), *family.stops})})
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(list(stops or family.stops))
    LlamaConfig(eos_token_id=ids, vocab_size=len(tokenizer), max_position_embeddings=16384).save_pretrained(folder)
    return tokenizer


def format_of(folder, template, **options):
    save_tokenizer(folder, template, **options)
    return ChatFormat(Tokenizer(ModelConfig(name=str(folder), seq_len=16384)))
