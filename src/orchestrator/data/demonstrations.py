"""A row as a conversation, and which of its messages are taught."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.data.columns import MISSING, BadRow, Row, is_scalar, names_in, shown, unquoted, value_of
from orchestrator.data.loss_marks import doubtful_marks_beside, is_learnt
from orchestrator.data.messages import REASONING, Messages, as_messages
from orchestrator.data.prompt_images import IMAGE_MARK
from orchestrator.data.prompts import Conversation, read_if_messages
from shared.config import EnvConfig
from shared.runtime.logs import log

TRL_ANSWER = "completion"

_MESSAGE_KEY = re.compile(r"""["'](content|value|tool_calls)["']""")
# Even a word or a number under these names is likely to be part of the problem or its solution.
_TELLING_NAME = re.compile(
    r"instruction|input|context|system|question|passage|document|history|reasoning(_content)?|thinking|rationale|cot"
    r"|choices|options|((choice|option)_?)?[a-e]|(choice|option)_?\d",
    re.IGNORECASE,
)
_PROSE = re.compile(r"(\S+\s+){4}\S|[^\x00-\x7f]{8}")  # less is rather a label, a source or an id


@dataclass(frozen=True)
class Demonstration:
    """A conversation, and which of its messages are taught."""

    conversation: Conversation
    targets: list[int]
    prefill: str = ""  # the first words of the first target, which the prompt gave

    @classmethod
    def of_answer(cls, opening: Conversation, answer: Messages, *, may_be_empty: bool = False) -> "Demonstration":
        """With `may_be_empty`, a last reply that says nothing is taught as its stop token."""
        before, prefill = opening.messages, ""
        if opening.is_prefilled:
            before, prefill = before[:-1], before[-1]["content"]
            answer = [answer[0] | {"content": prefill + answer[0]["content"]}, *answer[1:]]
        whole = replace(opening, messages=before + answer, may_continue=False)
        is_empty = may_be_empty and answer[-1] == {"role": "assistant", "content": ""}
        return cls(whole, _replies_in(whole.messages, len(before)) + [len(whole.messages) - 1] * is_empty, prefill)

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
    if not (is_scalar(answer) and str(answer).strip()):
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


@dataclass
class UnreadColumns:
    """A demonstration is a row's conversation and nothing else. This names what it would leave behind.

    That is the columns with text that is in no message of their row, and those that look like marks for the loss.
    """

    env_name: str
    _texts: dict[str, None] = field(default_factory=dict)
    _marks: dict[str, None] = field(default_factory=dict)

    def note(self, row: Row, conversation: Conversation, read: set[str]) -> None:
        """Raises BadRow if a column says that some of the row is not to be learnt."""
        others = {name: cell for name, cell in row.items() if name.casefold() not in read}
        self._marks |= dict.fromkeys(doubtful_marks_beside(others))
        said = "\n".join(f"{each.get(REASONING, '')}\n{each['content']}" for each in conversation.messages)
        for name in (name for name in others if name not in self._texts):
            texts = _texts_in(unquoted(others[name]))
            is_prose_lost = any(_PROSE.search(text[:200]) and text not in said for text in texts)
            # A short one may be in a message by chance.
            is_told = all(text in said for text in texts) and len("".join(texts)) > 20
            if is_prose_lost or (texts and _TELLING_NAME.fullmatch(name) and not is_told):
                self._texts[name] = None

    def warn(self) -> None:
        if self._texts:
            log.warning(
                f"env {self.env_name}: the model never sees the text in {', '.join(map(repr, self._texts))}. If its "
                "answers depend on that, put it in the prompt with prompt_template."
            )
        if self._marks:
            log.warning(
                f"env {self.env_name}: every reply is taught alike, whatever {', '.join(map(repr, self._marks))} says. "
                'To leave one out, give its message "weight": 0.'
            )


def _texts_in(cell: Any) -> list[str]:
    if isinstance(cell, dict):
        return _texts_in([each for key, each in cell.items() if key not in ("role", "from")])
    if isinstance(cell, list):
        return [text for each in cell for text in _texts_in(each)]
    text = str(cell).strip() if is_scalar(cell) else ""
    return [text] if text else []
