"""An environment: problems, the way from a problem to rollouts, and the way from rollouts to rewards."""

import asyncio
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from orchestrator.connection import Sampling
from orchestrator.data import Problems, Row
from orchestrator.groups import Rollout
from orchestrator.prompts import Tokenizer, messages_of
from orchestrator.rewards import Reward
from orchestrator.server import Server
from shared.config import EnvConfig
from shared.errors import InputError

_SUPPLIED = ("completion", "prompt", "messages", "finish_reason")


class Environment:
    def __init__(self, config: EnvConfig, problems: Problems, reward: Reward, tokenizer: Tokenizer, seq_len: int):
        self.name, self.problems = config.name, problems
        self._config, self._reward, self._tokenizer, self._seq_len = config, reward, tokenizer, seq_len

    def check(self) -> None:
        """Refuse the data if any row could not be generated from or scored."""
        rows, too_long = enumerate(self.problems, 1), []
        while batch := list(islice(rows, 1000)):
            texts = [self._checked_prompt(number, row) for number, row in batch]
            for (number, _), ids in zip(batch, self._tokenizer.encode(texts), strict=True):
                if len(ids) >= self._seq_len:
                    too_long.append(f"row {number} ({len(ids)} tokens)")
        if too_long:
            raise InputError(
                f"{self._config.data}: model.seq_len = {self._seq_len} leaves no room for a reply to {len(too_long)} "
                f"of the prompts: {', '.join(too_long[:10])}. Raise model.seq_len or remove them."
            )

    def prompt(self, problem_id: int) -> tuple[str, list[int]]:
        text = self._tokenizer.render(messages_of(self.problems[problem_id], self._config))
        return text, self._tokenizer.encode([text])[0]

    async def generate(self, problem_id: int, server: Server, sampling: Sampling) -> list[Rollout]:
        text, ids = self.prompt(problem_id)
        max_tokens = min(sampling.max_tokens, self._seq_len - len(ids))
        sampling = replace(sampling, max_tokens=max_tokens, stop_token_ids=tuple(self._tokenizer.stop_token_ids))
        prompt_ids = np.array(ids, np.int32)
        return [
            Rollout(text, each.text, prompt_ids, each.ids, each.logprobs, each.finish_reason, failure=each.failure)
            for each in await server.complete(ids, sampling)
        ]

    async def score(self, problem_id: int, rollouts: list[Rollout]) -> list[Rollout]:
        """A rollout that cannot be scored gets no reward, and stays out of the others' baseline."""
        row = self.problems[problem_id]

        async def with_reward(rollout: Rollout) -> Rollout:
            if rollout.failure:
                return rollout
            score = await self._reward(self._reward_arguments(row, rollout))
            return replace(rollout, reward=score.value, failure=score.failure)

        async with asyncio.TaskGroup() as tasks:
            scoring = [tasks.create_task(with_reward(rollout)) for rollout in rollouts]
        return with_advantages([task.result() for task in scoring])

    def _reward_arguments(self, row: Row, rollout: Rollout) -> dict[str, Any]:
        return self._columns(row) | {
            "completion": rollout.completion,
            "prompt": row[self._config.prompt_column],
            "messages": [*messages_of(row, self._config), {"role": "assistant", "content": rollout.completion}],
            "finish_reason": rollout.finish_reason,
        }

    def _columns(self, row: Row) -> Row:
        columns = {name: value for name, value in row.items() if name != "answer"}
        return columns | ({"answer": row[self._config.answer_column]} if self._config.answer_column in row else {})

    def _checked_prompt(self, number: int, row: Row) -> str:
        try:
            text = self._tokenizer.render(messages_of(row, self._config))
            text.encode()
            for name in set(self._reward.signature.required) - {*_SUPPLIED, *self._columns(row)}:
                column = self._config.answer_column if name == "answer" else name
                raise ValueError(
                    f"has no column {column!r}, which the reward takes. Its columns are {list(row)}; "
                    f"answer_column chooses the answer, and a reward can also take {', '.join(_SUPPLIED)}"
                )
        except Exception as error:  # a chat template may raise anything
            said = error if type(error) is ValueError else f"cannot be made into a prompt: {error}"
            raise InputError(f"{self._config.data}: row {number} {said}") from None
        return text


def with_advantages(rollouts: list[Rollout]) -> list[Rollout]:
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    # The mean of equal floats can differ from them in the last digit, which Adam would blow up to a full step.
    baseline = fmean(rewards) if len(set(rewards)) > 1 else next(iter(rewards), 0.0)
    return [each if each.reward is None else replace(each, advantage=each.reward - baseline) for each in rollouts]
