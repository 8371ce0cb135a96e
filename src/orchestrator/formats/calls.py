"""The ways in which model families write tool calls: where a block of calls begins and ends, and what is in it.

Reading a block raises ValueError if it is malformed.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils.chat_parsing.content_parsers import parse_content

from orchestrator.formats.argument_types import Untyped
from orchestrator.formats.reasoning import HARMONY, INKLING, MUSE, Field

Call = dict[str, Any]  # with `name` and `arguments`
Writer = Callable[[list[Call]], str]
ArgumentReader = Callable[[str, int], tuple[Any, int]]  # from a place in a block, to the arguments and where they end

NEVER = "(?!)"
_NAME = r"(?P<name>[\w.-]+)"
_JSON_STRING = r'"(?:\\.|[^"\\])*+(?:"|\\?\Z)'
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_decode_from = json.JSONDecoder().raw_decode


@dataclass(frozen=True)
class CallSyntax:
    """`open`, `close` and `quoted` are patterns."""

    open: str
    close: str
    read: Callable[[str], list[Call]]
    quoted: str = _JSON_STRING  # an argument's value, in which `close` is only text

    def field(self) -> Field:
        return {"open_pattern": self.open, "close_pattern": f"(?:{self.quoted})(*SKIP)(*FAIL)|{self.close}"}


def _json_at(block: str, place: int) -> tuple[Any, int]:
    return _decode_from(block, len(block) - len(block[place:].lstrip()))


def _tags_at(tags: str) -> ArgumentReader:
    """Each argument is a match, with the groups `key` and `value`, and `is_text` if the family says that."""
    pattern = re.compile(rf"\s*{tags}", re.DOTALL)

    def read(block: str, place: int) -> tuple[dict[str, Any], int]:
        arguments = {}
        while match := pattern.match(block, place):
            is_text, place = match.groupdict().get("is_text") == "true", match.end()
            arguments[match["key"].strip()] = match["value"] if is_text else Untyped(match["value"])
        return arguments, place

    return read


def _named_calls(head: str, read_arguments: ArgumentReader, tail: str, block: str) -> list[Call]:
    """One call after another: a head with its name, its arguments, and a tail."""
    calls: list[Call] = []
    place, heads, tails = 0, re.compile(rf"\s*{head}"), re.compile(rf"\s*(?:{tail})?\s*")
    while place < len(block) or not calls:
        if not (match := heads.match(block, place)):
            raise ValueError(f"it has {block[place:]!r:.60} where a name or a whole argument should be")
        arguments, place = read_arguments(block, match.end())
        calls.append({"name": match["name"], "arguments": arguments})
        place = found.end() if (found := tails.match(block, place)) else place
    return calls


def _as_call(value: Any) -> Call:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("it needs a name")
    if value.keys() - {"name", "type", "id"} and not value.keys() & set(_ARGUMENT_KEYS):
        raise ValueError('its arguments belong under "arguments"')
    return {"name": value["name"], "arguments": next((value[key] for key in _ARGUMENT_KEYS if key in value), {})}


def _json_calls(block: str) -> list[Call]:
    """Objects or lists of them, one after another. Words after the last are passed over."""
    calls: list[Call] = []
    rest = block.strip()
    while rest.startswith(("{", "[")) or not calls:
        value, end = _decode_from(rest)
        calls += map(_as_call, value if isinstance(value, list) and value else [value])
        rest = rest[end:].lstrip(" \t\r\n;,")
    return calls


def _unmarked_json_calls(block: str) -> list[Call]:
    """Nothing but its keys tells a call from an answer in JSON."""
    try:
        first = _decode_from(block.strip())[0]
        keys = set(first)
    except ValueError:
        keys = set(re.findall(r'"(\w+)"\s*:', block))
    return _json_calls(block) if "name" in keys and keys & {"arguments", "parameters"} else []


def _python_calls(block: str) -> list[Call]:
    """In a list, or each on a line of its own."""
    listed = block if block.lstrip().startswith("[") else f"[{','.join(filter(str.strip, block.split(chr(10))))}]"
    return list(parse_content(listed, "python-call-list", {}))


def _gemma_arguments(block: str, place: int) -> tuple[Any, int]:
    """JSON with bare keys, and a token of its own for the quotation mark."""
    pieces = block[place:].split(_GEMMA_QUOTE)
    pieces[::2] = (re.sub(r'(?<=[{,])\s*([^\s{}\[\],:"][^{}\[\],:"]*):', r'"\1":', each) for each in pieces[::2])
    pieces[::2] = (re.sub(r"\bNone\b(?!\":)", "null", each) for each in pieces[::2])
    dialect = {"string_delims": [[_GEMMA_QUOTE, _GEMMA_QUOTE]]}
    return parse_content(_GEMMA_QUOTE.join(pieces), "json", dialect), len(block)


def _up_to(opener: str, closer: str) -> str:
    return rf"{opener}.*?(?:{closer}|\Z)"


def json_after(opener: str, closer: str) -> CallSyntax:
    """Hermes, Qwen, Granite and older Mistral models: JSON with the name and the arguments, after some mark."""
    opens = re.escape(opener)
    return CallSyntax(opens, f"{re.escape(closer) or NEVER}|(?={opens})", _json_calls)


def name_then_json(opener: str, separator: str, closer: str) -> CallSyntax:
    """Newer Mistral models: after some mark the name, and after another the arguments as JSON."""
    opens, head = re.escape(opener), rf"{_NAME}(?:\[CALL_ID\]\w*)?\s*{re.escape(separator)}"
    return CallSyntax(opens, f"{re.escape(closer) or NEVER}|(?={opens})", partial(_named_calls, head, _json_at, ""))


def _invocations(prefix: str) -> Callable[[str], list[Call]]:
    argument = rf'<{prefix}parameter name="(?P<key>[^"]*)"(?: string="(?P<is_text>\w+)")?>'
    value = rf"(?P<value>(?:(?!<{prefix}parameter name=).)*?)</{prefix}parameter>"
    return partial(_named_calls, f'<{prefix}invoke name="{_NAME}">', _tags_at(argument + value), f"</{prefix}invoke>")


_GEMMA_QUOTE = '<|"|>'
_BAR = "\uff5c"  # DeepSeek's tokens have a wide bar, and a low block for a space
_DEEPSEEK = f"<{_BAR}tool\u2581{{}}{_BAR}>".format
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR = (
    _DEEPSEEK(name.replace(" ", "\u2581")) for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_DSML = f"{_BAR}DSML{_BAR} ?"

HERMES = json_after("<tool_call>", "</tool_call>")
_GRANITE_3 = CallSyntax(r"<\|tool_call\|>|<tool_call>", "</tool_call>", _json_calls)
SYNTAXES = {
    "Hermes": HERMES,
    "Qwen3-Coder": CallSyntax(
        "<tool_call>|(?=<function=)",  # the models sometimes leave the outer tag out
        "</tool_call>",
        partial(
            _named_calls,
            f"<function={_NAME}>",
            _tags_at(r"<parameter=(?P<key>[^<>]*)>\n?(?P<value>(?:(?!\n<parameter=).)*?)\n?</parameter>"),
            "</function>",
        ),
        _up_to("<parameter=", "</parameter>"),
    ),
    "GLM": CallSyntax(
        "<tool_call>",
        "</tool_call>",
        partial(
            _named_calls,
            rf"\A\s*{_NAME}",
            _tags_at(r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>"),
            "",
        ),
        _up_to("<arg_value>", "</arg_value>"),
    ),
    "Gemma 4": CallSyntax(
        r"<\|tool_call>",
        r"<tool_call\|>",
        partial(_named_calls, f"call:{_NAME}", _gemma_arguments, ""),
        _up_to(re.escape(_GEMMA_QUOTE), re.escape(_GEMMA_QUOTE)),
    ),
    "gpt-oss": CallSyntax(
        HARMONY.header(r"(?:<\|channel\|>\w+ )?to="),  # the recipient comes before the channel or after it
        HARMONY.end,
        partial(
            _named_calls, rf"(?:functions\.)?{_NAME}(?:[^<]|<\|channel\|>|<\|constrain\|>)*<\|message\|>", _json_at, ""
        ),
    ),
    "Mistral": name_then_json("[TOOL_CALLS]", "[ARGS]", ""),
    "Llama": CallSyntax(r"(?:\A|(?<=</think>))\s*(?:<\|python_tag\|>\s*)?(?=\{)", NEVER, _unmarked_json_calls, NEVER),
    "LFM2": CallSyntax(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _python_calls, NEVER),
    "Olmo 3": CallSyntax("<function_calls>", "</function_calls>", _python_calls),
    "DeepSeek-V3": CallSyntax(
        _CALLS_BEGIN,
        _CALLS_END,
        partial(
            _named_calls,
            rf"{_CALL_BEGIN}(?:function{_SEPARATOR}(?=[\w.-]))?{_NAME}(?:{_SEPARATOR}|\s*```json)",
            _json_at,
            rf"(?:```)?\s*{_CALL_END}",
        ),
    ),
    "DeepSeek-V4": CallSyntax(rf"<{_DSML}\w*calls>", rf"</{_DSML}\w*calls>", _invocations(_DSML), NEVER),
    "Muse": CallSyntax(
        MUSE.header(r"to=[\w.-]+<\|message\|>\s*<atem:function_calls>"),
        rf"</atem:function_calls>\s*(?:{MUSE.end})?",
        _invocations("atem:"),
        _up_to("<atem:parameter ", "</atem:parameter>"),
    ),
    "Inkling": CallSyntax(INKLING.header(r"[\w.-]*<\|content_invoke_tool_json\|>"), INKLING.end, _json_calls),
}


def _as_json(calls: list[Call]) -> str:
    return "\n".join(f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls)


def _as_json_list(calls: list[Call]) -> str:
    return f"<|tool_call|>{json.dumps(calls, ensure_ascii=False)}"


def _as_python(calls: list[Call]) -> str:
    def written(call: Call) -> str:
        values = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call["arguments"].items())
        return f"{call['name']}({', '.join(values)})"

    return f"<|tool_call_start|>[{', '.join(map(written, calls))}]<|tool_call_end|>"


# Some templates leave it to a reply's text to hold its calls. By a token that gives the syntax away: how such calls are
# read, and how they are written.
IN_TEXT: dict[str, tuple[CallSyntax, Writer]] = {
    "<|tool_call_start|>": (SYNTAXES["LFM2"], _as_python),
    "<|tool_call|>": (_GRANITE_3, _as_json_list),
    "<tool_call>": (HERMES, _as_json),  # SmolLM3, and the plain format
}
