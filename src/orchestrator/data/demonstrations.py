"""For supervised training: a row as a conversation, and that as tokens with loss on the assistant's alone.

Each reply is trained in the context that the chat template gives it when it is asked for, as in RL. Replies share one
sequence for as long as each context continues the one before. A template that drops earlier reasoning starts a new one.
"""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestrator.data.chat import Chat, beyond
from orchestrator.data.columns import MISSING, BadRow, Row, names_in, shown, value_of
from orchestrator.data.messages import Messages, as_messages
from orchestrator.data.prompt_images import IMAGE_MARK
from orchestrator.data.prompts import Conversation, read_if_messages
from orchestrator.data.tokenizer import as_written
from orchestrator.rollouts.rollout import TokenSequence
from shared.config import EnvConfig

TRL_ANSWER = "completion"

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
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

    def render(self, chat: Chat) -> list[tuple[str, str]]:
        """The context and the text of each target, which ends with a stop token."""
        pairs = []
        for index in self.targets:
            context = chat.render(self.up_to(index))
            reply = self._reply(chat, index, context)
            stop = min(
                (reply.index(each) + len(each) for each in chat.tokenizer.stop_texts if each in reply), default=0
            )
            pairs.append((context, reply[:stop] if stop else reply + chat.tokenizer.end_text))
        if self.prefill and (start := pairs[0][1].find(given := self.prefill.strip())) >= 0:
            context, reply = pairs[0]
            pairs[0] = context + reply[: start + len(given)], reply[start + len(given) :]
        return pairs

    def _reply(self, chat: Chat, index: int, context: str) -> str:
        message = self.conversation.messages[index]
        key = next((key for key in _REASONING_KEYS if message.get(key)), "")
        reasoning, is_thinking = str(message.get(key, "")).strip(), re.search(r"<think>\s*$", context)
        if chat.has_template:
            whole = chat.render(self.up_to(index + 1), for_reply=False)
            reply, needs_close = beyond(whole, context), is_thinking or "</think>" in message["content"]
            is_as_asked = whole.startswith(context) and ("</think>" in reply or not needs_close)
            if ("tool_calls" in message or is_as_asked) and reasoning in as_written(reply):
                return reply
        # The template shows a reply otherwise than it asks for one: it opens a block of reasoning, or drops that.
        if reasoning and ("tool_calls" in message or not is_thinking):
            raise BadRow(
                f"has {key!r} in message {index + 1}, which the chat template drops. To teach it, begin the message's "
                "content with <think>...</think>. Otherwise remove that field"
            )
        text = message["content"]
        if is_thinking:
            text = re.sub(r"^\s*<think>\s*", "", text) if "</think>" in text else f"{reasoning}\n</think>\n\n{text}"
        return str(chat.escape_answer(text))


def answer_in(row: Row, env: EnvConfig, prompt: Messages) -> Messages | None:
    """The messages that follow `prompt`, or None if the row has no answer. A text or a number is the assistant's."""
    names = [env.answer_column] + [TRL_ANSWER] * (not env.first_changed("answer_column"))
    name = next((name for name in names if value_of(row, name) is not MISSING), None)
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


def tokenize(chat: Chat, pairs: list[tuple[str, str]], shown: list[tuple[bytes, ...]]) -> tuple[TokenSequence, ...]:
    """`shown` has the images of each context. A demonstration is certain, so its log-probabilities are 0."""
    sequences: list[TokenSequence] = []
    text, num_images = None, 0
    for (context, reply), images in zip(pairs, shown, strict=True):
        if text is not None and context.startswith(text):
            added = chat.tokenizer.with_images(chat.tokenizer.encode_rest(context[len(text) :]), images[num_images:])
            start = sequences.pop().with_context(added)
        elif sequences and num_images < len(shown[-1]):  # each sequence of a rollout is trained with all its images
            raise BadRow(
                "has an image after a reply that the chat template later rewrites, as by dropping its reasoning. "
                "Make a row of each reply"
            )
        else:
            start = TokenSequence.of_prompt(chat.tokenizer.with_images(chat.encode([context])[0], images))
        ids = np.array(chat.tokenizer.encode_rest(reply), np.int32)
        sequences.append(start.with_sampled(ids, np.zeros(len(ids), np.float32)))
        text, num_images = context + reply, len(images)
    return tuple(sequences)


def for_reading(pairs: list[tuple[str, str]]) -> tuple[str, str]:
    """The first context, and all that follows it in the last sequence."""
    first, last = pairs[0][0], "".join(pairs[-1])
    return as_written(first), as_written(beyond(last, first))


def _replies_in(messages: Messages, start: int) -> list[int]:
    """OpenAI's fine-tuning format marks a message that is not to be learned with a `weight` of 0."""
    return [
        index
        for index, message in enumerate(messages[start:], start)
        if message["role"] == "assistant"
        and message.get("weight", 1) not in (0, "0")
        and (message["content"] or "tool_calls" in message)
    ]
