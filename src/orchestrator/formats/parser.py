"""From the text of a reply to its reasoning, its answer and its tool calls, with transformers' response parser."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, Self

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from orchestrator.formats.argument_types import Schemas, with_types
from orchestrator.formats.calls import NEVER, Call, CallSyntax
from orchestrator.formats.reasoning import THINK, ReasoningSyntax, Tags, syntax_shown_by

MAX_CALLS_IN_A_REPLY = 32
MAX_PARTS_IN_A_REPLY = 128  # the parser searches the rest of the reply again for each

_CALLS, _ANSWER, _REASONING = "tool_calls", "content", "thinking"  # how the names of a template's fields begin


@dataclass(frozen=True)
class ParsedReply:
    """A call that cannot be read has an `error`, and then the text of every call stays in `content`."""

    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    """One response template, and a function that makes calls of what its field `tool_calls` holds."""

    def __init__(
        self,
        template: dict[str, Any],
        read_calls: Callable[[Any], list[Call]],
        start: str = "",
        tags: Iterable[str] = (),
    ) -> None:
        self._start = start  # with which every reply is taken to begin
        self._tags = list(tags)  # if given, a reply with none of them has no parts
        self._template, self._read_calls = load_response_template(template), read_calls
        self._begun_by = lru_cache(1)(self._template.truncate_past_last_anchor)  # a group's replies share their prompt
        self._markers = [found for each in self._template.fields.values() if (found := each.open_re or each.close_re)]

    @classmethod
    def of(cls, reasoning: ReasoningSyntax, calls: CallSyntax | None = None) -> Self:
        syntaxes: list[ReasoningSyntax] = [reasoning]
        syntaxes += [THINK] if isinstance(reasoning, Tags) and reasoning != THINK else []
        call_opener = calls.open if calls else NEVER
        groups = {
            _REASONING: [each for syntax in syntaxes for each in syntax.reasoning_fields(call_opener)],
            _ANSWER: reasoning.answer_fields(),
            _CALLS: [calls.field()] if calls else [],
        }
        fields = {
            f"{kind}_{number}": each | {"content_args": {"strip": False}}
            for kind, group in groups.items()
            for number, each in enumerate(group)
        }
        # Of the prompt, only an opening tag at its very end is part of the reply.
        opening = "|".join(re.escape(each.open) for each in syntaxes if isinstance(each, Tags)) or NEVER
        anchor = rf"\A.*?(?=(?:{opening})\s*\Z|\Z)"
        start = "" if isinstance(reasoning, Tags) else reasoning.start
        tags = [tag for each in syntaxes if isinstance(each, Tags) for tag in (each.open, each.close)]
        template = {"start_anchor_pattern": anchor, "fields": fields}
        return cls(template, calls.read, start) if calls else cls(template, list, start, tags)

    @classmethod
    def published(cls, template: dict[str, Any]) -> Self:
        """For the `response_template` that comes with a tokenizer."""
        return cls(
            template, lambda value: [each["function"] for each in (value if isinstance(value, list) else [value])]
        )

    def parse(self, context: str, reply: str, tools: Schemas) -> ParsedReply:
        """`context` is the end of the prompt. Raises ValueError for a malformed call, or a reply of too many parts."""
        text = self._start + self._begun_by(context) + reply
        if self._tags and not any(tag[0] in text and tag in text for tag in self._tags):  # one letter is found faster
            return ParsedReply(reply)
        found = (match for marker in self._markers for match in marker.finditer(text))
        if not (num_parts := sum(1 for _ in islice(found, MAX_PARTS_IN_A_REPLY + 1))):
            return ParsedReply(reply)
        if num_parts > MAX_PARTS_IN_A_REPLY:
            raise ValueError(f"a reply may hold {MAX_CALLS_IN_A_REPLY} calls at most")
        try:
            return self._parse(text, tools)
        except (KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"{error!r:.200}") from None

    def _parse(self, text: str, tools: Schemas) -> ParsedReply:
        parser = ResponseParser(self._template, prefix="", tools=[*tools])
        answers, thoughts, calls = {"": ""}, [], []
        for event in parser.feed(text) + parser.finalize()[1]:
            if event["type"] != "region_close":
                continue
            if event["field"].startswith(_CALLS):
                found = self._read_calls(event["value"])
                calls += found
                answers[""] = "" if found else event["value"]  # it only looked like a call
            elif not event["field"].startswith(_ANSWER):
                thoughts.append(event["value"].strip())
            elif event["value"].strip() and not calls:  # of several, the last in the last of the fields is the answer
                answers[event["field"]] = event["value"]
        content = answers[max(answers)].removeprefix(self._start).strip()
        return ParsedReply(content, "\n".join(filter(None, thoughts)), _checked(calls, tools))


def answer_of_any_model(reply: str) -> str:
    """For a model whose template is not at hand, such as a judge: the reply itself shows its syntax."""
    return ReplyParser.of(syntax_shown_by(reply) or THINK).parse("", reply, []).content


def _checked(calls: list[Call], tools: Schemas) -> list[Call]:
    if len(calls) > MAX_CALLS_IN_A_REPLY:
        raise ValueError(f"a reply may hold {MAX_CALLS_IN_A_REPLY} calls at most")
    if not all(isinstance(call["name"], str) and isinstance(call["arguments"], dict) for call in calls):
        raise ValueError("it needs a name, and its arguments must be an object")
    calls = [{"name": call["name"], "arguments": with_types(call["name"], call["arguments"], tools)} for call in calls]
    json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()  # half of a surrogate pair raises
    return calls
