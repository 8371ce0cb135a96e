"""From a conversation to the text that the model sees, with nothing lost and no turn forged on the way."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator.data.columns import BadRow
from orchestrator.data.messages import Message, Messages, with_arguments_as_text, with_guide
from orchestrator.data.prompt_images import IMAGE_MARK
from orchestrator.data.prompts import Conversation
from orchestrator.data.tokenizer import Escaper, Tokenizer

MARK = "tandemMark7f3a"  # stands for some words, to find where a template puts them
PLAIN_TOOL_CALL = "<tool_call>"
MAX_SHAPES = 1000

_PLAIN_GUIDE = (
    "These tools are available:\n{tools}\nTo use one, write "
    '<tool_call>{{"name": "its name", "arguments": {{"argument": "value"}}}}</tool_call>'
)
_ESCAPE_MARK = Escaper([MARK])
_ANY_ID = "call00000"
_QUESTION = {"role": "user", "content": MARK}
_ANY_TOOL = {
    "type": "function",
    "function": {"name": MARK, "description": "", "parameters": {"type": "object", "properties": {}}},
}
_KNOWN_MARKERS = (
    r"<\|(?:im_start|im_end|begin_of_text|start_header_id|eot_id|system|user|assistant)\|>"
    r"|\[/?INST\]|<bos>|<start_of_turn>"
)


class Chat:
    """One way to lay out a conversation: the model's chat template, or plain paragraphs if it has none."""

    def __init__(
        self, tokenizer: Tokenizer, use_template: bool = True, template_args: dict[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.has_template = use_template and bool(tokenizer.own.chat_template)
        self._template_args = template_args or {}
        self._frames: dict[str, int] = {}
        self._needs_parts = False  # the templates of some models that see take no plain text as a message's content
        self._needs_parts = tokenizer.sees and MARK not in self._try([_QUESTION])
        self.knows_tools = self._try([{"role": "user", "content": "?"}], tools=[_ANY_TOOL]).count(MARK) > 0

        # The less that a text's author is trusted to mean a control token, the more of them are escaped.
        added = {token.content: token.special for token in tokenizer.own.added_tokens_decoder.values()}
        dialogue = [_QUESTION, {"role": "assistant", "content": MARK}, _QUESTION]
        frame = self._try(dialogue, for_reply=False) + self._try(
            [{"role": "system", "content": MARK}, _QUESTION], for_reply=False
        )
        turn = {token for token in added if self.has_template and (token in frame or token in tokenizer.stop_texts)}
        special = turn | {token for token, is_special in added.items() if is_special}
        self._escape_data, self.escape_answer = Escaper(turn), Escaper(special)
        self.escape_result = Escaper(special | {token for token in added if token in str(tokenizer.own.chat_template)})
        self._marker = re.compile("|".join([_KNOWN_MARKERS, *(re.escape(token) for token in turn if token.strip())]))
        head, _, tail = self._try([_QUESTION]).partition(MARK)
        self._user_frame = (head.strip().rpartition("\n")[2], tail.strip())

    def render(self, conversation: Conversation, *, for_reply: bool = True) -> str:
        """Control tokens that the messages spell are escaped, for `encode` or `as_written`."""
        messages, tools = conversation.messages, self._escape_data(conversation.tools)
        messages = [(self.escape_result if each["role"] == "tool" else self._escape_data)(each) for each in messages]
        if conversation.images:
            self.tokenizer.require_sight()
            if not self.has_template:
                raise BadRow("has images, which need the model's chat template")
        if tools and not self.knows_tools:
            messages, tools = with_tool_guide(messages, tools), []
        if not self.has_template:
            return "\n\n".join(message["content"] for message in messages)
        is_continued = for_reply and conversation.is_prefilled
        if is_continued and (prefill := messages[-1]["content"]).startswith("<think>") and "</think>" not in prefill:
            # As a message, it would come after an empty block of reasoning that the template adds.
            opening = self.render(replace(conversation, messages=conversation.messages[:-1]))
            return re.sub(r"<think>\s*(?:</think>\s*)?$", "", opening) + str(prefill)
        options = self._template_args | conversation.template_args | ({"tools": tools} if tools else {})
        options |= {"add_generation_prompt": for_reply and not is_continued, "continue_final_message": is_continued}
        messages = self._with_parts(messages, len(conversation.images))
        try:
            return str(self.tokenizer.own.apply_chat_template(messages, **options | {"tokenize": False}))
        except TypeError:  # some templates join a call's arguments to text
            messages = [with_arguments_as_text(each) for each in messages]
            return str(self.tokenizer.own.apply_chat_template(messages, **options | {"tokenize": False}))

    def encode(self, texts: list[str], *, is_start: bool = True) -> list[list[int]]:
        return self.tokenizer.encode(texts, with_bos=is_start and not self.has_template)  # a template writes its own

    def check(self, conversation: Conversation) -> int:
        """Raises BadRow if some of it would not reach the model as meant. Returns a bound on its length in bytes."""
        for message in conversation.messages:
            if self.has_template and message["role"] == "user" and self._is_templated(message["content"]):
                raise BadRow(
                    f"has a prompt that is in a chat template already: {message['content'][:60]!r}. Give the plain "
                    "messages, or set use_chat_template = false to use the text as it is"
                )
        return self.check_shape(conversation) + len(json.dumps([conversation.messages, conversation.tools]))

    def between(self, opening: Conversation, stand_in: Message, answers: Messages) -> str:
        """The text from the end of a reply, its stop token included, through `answers` to the start of the next.

        The reply is never rendered again: a template may drop its reasoning, and its ids may be split unusually.
        `stand_in` is a message of the same kind that holds MARK.
        """
        before = [*opening.messages[: -1 if opening.is_prefilled else None], stand_in]

        def after_mark(messages: Messages) -> str:
            return self.render(replace(opening, messages=before + messages)).rpartition(MARK)[2]

        self.check_shape(replace(opening, messages=before + answers), first=len(before))
        blank = after_mark([message | {"content": "."} for message in answers])
        end_of_reply = min((blank.index(stop) for stop in self.tokenizer.stop_texts if stop in blank), default=0)
        # An answer that spelled MARK would move the cut.
        answers = self.escape_answer(_ESCAPE_MARK(answers))
        return after_mark(answers)[end_of_reply:].encode(errors="replace").decode()

    def check_shape(self, conversation: Conversation, first: int = 0) -> int:
        """Render it with a mark in place of each text, once for each shape, and see that every mark comes out."""
        marked = []
        wanted: dict[str, str] = {}
        for index, message in enumerate(conversation.messages):
            which, mark = f"message {index + 1}, whose role is {message['role']!r}", f"{MARK}x{index}x"
            marks = {mark: which} if message["content"] else {}
            own = {"role": message["role"], "content": mark if message["content"] else ""}
            for number in range(len(message.get("tool_calls", []))):
                function = {"name": f"{MARK}y{index}y{number}y", "arguments": {"value": "1"}}
                own.setdefault("tool_calls", []).append({"type": "function", "id": _ANY_ID, "function": function})
                marks[f"{MARK}y{index}y{number}y"] = f"a tool call of {which}"
            marked.append(own | ({"tool_call_id": _ANY_ID, "name": "name"} if message["role"] == "tool" else {}))
            wanted |= marks if index >= first else {}
        shape = replace(conversation, messages=marked, tools=[_ANY_TOOL] * bool(conversation.tools), images=())
        if (key := repr((shape, first))) not in self._frames:
            text = self.render(shape)
            if dropped := next((which for mark, which in wanted.items() if mark not in text), None):
                raise BadRow(f"has a conversation from which the chat template drops {dropped}")
            if len(self._frames) >= MAX_SHAPES:  # an agent's histories come in any number of them
                self._frames.clear()
            self._frames[key] = len(text.encode())
        return self._frames[key]

    def _with_parts(self, messages: Messages, num_images: int) -> Messages:
        """The first `num_images` marks become image parts."""
        changed = []
        for message in messages:
            first, *rest = message["content"].split(IMAGE_MARK, num_images)
            num_images -= len(rest)
            parts = [{"type": "text", "text": first}]
            parts += [part for text in rest for part in ({"type": "image"}, {"type": "text", "text": text})]
            kept = [part for part in parts if part.get("text") != ""] or parts
            changed.append(message | {"content": kept} if rest or self._needs_parts else message)
        return changed

    def _is_templated(self, text: str) -> bool:
        """It begins with a marker and has another, or it has the text that the template puts around a question."""
        if (first := self._marker.match(text := text.lstrip())) and self._marker.search(text, first.end()):
            return True
        return all(len(part) > 4 and part in text for part in self._user_frame)

    def _try(self, messages: Messages, *, for_reply: bool = True, **options: Any) -> str:
        """The template's text for a made-up conversation, or nothing if it refuses that."""
        with suppress(Exception):  # a template may raise anything
            options = self._template_args | options | {"tokenize": False, "add_generation_prompt": for_reply}
            messages = self._with_parts(messages, 0)
            return str(self.tokenizer.own.apply_chat_template(messages, **options)) if self.has_template else ""
        return ""


def with_tool_guide(messages: Messages, tools: list[dict[str, Any]]) -> Messages:
    """For a template that knows no tools: the system message describes them, and how to call one."""
    guide = _PLAIN_GUIDE.format(tools="\n".join(json.dumps(schema["function"]) for schema in tools))
    return with_guide(messages, guide)


def beyond(text: str, other: str) -> str:
    """`text`, from where the two first differ."""
    return text[len(os.path.commonprefix([text, other])) :]  # noqa: RUF071
