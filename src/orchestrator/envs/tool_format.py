"""How a model is shown tools, writes its calls and gets their results. All of it is learnt from the chat template."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby

from orchestrator.data.chat import MARK, PLAIN_TOOL_CALL, Chat, beyond
from orchestrator.data.messages import Message, Messages
from orchestrator.data.prompts import Conversation
from orchestrator.envs import tool_readers
from orchestrator.envs.tool_readers import Call, Reader, Schemas
from shared.errors import InputError
from shared.runtime.logs import log

MAX_CALLS_IN_A_REPLY = 32

_QUESTION = [{"role": "user", "content": "?"}]
_PROBE = {"name": "look_up", "arguments": {"value": MARK}}
_PARAMETERS = {"type": "object", "properties": {"value": {"type": "string", "description": "?"}}, "required": ["value"]}
_SCHEMAS = [{"type": "function", "function": {"name": _PROBE["name"], "description": "?", "parameters": _PARAMETERS}}]


class ToolFormat:
    """For a template that knows no tools, the system prompt describes a format, and results are the user's message."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat

    @cached_property
    def reader(self) -> Reader:
        """The first that gets back a call which the template wrote. Raises InputError if none does."""
        if not self.chat.knows_tools:
            _note_plain_format()
            return tool_readers.json_reader(PLAIN_TOOL_CALL)
        tokenizer, message = self.chat.tokenizer, assistant_message("", [_PROBE])
        context = self.chat.render(Conversation(_QUESTION, _SCHEMAS))
        whole = self.chat.render(Conversation([*_QUESTION, message, *results_of(message, ["."])], _SCHEMAS))
        reply = beyond(whole, context)
        ends = [end for stop in tokenizer.stop_texts if (end := reply.find(stop, reply.find(MARK))) >= 0]
        reply = reply[: min(ends, default=0)]
        for reader in self._candidates(reply.rpartition("</think>")[2]):
            if _checked(reader, context, reply, _SCHEMAS)[1] == [_PROBE]:
                return reader
        raise InputError(
            f"tools: Tandem cannot read the tool calls of {tokenizer.model.name}, which look like {reply!r:.200}. "
            "Give its tokenizer a `response_template`, or read them in an environment class."
        )

    def read(self, context: str, reply: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """The reply without its calls, and the calls. Both texts have their special tokens.

        A call that cannot be read has an `error`, and then the reply comes back whole.
        """
        return _checked(self.reader, context, reply, schemas)

    def for_template(self, messages: Messages) -> Messages:
        """With calls and results spelled out as text, if the template would drop them."""
        if self.chat.knows_tools:
            return messages
        plain = []
        for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result:
                results = (self.chat.escape_result(message["content"]) for message in run)
                plain.append(
                    {"role": "user", "content": "\n".join(f"<tool_response>{r}</tool_response>" for r in results)}
                )
            else:
                plain += map(_with_calls_as_text, run)
        return plain

    def between(self, opening: Conversation, reply: Message, answers: Messages) -> str:
        """The text from the end of that reply, through `answers`, to the start of the next."""
        stand_in = assistant_message(MARK, [])
        if self.chat.knows_tools and "tool_calls" in reply:
            marked = {"arguments": {"value": MARK}}
            calls = [call | {"function": call["function"] | marked} for call in reply["tool_calls"]]
            stand_in = {"role": "assistant", "content": "", "tool_calls": calls}
        return self.chat.between(opening, stand_in, self.for_template(answers))

    def keeps_reasoning(self, opening: Conversation, reply: Message, answers: Messages) -> bool:
        """Whether the template still shows what the model thought before that reply, once the answers follow."""
        thought = reply | {"content": f"<think>\n{MARK}\n</think>\n\n."}
        messages = [*opening.messages, *self.for_template([thought, *answers])]
        return MARK in self.chat.render(replace(opening, messages=messages))

    def _candidates(self, reply: str) -> Iterator[Reader]:
        yield tool_readers.json_reader(reply.partition("{")[0].strip().removesuffix("[").strip())
        if before_name := reply.partition(str(_PROBE["name"]))[0].strip():
            # Some families open the list of calls with one token, and each call with another.
            opener = re.sub(r"^<[^<>]+>(?=<)", "", before_name)
            yield from (tool_readers.tagged_reader(before_name, tags) for tags in tool_readers.ARGUMENT_TAGS)
            yield tool_readers.name_first_reader(opener, before_name)
        yield tool_readers.template_reader(self.chat.tokenizer)


def assistant_message(content: str, calls: list[Call], ids: list[str] | None = None) -> Message:
    ids = ids or [f"call{index:05}" for index in range(len(calls))]  # Mistral insists on nine letters and digits
    listed = [
        {"type": "function", "id": call_id, "function": {key: call[key] for key in ("name", "arguments")}}
        for call_id, call in zip(ids, calls, strict=True)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if calls else {})


def results_of(reply: Message, contents: list[str]) -> Messages:
    return [
        {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}
        for call, content in zip(reply["tool_calls"], contents, strict=True)
    ]


@cache
def _note_plain_format() -> None:
    log.info(f"The chat template has no tool format, so the system prompt describes one, with {PLAIN_TOOL_CALL}")


def _checked(read: Reader, context: str, reply: str, schemas: Schemas) -> tuple[str, list[Call]]:
    try:
        content, calls = read(context, reply, schemas)
        if len(calls) > MAX_CALLS_IN_A_REPLY:
            raise ValueError(f"a reply may hold {MAX_CALLS_IN_A_REPLY} calls at most")
        for call in calls:
            if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
                raise ValueError("it needs a name")
            call["arguments"] = call.get("arguments", call.pop("parameters", {}))
            if not isinstance(call["arguments"], dict):
                raise ValueError("its arguments must be an object")
        calls = [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
        json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()  # half of a surrogate pair raises
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        return reply, [{"name": "unknown", "arguments": {}, "error": f"the tool call cannot be read: {error}"}]
    return content, calls


def _with_calls_as_text(message: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
    texts = [message["content"]] * bool(message["content"]) + [f"<tool_call>{call}</tool_call>" for call in calls]
    return {"role": message["role"], "content": "\n".join(texts)} if calls else message
