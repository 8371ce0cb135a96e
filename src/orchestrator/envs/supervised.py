"""The episodes of supervised training. Each is a row's own demonstration, so no server is asked."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestrator.data.columns import MISSING, BadRow, Row, names_in, value_of
from orchestrator.data.demonstrations import Demonstration, answer_columns, answer_in
from orchestrator.data.messages import as_messages
from orchestrator.data.problems import Problems
from orchestrator.data.unread_columns import UnreadColumns
from orchestrator.envs.episodes import EpisodeRunner
from orchestrator.envs.row_check import checked_batches, refuse_too_long
from orchestrator.formats import teaching
from orchestrator.rewards.styles import text_style_of
from orchestrator.rollouts.generation import Sampling
from orchestrator.rollouts.rollout import Rollout
from orchestrator.rollouts.tokens import TokenPayload
from orchestrator.training.probes import Probe
from shared.config import Config


@dataclass(frozen=True, eq=False)
class Demonstrated:
    """An episode that the data gave."""

    payload: TokenPayload
    num_turns: int = 0
    failure: str | None = None

    def to_rollout(self) -> Rollout:
        return Rollout(self.payload, "stop", failure=self.failure, num_turns=self.num_turns)


@dataclass(frozen=True)
class SupervisedRunner:
    """Lays a row out exactly as `episodes` would for RL, with its system prompt, tools and images."""

    episodes: EpisodeRunner

    style_of = staticmethod(text_style_of)

    def check_rows(self, problems: Problems, check_rewards: Callable[[Row], None]) -> None:
        config, seq_len = self.episodes.config, self.episodes.chat.tokenizer.model.seq_len
        unread = UnreadColumns(config.name)
        lengths = {
            number: length
            for batch in checked_batches(problems, config, partial(self._check, unread))
            for number, length in batch.items()
            if length > seq_len
        }
        refuse_too_long(config, lengths, f"model.seq_len = {seq_len} is too short for {len(lengths)} of the rows")
        unread.warn()

    def probe(self, row: Row, config: Config) -> Probe:
        return self.episodes.probe(row, config)

    async def generate(self, row: Row, server: Any, sampling: Sampling) -> list[Demonstrated]:
        def demonstrate() -> Demonstrated:
            try:
                demonstration = self._demonstration(row)
                return Demonstrated(self._payload(demonstration), len(demonstration.targets))
            except BadRow as error:  # its image has gone since the start
                return Demonstrated(TokenPayload(), failure=f"the row {error}")

        return [await asyncio.to_thread(demonstrate) if self.episodes.chat.tokenizer.takes_images else demonstrate()]

    def payload_of(self, row: Row) -> TokenPayload:
        return self._payload(self._demonstration(row))

    def _payload(self, demonstration: Demonstration) -> TokenPayload:
        return teaching.payload_of(self.episodes.chat, demonstration)

    def _check(self, unread: UnreadColumns, row: Row) -> int:
        """The length of its longest sequence, or a bound on it if that fits: a token has at least one byte."""
        demonstration, chat = self._demonstration(row), self.episodes.chat
        bound = chat.check(conversation := demonstration.up_to(demonstration.targets[-1] + 1))
        self.episodes.refuse_unused_images(row, conversation)
        prompts, config = self.episodes.prompts, self.episodes.config
        answers = [name for name in answer_columns(config) if value_of(row, name) is not MISSING]
        read = prompts.read_columns(prompts.logged_chat_first(row))
        unread.note(row, demonstration.conversation, read | {name.partition(".")[0].casefold() for name in answers[:1]})
        has_tags = any(chat.tags.close in each["content"] for each in conversation.messages)  # which may be refused
        if conversation.is_plain and not has_tags and bound < chat.tokenizer.model.seq_len:
            return bound
        return max(map(len, self._payload(demonstration).sequences))

    def _demonstration(self, row: Row) -> Demonstration:
        """A logged chat that ends with the assistant is taught whole. Otherwise any answer is the only target."""
        prompts, config = self.episodes.prompts, self.episodes.config
        row = prompts.logged_chat_first(row)
        whole = self.episodes.opening(row, given := prompts.as_given(row))
        is_logged = whole.is_prefilled and prompts.last_message_action(row) is None
        if not is_logged and (answer := answer_in(row, config, as_messages(given))):
            opening = self.episodes.opening(row, prompts.of(row)) if whole.is_prefilled else whole
            demonstration = Demonstration.of_answer(opening, answer)
        else:
            demonstration = Demonstration.of_conversation(whole)
        if not demonstration.targets:
            raise BadRow(
                f"has nothing to teach: neither a column {config.answer_column!r} nor a message of the assistant's. "
                f"Its columns are {names_in(row)}; choose among them with answer_column and prompt_column"
            )
        return teaching.in_format(self.episodes.chat, demonstration)
