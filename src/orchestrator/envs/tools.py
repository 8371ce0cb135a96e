"""Tool calls: showing the tools to the model, reading its calls, and answering them."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.data.chat import MARK, PLAIN_TOOL_CALL, Chat, with_tool_guide
from orchestrator.data.messages import Messages
from orchestrator.data.prompts import Conversation
from orchestrator.workers.pool import WorkerPool
from shared.errors import InputError
from shared.modeling.architecture import load_architecture
from shared.runtime.logs import log

Call = dict[str, Any]  # with `name` and `arguments`
Reader = Callable[[str, str], list[Call]]  # from the text before a reply, and the reply
MAX_CALLS_IN_A_REPLY = 32

_QUESTION = [{"role": "user", "content": "?"}]


class Tools:
    """An environment's tools. Their format is learnt from the chat template: a reader must get its call back."""

    def __init__(self, functions: list[WorkerPool], chat: Chat) -> None:
        self._functions = {function.schema["function"]["name"]: function for function in functions}
        if len(self._functions) < len(functions):
            raise InputError("tools: two of them have the same name")
        self._schemas = [function.schema for function in functions]
        self.chat = chat
        self._is_native = chat.knows_tools
        self._read = self._find_reader() if self._is_native else _json_reader(PLAIN_TOOL_CALL)
        if not self._is_native:
            log.info(
                f"The chat template has no tool format, so the system prompt describes one, with {PLAIN_TOOL_CALL}"
            )

    def introduce(self, opening: Conversation) -> Conversation:
        """These tools come before the row's own, which the model sees but cannot call."""
        others = [schema for schema in opening.tools if schema["function"]["name"] not in self._functions]
        tools = self._schemas + others
        if self._is_native:
            return replace(opening, tools=tools)
        return replace(opening, messages=with_tool_guide(opening.messages, tools), tools=[])

    def calls_in(self, context: str, reply: str) -> list[Call]:
        """Both are text with special tokens. A call that cannot be read has an `error`."""
        return _calls_in(self._read, context, reply)

    async def answer(self, calls: list[Call]) -> Messages:
        """One after the other, since a call may depend on the effect of the one before."""
        return [_result(index, call, await self._run(call)) for index, call in enumerate(calls)]

    def between(self, opening: Conversation, calls: list[Call], results: Messages) -> str:
        if self._is_native:
            marked = [call | {"arguments": {"value": MARK}} for call in calls]
            return self.chat.between(opening, assistant_message("", marked), results)
        text = "\n".join(
            f"<tool_response>{self.chat.escape_result(result['content'])}</tool_response>" for result in results
        )
        return self.chat.between(opening, assistant_message(MARK, []), [{"role": "user", "content": text}])

    async def _run(self, call: Call) -> str:
        if "error" in call:
            return f"Error: {call['error']}"
        if call["name"] not in self._functions:
            return f"Error: there is no tool {call['name']!r}. The tools are: {', '.join(self._functions)}"
        result = await self._functions[call["name"]](call["arguments"])
        return f"Error: {call['name']} {result.failure}" if result.failure else str(result.value)

    def _find_reader(self) -> Reader:
        probe, tokenizer = {"name": next(iter(self._functions)), "arguments": {"value": MARK}}, self.chat.tokenizer
        context = self.chat.render(Conversation(_QUESTION, self._schemas))
        messages = [*_QUESTION, assistant_message("", [probe]), _result(0, probe, ".")]
        whole = self.chat.render(Conversation(messages, self._schemas))
        reply = whole[_common_length(context, whole) :]
        ends = [end for stop in tokenizer.stop_texts if (end := reply.find(stop, reply.find(MARK))) >= 0]
        reply = reply[: min(ends, default=0)]
        opener = reply.rpartition("</think>")[2].partition("{")[0].strip().removesuffix("[").strip()
        for make_reader in (partial(_json_reader, opener), self._template_reader):
            if _calls_in(reader := make_reader(), context, reply) == [probe]:
                return reader
        raise InputError(
            f"tools: Tandem cannot read the tool calls of {tokenizer.model.name}, which look like {reply!r:.200}. "
            "Give its tokenizer a `response_template`, or read them in an environment class."
        )

    def _template_reader(self) -> Reader:
        """transformers' own parser, for the formats that are not JSON."""
        from transformers.cli.serving.utils import get_response_template

        tokenizer = self.chat.tokenizer
        template = get_response_template(tokenizer.own, load_architecture(tokenizer.model))

        def read(context: str, reply: str) -> list[Call]:
            message = template and tokenizer.own.parse_response(reply, template, prefix=context, tools=self._schemas)
            return [call["function"] for call in (message or {}).get("tool_calls") or []]

        return read


def _calls_in(read: Reader, context: str, reply: str) -> list[Call]:
    try:
        calls = read(context, reply)
        for call in calls:
            if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
                raise ValueError("it needs a name")
            call["arguments"] = call.get("arguments", call.pop("parameters", {}))
            if not isinstance(call["arguments"], dict):
                raise ValueError("its arguments must be an object")
        if len(calls) > MAX_CALLS_IN_A_REPLY:
            raise ValueError(f"a reply may hold {MAX_CALLS_IN_A_REPLY} calls at most")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        return [{"name": "unknown", "arguments": {}, "error": f"the tool call cannot be read: {error}"}]
    return [{"name": call["name"], "arguments": call["arguments"]} for call in calls]


def assistant_message(content: str, calls: list[Call]) -> dict[str, Any]:
    listed = [
        {"type": "function", "id": _call_id(index), "function": {key: call[key] for key in ("name", "arguments")}}
        for index, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if calls else {})


def _result(index: int, call: Call, content: str) -> dict[str, Any]:
    return {"role": "tool", "name": call["name"], "tool_call_id": _call_id(index), "content": content}


def _call_id(index: int) -> str:
    return f"call{index:05}"  # Mistral's templates insist on nine letters and digits


def _common_length(one: str, other: str) -> int:
    return next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))


def _json_reader(opener: str) -> Reader:
    """Each call, or list of calls, is JSON after `opener`. With no opener, a call is a reply that starts as one."""

    def read(context: str, reply: str) -> list[Call]:
        rest, calls = reply.rpartition("</think>")[2].strip(), []
        if not opener:
            rest = rest.removeprefix("<|python_tag|>")
            return [json.JSONDecoder().raw_decode(rest)[0]] if rest.startswith('{"name"') else []
        while opener in rest:
            rest = rest.partition(opener)[2].lstrip()
            value, end = json.JSONDecoder().raw_decode(rest)
            calls += value if isinstance(value, list) else [value]
            rest = rest[end:]
        return calls

    return read
