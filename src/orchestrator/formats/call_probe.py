"""Finding out how a model writes tool calls, by reading back one that its chat template wrote."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.data.messages import assistant_message, results_of
from orchestrator.data.prompts import Conversation
from orchestrator.formats import calls
from orchestrator.formats.parser import ReplyParser
from orchestrator.formats.template import MARK, OTHER_MARK, ChatTemplate
from shared.errors import InputError

CALL = {"name": "its_name", "arguments": {"argument": "value"}}  # a prompt may show it to the model, as an example
_PARAMETERS = {
    "type": "object",
    "properties": {"argument": {"type": "string", "description": "?"}},
    "required": ["argument"],
}
TOOLS = [{"type": "function", "function": {"name": CALL["name"], "description": "?", "parameters": _PARAMETERS}}]
QUESTION = {"role": "user", "content": "?"}


@dataclass(frozen=True)
class CallFormat:
    """How the model is expected to call tools."""

    parser: ReplyParser
    example: str  # of a call
    write: calls.Writer | None = None  # unless the template does that


def shows_calls(template: ChatTemplate) -> bool:
    """Whether a conversation keeps a call and its result."""
    reply = assistant_message("", [CALL | {"arguments": {"argument": MARK}}])
    messages = [QUESTION, reply, *results_of(reply, [OTHER_MARK])]
    text = template.try_render(messages, tools=TOOLS if template.shows_tools else None)
    return MARK in text and OTHER_MARK in text


def format_in_text(template: ChatTemplate) -> CallFormat:
    """For a template that writes no calls. If it lists no tools either, the format is Tandem's plain one."""
    own, sign = template.tokenizer.own, "<tool_call>"
    if template.shows_tools:
        signs = (
            each for text in (str(own.chat_template), own.get_added_vocab()) for each in calls.IN_TEXT if each in text
        )
        if not (sign := next(signs, "")):
            raise InputError(
                f"tools: the chat template of {template.tokenizer.model.name} lists tools, but does not show how to "
                "call one. Give it a template that writes `tool_calls`, or read the calls in an environment class."
            )
    syntax, write = calls.IN_TEXT[sign]
    return CallFormat(ReplyParser.of(template.reasoning, syntax), write([CALL | {"name": "its name"}]), write)


def format_of_template(template: ChatTemplate) -> CallFormat:
    """Raises InputError if no parser gets the call back."""
    reply, model = assistant_message("", [CALL]), template.tokenizer.model.name
    opening = Conversation([QUESTION], TOOLS if template.shows_tools else [])
    shown = (template.shown_reply(opening, [reply, *results_of(reply, [OTHER_MARK])]) or "").partition(OTHER_MARK)[0]
    if not (stop := template.first_stop(shown)):
        raise InputError(
            f"tools: no stop token of {model} ends a tool call, which looks like {shown!r:.200}. "
            "Add the token that does to model.overrides.eos_token_id."
        )
    written = shown[: stop[0]]
    example = ReplyParser.of(template.reasoning).parse("", written, []).content.strip()
    for parser in _candidates(template, example):
        with suppress(ValueError):
            parsed = parser.parse("", written, TOOLS)
            if parsed.calls == [CALL] and not parsed.content:
                return CallFormat(parser, example)
    raise InputError(
        f"tools: Tandem cannot read the tool calls of {model}, which look like {example!r:.200}. "
        "Give its tokenizer a `response_template`, or read them in an environment class."
    )


def _candidates(template: ChatTemplate, example: str) -> Iterator[ReplyParser]:
    for syntax in calls.SYNTAXES.values():
        yield ReplyParser.of(template.reasoning, syntax)
    if published := getattr(template.tokenizer.own, "response_template", None):
        yield ReplyParser.published(published)
    before_json, closer = example.partition("{")[0], example.rpartition("}")[2].strip().removeprefix("]").strip()
    opener, name, separator = (part.strip() for part in before_json.partition(str(CALL["name"])))
    if opener := opener if name else opener.removesuffix("[").strip():
        inferred = calls.name_then_json(opener, separator, closer) if name else calls.json_after(opener, closer)
        yield ReplyParser.of(template.reasoning, inferred)
