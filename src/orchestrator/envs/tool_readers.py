"""Reading tool calls out of a reply, in the ways that model families write them.

A reader gets the text before the reply, the reply, and the tools' schemas. It returns the reply's text without the
calls, and the calls. It raises ValueError, KeyError or TypeError for one that is malformed.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from orchestrator.data.tokenizer import Tokenizer
from shared.modeling.architecture import load_architecture

Call = dict[str, Any]  # with `name` and `arguments`
Schemas = list[dict[str, Any]]
Reader = Callable[[str, str, Schemas], tuple[str, list[Call]]]

_decode_from = json.JSONDecoder().raw_decode
_NAME = re.compile(r"\s*([\w.-]+)")
ARGUMENT_TAGS = (
    re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL),  # GLM
    re.compile(r">?\s*<parameter=([^<>]*)>\n?(.*?)\n?</parameter>", re.DOTALL),  # Qwen3.5, Qwen3-Coder, Nemotron
)


def _after_each(opener: str, first_opener: str, read_one: Callable[[str, int, Schemas], tuple[Any, int]]) -> Reader:
    """A call that the model only thinks about is none. `first_opener` is all that comes before the first."""

    def read(context: str, reply: str, schemas: Schemas) -> tuple[str, list[Call]]:
        calls: list[Call] = []
        first = place = reply.find(opener, len("".join(reply.rpartition("</think>")[:2])))
        while place >= 0:
            value, end = read_one(reply, place + len(opener), schemas)
            calls += value if isinstance(value, list) else [value]
            place = reply.find(opener, end)
        return reply[: first + len(opener)].removesuffix(first_opener).removesuffix(opener) if calls else reply, calls

    return read


def json_reader(opener: str) -> Reader:
    """Qwen, Hermes, Mistral and Llama: each call, or list of calls, is JSON after `opener`, or the whole reply."""

    def read_one(reply: str, start: int, schemas: Schemas) -> tuple[Any, int]:
        return _decode_from(reply, len(reply) - len(reply[start:].lstrip()))

    def read_whole(context: str, reply: str, schemas: Schemas) -> tuple[str, list[Call]]:
        *reasoning, rest = reply.rpartition("</think>")
        rest = rest.strip().removeprefix("<|python_tag|>")
        return ("".join(reasoning), [_decode_from(rest)[0]]) if rest.startswith('{"name"') else (reply, [])

    return _after_each(opener, opener, read_one) if opener else read_whole


def name_first_reader(opener: str, first_opener: str) -> Reader:
    """DeepSeek, gpt-oss and newer Mistral models: the name after `opener`, and then the arguments as JSON."""

    def read_one(reply: str, start: int, schemas: Schemas) -> tuple[Call, int]:
        name, end = _name_at(reply, start)
        arguments, end = _decode_from(reply, reply.index("{", end))
        return {"name": name, "arguments": arguments}, end

    return _after_each(opener, first_opener, read_one)


def tagged_reader(opener: str, tags: re.Pattern[str]) -> Reader:
    """The name after `opener`, and then each argument in tags. Only the schema tells 7 from "7"."""

    def read_one(reply: str, start: int, schemas: Schemas) -> tuple[Call, int]:
        (name, end), arguments = _name_at(reply, start), {}
        while match := tags.match(reply, end):
            (key, text), end = match.groups(), match.end()
            arguments[key] = text if _is_text(schemas, name, key) else _value_of(text)
        return {"name": name, "arguments": arguments}, end

    return _after_each(opener, opener, read_one)


def template_reader(tokenizer: Tokenizer) -> Reader:
    """transformers' own parser, for the other formats that it knows, such as Gemma 4's."""
    from transformers.cli.serving.utils import get_response_template

    template = get_response_template(tokenizer.own, load_architecture(tokenizer.model))

    def read(context: str, reply: str, schemas: Schemas) -> tuple[str, list[Call]]:
        message = (template and tokenizer.own.parse_response(reply, template, prefix=context, tools=schemas)) or {}
        calls = [call["function"] for call in message.get("tool_calls") or []]
        return message.get("content") or "" if calls else reply, calls

    return read


def _name_at(reply: str, start: int) -> tuple[str, int]:
    if not (match := _NAME.match(reply, start)):
        raise ValueError("it needs a name")
    return match[1], match.end()


def _value_of(text: str) -> Any:
    """Some templates write these three as Python does."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _is_text(schemas: Schemas, name: str, argument: str) -> bool:
    with suppress(KeyError, TypeError, StopIteration):
        function = next(each["function"] for each in schemas if each["function"]["name"] == name)
        return bool(function["parameters"]["properties"][argument]["type"] == "string")
    return False
