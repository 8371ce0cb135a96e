"""The one reading of a model's format. Episodes, rewards, the gateway and demonstrations all ask it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import groupby

from orchestrator.data.messages import REASONING, Message, Messages, assistant_message, results_of
from orchestrator.data.prompts import Conversation
from orchestrator.data.tokenizer import Escaper
from orchestrator.formats.argument_types import Schemas
from orchestrator.formats.calls import IN_TEXT, SYNTAXES, Writer, json_after, name_then_json
from orchestrator.formats.parser import ParsedReply, ReplyParser
from orchestrator.formats.template import MARK, OTHER_MARK, ChatTemplate
from shared.errors import InputError
from shared.runtime.logs import encodable, log

THINKING_ON = {"enable_thinking": True, "thinking": True}  # the variables that templates have for it

_CONTEXT_TOKENS = 64  # of a prompt, which are enough to see whether it has opened the reasoning
_ESCAPE_MARK = Escaper([MARK])
_ANSWER = assistant_message(MARK, [])
_SYSTEM = {"role": "system", "content": OTHER_MARK}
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
    write: Writer | None = None  # unless the template does that


class ChatFormat(ChatTemplate):
    """Renders a conversation, parses a reply to it, and extends the two with what comes next.

    If the template knows no tools, the system prompt describes a plain format, and results are the user's message.
    """

    # Rendering

    def render(self, conversation: Conversation, *, for_reply: bool = True) -> str:
        return super().render(self.with_tools_described(conversation), for_reply=for_reply)

    def with_tools_described(self, conversation: Conversation) -> Conversation:
        if self.shows_tools or not conversation.tools:
            return conversation
        listed = "\n".join(json.dumps(schema["function"]) for schema in conversation.tools)
        guide = f"These tools are available:\n{listed}\nTo use one, write {self.call_format.example}"
        return replace(conversation, messages=self.with_guide(conversation.messages, guide), tools=[])

    def with_guide(self, messages: Messages, guide: str) -> Messages:
        """The guide ends the system message, or begins the first one if the template has no system role."""
        first, rest = messages[0], messages[1:]
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{guide}"}, *rest]
        if self._takes([_SYSTEM, QUESTION]):
            return [{"role": "system", "content": guide}, *messages]
        return [first | {"content": f"{guide}\n\n{first['content']}"}, *rest]

    def with_one_system_message(self, messages: Messages) -> Messages:
        """Those at the start are joined, and later ones too if the template has no place for them."""
        num_leading = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
        end = num_leading if self._takes_a_later_system_message else len(messages)
        texts = [each["content"] for each in messages[:end] if each["role"] == "system"]
        rest = [each for each in messages[:end] if each["role"] != "system"] + messages[end:]
        return [{"role": "system", "content": "\n\n".join(texts)}, *rest] if texts else messages

    def for_template(self, messages: Messages) -> Messages:
        """With calls and results spelled out as text, if the template would drop them."""
        if self.writes_calls:
            return messages
        plain = []
        for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result and not self.shows_tools:
                results = (f"<tool_response>{self.escape_result(each['content'])}</tool_response>" for each in run)
                plain.append({"role": "user", "content": "\n".join(results)})
            else:
                plain += map(self._with_calls_as_text, run)
        return plain

    def _with_calls_as_text(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        assert self.call_format.write
        calls = self.call_format.write([call["function"] for call in message["tool_calls"]])
        plain = {key: message[key] for key in ("role", REASONING) if key in message}
        return plain | {"content": "\n".join(filter(None, [message["content"], calls]))}

    @cached_property
    def writes_calls(self) -> bool:
        """A template may write calls and list no tools, as DeepSeek-V3's does. The system prompt then lists them."""
        if not _shows_calls(self):
            return False
        with suppress(InputError):
            return bool(_format_of_template(self))
        return self.shows_tools

    @cached_property
    def shows_reasoning(self) -> bool:
        """Whether it writes a message's reasoning, at least in the last turn or before a call."""
        replies = (each | {REASONING: OTHER_MARK} for each in (_ANSWER, assistant_message("", [CALL])))
        return any(OTHER_MARK in self.try_render([QUESTION, each], for_reply=False, **THINKING_ON) for each in replies)

    # Parsing

    @cached_property
    def call_format(self) -> CallFormat:
        """Raises InputError if the model's calls cannot be read."""
        if self.writes_calls:
            return _format_of_template(self)
        if not self.shows_tools:
            _note_plain_format()
        return _format_in_text(self)

    def require_readable_calls(self) -> None:
        """So that a format which cannot be read is refused before anything is sampled."""
        _ = self.call_format

    def context_of(self, prompt_ids: list[int], prefill: str = "") -> str:
        """As much of a prompt as `parse` needs. `prefill` is the beginning of the reply, if the prompt has that."""
        return self.tag_left_open(prefill) or str(self.tokenizer.own.decode(prompt_ids[-_CONTEXT_TOKENS:]))

    def parse(self, reply: str, context: str = "", tools: Schemas | None = None) -> ParsedReply:
        """The reply has its special tokens, but for the stop token. Calls are looked for only if there are tools."""
        calls = []
        if tools:
            try:
                return self._without_frame(self.call_format.parser.parse(context, reply, tools))
            except ValueError as error:
                calls = [{"name": "unknown", "arguments": {}, "error": f"the tool call cannot be read: {error!s:.300}"}]
        try:
            return replace(self._without_frame(self._parser.parse(context, reply, [])), calls=calls)
        except ValueError:  # it is a loop of markers, and none of that is an answer
            return ParsedReply(reasoning=reply, calls=calls)

    # Extending

    def extend(self, opening: Conversation, reply: Message, last_id: int, answers: Messages) -> tuple[str, list[int]]:
        """From the end of a reply, through `answers`, to the start of the next: the text, and the ids to add.

        The reply is never rendered again: a template may drop its reasoning, and its ids may be split unusually.
        """
        text = self._between(opening, self._stand_in(reply), self.for_template(answers))
        [ids] = self.encode([text], is_start=False)
        if last_id in self.tokenizer.stop_token_ids:  # the model has ended its turn, with that token or another
            ends = ([last_id], self._end_of_turn)
            ids = next((ids[len(end) :] for end in ends if ids[: len(end)] == end), ids)
        return text, ids

    def keeps_reasoning(self, opening: Conversation, reply: Message, answers: Messages) -> bool:
        """Whether the template still shows what the model thought before that reply, once the answers follow."""
        thought = self._stand_in(reply) | {REASONING: OTHER_MARK}
        if not self.shows_reasoning:
            thought["content"] = f"{self.tags.open}{OTHER_MARK}{self.tags.closing()}."
        messages = [*opening.messages, thought, *self.for_template(answers)]
        return OTHER_MARK in self.render(replace(opening, messages=messages))

    def stop_text_of(self, reply: Message) -> str:
        """The stop token with which the template goes on from a reply of that kind."""
        has_calls = self.writes_calls and "tool_calls" in reply
        stop = self.first_stop(self._after_calls if has_calls else self._after_an_answer)
        return stop[1] if stop else self.tokenizer.end_text

    def _between(self, opening: Conversation, stand_in: Message, answers: Messages) -> str:
        before = [*opening.messages[: -1 if opening.is_prefilled else None], stand_in]

        def after_mark(messages: Messages) -> str:
            return self.render(replace(opening, messages=before + messages)).rpartition(MARK)[2]

        self.check_shape(replace(opening, messages=before + answers), first=len(before))
        gap = after_mark([message | {"content": OTHER_MARK} for message in answers]).partition(OTHER_MARK)[0]
        end_of_reply, _ = self.first_stop(gap) or (0, "")
        # An answer that spelled MARK would move the cut.
        answers = self.escape_answer(_ESCAPE_MARK(answers))
        return encodable(after_mark(answers)[end_of_reply:])

    def _stand_in(self, reply: Message) -> Message:
        """A message of the same kind that ends with MARK."""
        if not (self.writes_calls and "tool_calls" in reply):
            return _ANSWER
        calls = [call | {"function": call["function"] | {"arguments": {"value": MARK}}} for call in reply["tool_calls"]]
        return {"role": "assistant", "content": "", "tool_calls": calls if self._takes_several_calls else calls[-1:]}

    # What the template does, found by trying

    def _takes(self, messages: Messages) -> bool:
        return not self.has_template or OTHER_MARK in self.try_render(messages)

    @cached_property
    def _takes_a_later_system_message(self) -> bool:
        return self._takes([{"role": "system", "content": "."}, QUESTION, _ANSWER, _SYSTEM, QUESTION])

    @cached_property
    def _takes_several_calls(self) -> bool:
        reply = assistant_message("", [CALL, CALL | {"name": OTHER_MARK}])
        return self._takes([QUESTION, reply, *(each | {"name": "."} for each in results_of(reply, [".", "."]))])

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser.of(self.reasoning)

    @cached_property
    def answer_frame(self) -> tuple[str, str]:
        """What the template writes before an answer and after it, besides the reasoning and the stop token."""
        with suppress(Exception):  # a template may raise anything
            shown = self.shown_reply(Conversation([QUESTION]), [assistant_message(OTHER_MARK, [])]) or ""
            end, _ = self.first_stop(shown) or (None, "")
            before, mark, after = self._parser.parse("", shown[:end], []).content.partition(OTHER_MARK)
            return (before.strip(), after.strip()) if mark else ("", "")
        return "", ""

    def _without_frame(self, parsed: ParsedReply) -> ParsedReply:
        before, after = self.answer_frame
        if not (before or after):
            return parsed
        return replace(parsed, content=parsed.content.strip().removeprefix(before).removesuffix(after).strip())

    @cached_property
    def _after_an_answer(self) -> str:
        gap = self.try_render([QUESTION, _ANSWER, {"role": "user", "content": OTHER_MARK}]).partition(OTHER_MARK)[0]
        return gap.partition(MARK)[2]

    @cached_property
    def after_last_stop(self) -> str:
        """What the template writes after the stop token of a conversation's last answer, such as a line break."""
        text = self.try_render([QUESTION, assistant_message(OTHER_MARK, [])], for_reply=False).partition(OTHER_MARK)[2]
        return text.partition(stop[1])[2] if (stop := self.first_stop(text)) else ""

    @property
    def ends_answers(self) -> bool:
        """Whether a token that stops this model comes after an answer."""
        return self.first_stop(self._after_an_answer) is not None

    @cached_property
    def _after_calls(self) -> str:
        reply = self._stand_in(assistant_message("", [CALL]))
        gap = self.try_render([QUESTION, reply, *results_of(reply, [OTHER_MARK])]).partition(OTHER_MARK)[0]
        return gap.partition(MARK)[2]

    @cached_property
    def _end_of_turn(self) -> list[int]:
        """The marker that closes an earlier answer. Nothing if it is rather the start of the user's turn, as in GLM."""
        gap = self._after_an_answer
        _, marker = self.first_stop(gap) or (0, (re.findall(r"\A<\|\w+\|>", gap) or [""])[0])
        before, _, after = self.try_render([{"role": "user", "content": MARK}]).partition(MARK)
        return [] if marker in before and marker not in after else self.tokenizer.encode_rest(marker)


