"""Checking every row's prompt quickly: what a row's outline decides is checked once, and the words in each row."""

import json
import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.data.columns import Row
from orchestrator.data.files import parse_json
from orchestrator.data.outline import as_format, outline_of, pattern_of, stand_in_for
from orchestrator.data.prompts import Conversation, Prompts
from orchestrator.formats.template import ChatTemplate

MAX_OUTLINES = 512
MAX_PATTERN = 4000  # characters, or about 30 texts. With 200, matching is slower than parsing the rows.

_ONE_TEXT = re.compile(r"\{\d+\}")  # as a format


class _Layout(NamedTuple):
    """The conversation of an outline that has passed."""

    messages: list[tuple[str, str]]  # each role, with a format for its content
    room: int  # for the bytes of the contents


class PromptCheck:
    """Passes most rows without the chat template or the tokenizer. Any other row gets `check` itself.

    `check` raises for a bad row, and gives a good one's conversation, if it has one.
    """

    def __init__(self, prompts: Prompts, chat: ChatTemplate, check: Callable[[Row], Conversation | None]) -> None:
        self._prompts, self._chat, self._check = prompts, chat, check
        self._layout_of = lru_cache(MAX_OUTLINES)(self._check_outline)
        self._max_len, self._has_template = chat.tokenizer.model.max_prompt_len, prompts.has_template
        self._signs_of_template = "|".join(re.escape(json.dumps(each)[1:-1]) for each in chat.signs_of_template)

    def passes_unread(self, rows: pa.Array) -> NDArray[np.bool_]:
        """Which of these rows are sure to pass, as their JSON shows with no parsing.

        Those have the outline of the first, are too short to overflow, and have no part of a chat template in them.
        """
        outline = outline_of(parse_json(rows[0].as_py()), [])
        if (room := self._room_for_texts(outline)) is None or len(pattern := pattern_of(outline)) > MAX_PATTERN:
            return np.zeros(len(rows), bool)
        is_alike = pc.match_substring_regex(rows, f"^{pattern}$")
        is_plain = pc.invert(pc.match_substring_regex(rows, self._signs_of_template))
        fits = pc.less_equal(pc.binary_length(rows), room)  # a text has no more bytes than its JSON
        return np.asarray(pc.and_(pc.and_(is_alike, is_plain), fits))

    def _room_for_texts(self, outline: Hashable) -> int | None:
        """In bytes. None unless each message is the same in all rows, or is a whole text that no other message has."""
        if self._has_template or self._chat.tokenizer.takes_images or not (layout := self._layout_of(outline)):
            return None
        own = [content for _, content in layout.messages if _ONE_TEXT.fullmatch(content)]
        try:
            fixed = [content.format() for _, content in layout.messages if content not in own]
            room = layout.room - len("".join(fixed).encode())
        except (IndexError, UnicodeEncodeError):  # a text among other words, or half of a surrogate pair
            return None
        return None if len(set(own)) < len(own) or any(map(self._chat.is_templated, fixed)) else room

    def unless_sure_to_fit(self, row: Row) -> Conversation | None:
        """Its conversation, if that has yet to be measured. A token has at least one byte."""
        if self._passes_by_outline(row) or not (conversation := self._check(row)):
            return None
        is_plain = conversation.is_plain
        return None if self._chat.check(conversation) <= self._max_len and is_plain else conversation

    def _passes_by_outline(self, row: Row) -> bool:
        texts: list[str] = []
        if not (layout := self._layout_of(outline_of(row, texts))):
            return False
        messages, room = [(role, content.format(*texts)) for role, content in layout.messages], layout.room
        if self._has_template:  # Jinja may do anything with the words
            messages.append(("user", str(self._prompts.as_given(row))))
        for role, content in messages:
            room -= len(content.encode())
            if role == "user" and self._chat.is_templated(content):
                return False
        if messages and self._chat.tokenizer.takes_images:
            conversation = Conversation([{"role": role, "content": content} for role, content in messages])
            self._prompts.refuse_unused_images(row, conversation)
        return room >= 0

    def _check_outline(self, outline: Hashable) -> _Layout | None:
        """None if it fails, or if more than the messages' words goes to the chat template."""
        with suppress(Exception):  # the row itself then shows what is wrong, if anything
            if not (conversation := self._check(stand_in := stand_in_for(outline))):
                return _Layout([], 0)
            messages = [(each["role"], each["content"]) for each in conversation.messages]
            if self._has_template and messages.pop() != ("user", self._prompts.as_given(stand_in)):
                return None
            if conversation.is_plain and not conversation.template_args:
                formats = [(role, as_format(content)) for role, content in messages]
                return _Layout(formats, self._max_len - self._chat.check_shape(conversation))
        return None
