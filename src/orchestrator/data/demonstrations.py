"""A row as a conversation, and which of its messages are taught."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.data.columns import MISSING, BadRow, Row, names_in, shown, value_of
from orchestrator.data.loss_marks import is_learnt
from orchestrator.data.messages import Messages, as_messages
from orchestrator.data.prompt_images import IMAGE_MARK
from orchestrator.data.prompts import Conversation, read_if_messages
from shared.config import EnvConfig

TRL_ANSWER = "completion"

_MESSAGE_KEY = re.compile(r"""["'](content|value|tool_calls)["']""")


@dataclass(frozen=True)
class Demonstration:
    """A conversation, and which of its messages are taught."""

    conversation: Conversation
    targets: list[int]
    prefill: str = ""  # the first words of the first target, which the prompt gave

    @classmethod
    def of_answer(cls, opening: Conversation, answer: Messages) -> "Demonstration":
        before, prefill = opening.messages, ""
        if opening.is_prefilled:
            before, prefill = before[:-1], before[-1]["content"]
            answer = [answer[0] | {"content": prefill + answer[0]["content"]}, *answer[1:]]
        whole = replace(opening, messages=before + answer, may_continue=False)
        return cls(whole, _replies_in(whole.messages, len(before)), prefill)

    @classmethod
    def of_conversation(cls, conversation: Conversation) -> "Demonstration":
        return cls(replace(conversation, may_continue=False), _replies_in(conversation.messages, 1))

    def rewritten(self, messages: Messages) -> "Demonstration":
        """With other messages, among which are the same replies in the same order."""
        old, new = (
            [index for index, message in enumerate(each) if message["role"] == "assistant"]
            for each in (self.conversation.messages, messages)
        )
        targets = [now for before, now in zip(old, new, strict=True) if before in self.targets]
        return replace(self, conversation=replace(self.conversation, messages=messages), targets=targets)

    def up_to(self, index: int) -> Conversation:
        messages = self.conversation.messages[:index]
        num_images = sum(message["content"].count(IMAGE_MARK) for message in messages)
        return replace(self.conversation, messages=messages, images=self.conversation.images[:num_images])


def answer_columns(env: EnvConfig) -> list[str]:
    return [env.answer_column] + [TRL_ANSWER] * (not env.first_changed("answer_column"))


def answer_in(row: Row, env: EnvConfig, prompt: Messages) -> Messages | None:
    """The messages that follow `prompt`, or None if the row has no answer. A text or a number is the assistant's."""
    name = next((name for name in answer_columns(env) if value_of(row, name) is not MISSING), None)
    if name is None and env.first_changed("answer_column"):
        raise BadRow(f"has no column {env.answer_column!r}, which is answer_column. Its columns are {names_in(row)}")
    if name is None:
        return None
    answer: Any = value_of(row, name)
    if isinstance(answer, str) and _MESSAGE_KEY.search(answer):  # other JSON is a text to teach
        answer = read_if_messages(answer)
    if isinstance(answer, list) and answer and all(isinstance(each, dict) for each in answer):
        messages = as_messages(answer)
        messages = messages[len(prompt) :] if messages[: len(prompt)] == prompt else messages  # as in preference data
        if not messages or messages[0]["role"] in ("user", "system"):
            raise BadRow(
                f"has messages in the column {name!r} that do not answer its prompt. If they are the whole "
                "conversation, give that column as prompt_column"
            )
        return messages
    if isinstance(answer, dict) and "role" in answer:
        return as_messages([answer])
    if not isinstance(answer, str | int | float) or answer != answer or not str(answer).strip():
        raise BadRow(
            f"has {shown(answer)} in the column {name!r}, where the answer to teach is one text, a number or "
            f"a list of messages. Its columns are {names_in(row)}"
        )
    return [{"role": "assistant", "content": answer if isinstance(answer, str) else json.dumps(answer)}]


def _replies_in(messages: Messages, start: int) -> list[int]:
    return [
        index
        for index, message in enumerate(messages[start:], start)
        if message["role"] == "assistant"
        and is_learnt(message, index + 1)
        and (message["content"] or "tool_calls" in message)
    ]