@cache
def _note_plain_format() -> None:
    log.info("The chat template has no tool format, so the system prompt describes one, with <tool_call>")


def _shows_calls(template: ChatTemplate) -> bool:
    """Whether a conversation keeps a call and its result."""
    reply = assistant_message("", [CALL | {"arguments": {"argument": MARK}}])
    messages = [QUESTION, reply, *results_of(reply, [OTHER_MARK])]
    text = template.try_render(messages, tools=TOOLS if template.shows_tools else None)
    return MARK in text and OTHER_MARK in text


def _format_in_text(template: ChatTemplate) -> CallFormat:
    """For a template that writes no calls. If it lists no tools either, the format is Tandem's plain one."""
    own, sign = template.tokenizer.own, "<tool_call>"
    if template.shows_tools:
        signs = (each for text in (str(own.chat_template), own.get_added_vocab()) for each in IN_TEXT if each in text)
        if not (sign := next(signs, "")):
            raise InputError(
                f"tools: the chat template of {template.tokenizer.model.name} lists tools, but does not show how to "
                "call one. Give it a template that writes `tool_calls`, or read the calls in an environment class."
            )
    syntax, write = IN_TEXT[sign]
    return CallFormat(ReplyParser.of(template.reasoning, syntax), write([CALL | {"name": "its name"}]), write)


def _format_of_template(template: ChatTemplate) -> CallFormat:
    """Found by reading back a call that the template wrote. Raises InputError if no parser gets it back."""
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
    for syntax in SYNTAXES.values():
        yield ReplyParser.of(template.reasoning, syntax)
    if published := getattr(template.tokenizer.own, "response_template", None):
        yield ReplyParser.published(published)
    before_json, closer = example.partition("{")[0], example.rpartition("}")[2].strip().removeprefix("]").strip()
    opener, name, separator = (part.strip() for part in before_json.partition(str(CALL["name"])))
    if opener := opener if name else opener.removesuffix("[").strip():
        inferred = name_then_json(opener, separator, closer) if name else json_after(opener, closer)
        yield ReplyParser.of(template.reasoning, inferred)
