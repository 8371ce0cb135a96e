"""From a conversation to the text that the model sees, with nothing lost and no turn forged on the way."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jinja2

from orchestrator.data.columns import BadRow
from orchestrator.data.inline_images import PLACE
from orchestrator.data.messages import REASONING, REASONING_KEYS, Message, Messages, with_arguments_as_text
from orchestrator.data.prompt_images import IMAGE_MARK
from orchestrator.data.prompts import Conversation
from orchestrator.data.tokenizer import Escaper, Tokenizer
from orchestrator.formats.reasoning import THINK, ReasoningSyntax, Tags, syntax_shown_by
from shared.config.model_files import has_file
from shared.errors import InputError

MARK, OTHER_MARK = "tandemMark7f3a", "tandemOther7f3a"  # each stands for some words, to find where a template puts them
MAX_SHAPES = 1000

_ANY_ID = "call00000"
_QUESTION = {"role": "user", "content": MARK}
_ANSWER = {"role": "assistant", "content": MARK}
_ANY_TOOL = {
    "type": "function",
    "function": {"name": MARK, "description": "", "parameters": {"type": "object", "properties": {}}},
}
_KNOWN_MARKERS = (
    *("<|im_start|>", "<|im_end|>", "<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>"),
    *("<|system|>", "<|user|>", "<|assistant|>", "[INST]", "[/INST]", "<bos>", "<start_of_turn>"),
)


class ChatTemplate:
    """One way to lay out a conversation: the model's chat template, or plain paragraphs if it has none."""

    def __init__(
        self, tokenizer: Tokenizer, use_template: bool = True, template_args: dict[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.has_template = use_template and bool(tokenizer.own.chat_template)
        if use_template and not self.has_template and has_file(tokenizer.model.name, "tekken.json"):
            raise InputError(
                f"model.name: {tokenizer.model.name} has Mistral's tekken.json and no chat template, so it would be "
                "prompted as plain text. Add a chat_template.jinja, or set use_chat_template = false for a base model."
            )
        self.template_args = template_args or {}
        self._frames: dict[str, int] = {}
        self._needs_parts = False  # the templates of some models that see take no plain text as a message's content
        if self.has_template and MARK not in self.try_render([_QUESTION]):
            self._needs_parts = True
            self._needs_parts = MARK in self.try_render([_QUESTION])
        self.shows_tools = MARK in self.try_render([{"role": "user", "content": "?"}], tools=[_ANY_TOOL])

        added = {token.content: token.special for token in tokenizer.own.added_tokens_decoder.values()}
        own = syntax_shown_by(str(tokenizer.own.chat_template)) or self._inferred_tags() or syntax_shown_by(str(added))
        own = own if self.has_template or isinstance(own, Tags) else None  # only a template begins a channel
        self.can_reason = own is not None
        self.reasoning: ReasoningSyntax = own or THINK
        self.tags = self.reasoning if isinstance(self.reasoning, Tags) else THINK

        # The less that a text's author is trusted to mean a control token, the more of them are escaped.
        frame = self.try_render([_QUESTION, _ANSWER, _QUESTION], for_reply=False)
        frame += self.try_render([{"role": "system", "content": MARK}, _QUESTION], for_reply=False)
        frame = frame.replace(self.tags.open, "").replace(self.tags.close, "")  # they end no turn
        turn = {token for token in added if self.has_template and (token in frame or token in tokenizer.stop_texts)}
        special = turn | {token for token, is_special in added.items() if is_special}
        self.escape_data, self.escape_answer = Escaper(turn), Escaper(special)
        self.escape_result = Escaper(special | {token for token in added if token in str(tokenizer.own.chat_template)})
        markers = [*_KNOWN_MARKERS, *filter(str.strip, turn)]
        self._marker = re.compile("|".join(map(re.escape, markers)))
        head, _, tail = self.try_render([_QUESTION]).partition(MARK)
        frame_ends = [head.strip().rpartition("\n")[2], tail.strip()]
        self._user_frame = frame_ends if min(map(len, frame_ends)) > 4 else []
        self.signs_of_template = markers + self._user_frame[1:]  # a text that `is_templated` has one of them

    def render(self, conversation: Conversation, *, for_reply: bool = True) -> str:
        """Control tokens that the messages spell are escaped, for `encode` or `as_written`."""
        messages, tools = conversation.messages, self.escape_data(conversation.tools)
        messages = [(self.escape_result if each["role"] == "tool" else self.escape_data)(each) for each in messages]
        if conversation.images:
            self.require_sight()
        if not self.has_template:
            return "\n\n".join(message["content"] for message in messages)
        is_continued = for_reply and conversation.is_prefilled
        if is_continued and self.tag_left_open(prefill := messages[-1]["content"]):
            # As a message, it would come after an empty block of reasoning that the template adds.
            opening = self.render(replace(conversation, messages=conversation.messages[:-1]))
            return self.without_reasoning_tags(opening) + str(prefill)
        options = self.template_args | conversation.template_args | ({"tools": tools} if tools else {})
        options |= {"add_generation_prompt": for_reply and not is_continued, "continue_final_message": is_continued}
        return self._apply(messages, len(conversation.images), options)

    def require_sight(self) -> None:
        self.tokenizer.require_sight()
        if not self.has_template:
            raise BadRow("has images, which need the model's chat template")

    def try_render(self, messages: Messages, *, for_reply: bool = True, **options: Any) -> str:
        """The template's text for a made-up conversation, or nothing if it refuses that."""
        with suppress(Exception):  # a template may raise anything
            options = self.template_args | options | {"add_generation_prompt": for_reply}
            return self._apply(messages, 0, options) if self.has_template else ""
        return ""

    def encode(self, texts: list[str], *, is_start: bool = True) -> list[list[int]]:
        return self.tokenizer.encode(texts, with_bos=is_start and not self.has_template)  # a template writes its own

    def tag_left_open(self, text: str) -> str:
        """The opening tag, if these first words of a reply are in the middle of its reasoning."""
        return next(
            (each.open for each in (self.tags, THINK) if text.startswith(each.open) and each.close not in text), ""
        )

    def without_reasoning_tags(self, prompt: str) -> str:
        """Many templates end a prompt by opening the reasoning, or with an empty block that turns it off."""
        for tag in (self.tags.close, self.tags.open):
            if prompt.rstrip().endswith(tag):
                prompt = prompt.rstrip().removesuffix(tag)
        return prompt

    def asked_and_shown(self, opening: Conversation, later: Messages) -> tuple[str, str]:
        """What follows the last words of `opening`: when a reply is asked for, and when `later` is there.

        A template may write the earlier messages differently in the two, so their texts need not begin alike.
        """
        *before, last = opening.messages
        marked = replace(opening, messages=[*before, last | {"content": last["content"] + MARK}], images=())
        whole = replace(marked, messages=marked.messages + later)
        return self.render(marked).partition(MARK)[2], self.render(whole, for_reply=False).partition(MARK)[2]

    def shown_reply(self, opening: Conversation, later: Messages) -> str | None:
        """The text of `later` after the header that asks for a reply. None if its reply comes after another header."""
        asked, shown = self.asked_and_shown(opening, later)
        header = self.without_reasoning_tags(asked)
        return shown.removeprefix(header) if shown.startswith(header) else None

    def first_stop(self, text: str) -> tuple[int, str] | None:
        """The place and the text of the first token in it that ends a reply."""
        return min(((text.index(stop), stop) for stop in self.tokenizer.stop_texts if stop in text), default=None)

    def check(self, conversation: Conversation) -> int:
        """Raises BadRow if some of it would not reach the model as meant. Returns a bound on its length in bytes."""
        for message in conversation.messages:
            if message["role"] == "user" and self.is_templated(message["content"]):
                raise BadRow(
                    f"has a prompt that is in a chat template already: {message['content'][:60]!r}. Give the plain "
                    "messages, or set use_chat_template = false to use the text as it is"
                )
        return self.check_shape(conversation) + len(json.dumps([conversation.messages, conversation.tools]))

    def is_templated(self, text: str) -> bool:
        """It begins with a marker and has another, or it has the text that the template puts around a question."""
        if (first := self._marker.match(text := text.lstrip())) and self._marker.search(text, first.end()):
            return self.has_template
        return bool(frame := self._user_frame) and frame[0] in text and frame[1] in text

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

    def _apply(self, messages: Messages, num_images: int, options: dict[str, Any]) -> str:
        def apply(messages: Messages) -> str:
            # Templates differ in what they call the reasoning.
            named = [
                each | dict.fromkeys(REASONING_KEYS, each[REASONING]) if REASONING in each else each
                for each in messages
            ]
            parts = self._with_parts(named, num_images)
            return str(self.tokenizer.own.apply_chat_template(parts, **options | {"tokenize": False}))

        try:
            return apply(messages)
        except TypeError:  # some templates join a call's arguments to text
            return apply([with_arguments_as_text(each) for each in messages])
        except jinja2.TemplateError:
            # gpt-oss's needs a description of each tool, and has one place for reasoning and the words before a call.
            tools = [each | {"function": {"description": ""} | each["function"]} for each in options.get("tools") or []]
            options = options | ({"tools": tools} if tools else {})
            return apply([_with_words_as_reasoning(each) for each in messages])

    def _inferred_tags(self) -> Tags | None:
        """For a family that no syntax here describes: what its template writes around the reasoning."""
        text = self.try_render([{"role": "user", "content": "?"}, _ANSWER | {REASONING: OTHER_MARK}], for_reply=False)
        tag = r"<[^<>]+>|\[[^\[\]]+\]"
        found = re.search(rf"({tag})(\s*){OTHER_MARK}\s*(\S.*?)(\s*){MARK}", text, re.DOTALL)
        return Tags(found[1], found[3], found[2], found[4]) if found else None

    def _with_parts(self, messages: Messages, num_images: int) -> Messages:
        """The first `num_images` marks become image parts, as does the place of each inline image."""
        changed = []
        for message in messages:
            pieces = message["content"].split(IMAGE_MARK, num_images)
            num_images -= len(pieces) - 1
            first, *rest = PLACE.join(pieces).split(PLACE)
            parts = [{"type": "text", "text": first}]
            parts += [part for text in rest for part in ({"type": "image"}, {"type": "text", "text": text})]
            kept = [part for part in parts if part.get("text") != ""] or parts
            changed.append(message | {"content": kept} if rest or self._needs_parts else message)
        return changed


def _with_words_as_reasoning(message: Message) -> Message:
    if not (message["content"] and message.get(REASONING) and "tool_calls" in message):
        return message
    return message | {"content": "", REASONING: f"{message[REASONING]}\n{message['content']}"}
