"""From a group's episodes to their rewards: a weighted sum of the environment's reward functions."""

import asyncio
import re
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.data.columns import BadRow, Row, arguments_for, columns_for, require_columns
from orchestrator.envs.builtin_rewards import BUILT_IN, is_answer
from orchestrator.envs.episodes import Episode
from orchestrator.rollouts.rollout import Rollout
from orchestrator.workers.pool import WorkerPool
from orchestrator.workers.results import Result, as_number, as_numbers
from shared.config import EnvConfig, RewardConfig
from shared.errors import InputError
from shared.runtime.logs import log

_FOR_A_ROLLOUT = ("completion", "prompt", "messages", "finish_reason", "num_turns", "completion_ids")
_FOR_A_GROUP = (
    "completions",
    "prompts",
    "completion_ids",
    "finish_reasons",
    "trainer_state",
    "log_extra",
    "log_metric",
)


@dataclass(frozen=True)
class Progress:
    """How far the run is, under the names of TRL's `trainer_state`."""

    global_step: int
    max_steps: int


class Reward:
    """One reward function of an environment: the arguments that it takes, and calling it."""

    def __init__(self, config: RewardConfig, env: EnvConfig, code: WorkerPool) -> None:
        self.name, self.weight = config.label, config.weight
        self._config, self._env, self._code = config, env, code
        self._signature = code.signatures[""]
        names = set(self._signature.names)
        is_trl = self._signature.takes_all and {"completion_ids", "prompts"} & names and "completion" not in names
        self._takes_group = "completions" in names or bool(is_trl)
        self._supplied = _FOR_A_GROUP if self._takes_group else _FOR_A_ROLLOUT
        self._hiding = names & set(self._supplied) - {env.prompt_column, env.answer_column}
        self._has_abstained = False
        if not self._signature.takes_all and (unknown := set(config.args) - set(self._signature.names)):
            raise InputError(f"the reward {self.name} takes no {min(unknown)!r}. It takes {self._signature.names}")
        self._needs_answer = config.function in BUILT_IN
        if config.function == "regex":
            self._needs_answer = "answer" in _compiled(config.args.get("pattern")).groupindex

    def check(self, row: Row) -> None:
        supplied = [*self._supplied, *self._config.args]
        require_columns("the reward", self._signature, row, self._env, supplied)
        if self._needs_answer and not is_answer(answer := columns_for(self._signature, row, self._env).get("answer")):
            raise BadRow(
                f"has no answer in the column {self._env.answer_column!r}: {answer!r:.60} is no text, number or list "
                f"of them. Its columns are {list(row)}"
            )
        for name in self._hiding & set(row):
            self._hiding.remove(name)
            log.warning(
                f"The reward {self.name} gets Tandem's `{name}`, not the column. To get that, rename the column."
            )

    async def score(self, row: Row, episodes: list[Episode], progress: Progress) -> list[Result] | None:
        """None if the reward does not apply to this problem, which TRL's rewards say with a list of None."""
        if not self._takes_group:
            results = await self._code.map([self._rollout_arguments(row, episode) for episode in episodes])
            return list(map(as_number, results))
        result = await self._code(self._group_arguments(row, episodes, progress))
        if result.value == [None] * len(episodes) and len(self._env.reward) > 1:
            if not self._has_abstained:
                log.warning(f"The reward {self.name} gave None for a whole group. Such groups are scored without it.")
            self._has_abstained = True
            return None
        return as_numbers(result, len(episodes))

    def _rollout_arguments(self, row: Row, episode: Episode) -> dict[str, Any]:
        supplied = {
            "completion": episode.last_reply,
            "prompt": episode.prompt,
            "messages": [*episode.opening, *episode.turns],
            "finish_reason": episode.finish_reason,
            "num_turns": episode.num_turns,
        }
        if "completion_ids" in self._signature.names:
            supplied["completion_ids"] = episode.sequence.completion_ids.tolist()
        return arguments_for(self._signature, row, self._env, supplied | self._config.args)

    def _group_arguments(self, row: Row, episodes: list[Episode], progress: Progress) -> dict[str, Any]:
        """As in TRL: completions are text where prompts are text and messages otherwise, and columns are lists."""
        is_text = isinstance(episodes[0].prompt, str) and self._env.system_prompt is None
        supplied = {
            "completions": [each.last_reply if is_text else each.turns for each in episodes],
            "prompts": [each.prompt if is_text else each.opening for each in episodes],
            "completion_ids": [each.sequence.completion_ids.tolist() for each in episodes],
            "finish_reasons": [each.finish_reason for each in episodes],
            "trainer_state": vars(progress),
            "log_extra": None,
            "log_metric": None,
        }
        columns = {name: [value] * len(episodes) for name, value in row.items()}
        return arguments_for(self._signature, columns, self._env, supplied | self._config.args)


async def score_group(rewards: list[Reward], row: Row, episodes: list[Episode], progress: Progress) -> list[Rollout]:
    """A rollout that any reward fails on gets no reward at all."""
    whole = [episode for episode in episodes if not episode.failure]
    tables = await asyncio.gather(*(reward.score(row, whole, progress) for reward in rewards if whole))
    applying = [(reward, results) for reward, results in zip(rewards, tables, strict=False) if results]

    def scored(index: int, rollout: Rollout) -> Rollout:
        parts, total = dict(rollout.reward_parts), sum(rollout.reward_parts.values())  # from the environment's steps
        for reward, results in applying:
            if failure := results[index].failure:
                return replace(rollout, failure=f"the reward {f'{reward.name} ' * (len(rewards) > 1)}{failure}")
            parts[reward.name] = results[index].value
            total += reward.weight * results[index].value
        if not parts:
            return replace(rollout, failure="every reward returned None")
        return replace(rollout, reward=total, reward_parts=parts)

    done = {episode: scored(index, episode.to_rollout()) for index, episode in enumerate(whole)}
    return [done.get(episode) or episode.to_rollout() for episode in episodes]


def _compiled(pattern: object) -> re.Pattern[str]:
    if not isinstance(pattern, str):
        raise InputError("""the reward regex needs a pattern: reward = {function = "regex", args.pattern = '...'}""")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(f"the reward regex: {pattern!r} is no regular expression: {error}") from None
