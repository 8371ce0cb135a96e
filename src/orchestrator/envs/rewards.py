"""From a group's episodes to their rewards: a weighted sum of the environment's reward functions."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Protocol, Self

from orchestrator.data.columns import BadRow, Row, names_in
from orchestrator.envs.arguments import columns_for, require_columns
from orchestrator.envs.builtin_rewards import MODELS, is_answer
from orchestrator.envs.reward_styles import Progress, Style, Subject, ground_truth
from orchestrator.rollouts.rollout import Rollout
from orchestrator.workers.pool import WorkerPool, WorkerPools
from orchestrator.workers.results import Result, Signature, as_list, as_number
from shared.config import EnvConfig, RewardConfig
from shared.config.env import ANSWER_REWARDS
from shared.config.tables import flatten
from shared.errors import InputError
from shared.runtime.logs import log, printable

MAX_LATE_GROUPS, MAX_LATE_CALLS = 2, 4  # a reward that has never answered stops the run once it is past both


class Unscored(Protocol):
    """An episode that has ended."""

    @property
    def failure(self) -> str | None: ...

    def to_rollout(self) -> Rollout: ...


@dataclass(frozen=True)
class Score:
    """What one reward says of one rollout."""

    value: float = 0.0
    failure: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)


class Reward:
    """One reward function of an environment: the arguments that it takes, and calling it."""

    def __init__(self, config: RewardConfig, env: EnvConfig, code: WorkerPool, style: Style) -> None:
        self.name, self.weight = config.label, config.weight
        self.accepts_bare_answer = config.function in ("exact_match", "math")
        self._config, self._env, self._code = config, env, code
        self._signature = signature = code.signatures[""]
        self._style = style
        self._args = {} if config.function in MODELS else config.args  # a model got them when it loaded

        def takes(name: str) -> bool:  # **kwargs may be passed on to something that knows no such thing
            return name in signature.names or (signature.takes_all and name not in style.only_by_name)

        self._getters = {name: get for name, get in style.arguments.items() if takes(name)}
        self._helpers = list(filter(takes, style.helpers))
        own = {*self._getters} & {*signature.names} if style.hides_columns else set()
        self._hiding = own - {env.prompt_column, env.answer_column}
        self._has_abstained = False
        self._late_calls: list[int] = []  # of each group
        if not signature.takes_all and (unknown := set(self._args) - set(signature.names)):
            raise InputError(f"the reward {self.name} takes no {min(unknown)!r}. It takes {signature.names}")
        self._needs_answer = config.function in ANSWER_REWARDS
        if config.function == "regex":
            self._needs_answer = "answer" in _compiled(config.args.get("pattern")).groupindex

    @classmethod
    async def open(
        cls, config: RewardConfig, env: EnvConfig, workers: WorkerPools, style_of: Callable[[Signature], Style]
    ) -> Self:
        settings = config.args if config.function in MODELS else {}
        if config.function in MODELS and workers.is_deterministic:  # a score's last digits depend on its batch
            settings = settings | {"batch_size": 1}
        code = await workers.load(config.function, "function", env.reward_timeout, env.max_concurrent_calls, settings)
        return cls(config, env, code, style_of(code.signatures[""]))

    def check(self, row: Row) -> None:
        supplied = [*self._style.arguments, *self._style.helpers, *self._args]
        require_columns("the reward", self._signature, row, self._env, supplied)
        if {"ground_truth", "ground_truths"} & set(self._getters):
            ground_truth(row, self._env)
        if self._needs_answer and not is_answer(answer := columns_for(self._signature, row, self._env).get("answer")):
            raise BadRow(
                f"has no answer in the column {self._env.answer_column!r}: {answer!r:.60} is no text, number or list "
                f"of them. Its columns are {names_in(row)}"
            )
        for name in self._hiding & set(row):
            self._hiding.remove(name)
            log.warning(
                f"The reward {self.name} gets Tandem's `{name}`, not the column. To get that, rename the column."
            )

    async def score(self, row: Row, episodes: list[Unscored], progress: Progress) -> list[Score] | None:
        """None if the reward does not apply to this problem, which TRL's rewards say with a list of None."""
        columns = columns_for(self._signature, row, self._env)
        subjects = [Subject(episode, row, self._env) for episode in episodes]
        calls = [columns | {name: get(each) for name, get in self._getters.items()} for each in subjects]
        common = {name: vars(progress) if name == "trainer_state" else None for name in self._helpers} | self._args
        if self._style.takes_group:
            results = [await self._code({name: [call[name] for call in calls] for name in calls[0]} | common)]
        else:
            results = await self._code.map([call | common for call in calls])
        self._watch_time_limit(results)
        answers = [_with_logged(result) if "log_metric" in common else (result, {}) for result in results]
        if self._style.takes_group:
            [(result, logged)] = answers
            if result.value == [None] * len(episodes) and len(self._env.reward) > 1:
                if not self._has_abstained:
                    log.warning(
                        f"The reward {self.name} gave None for a whole group. Such groups are scored without it."
                    )
                self._has_abstained = True
                return None
            answers = [(each, logged) for each in as_list(result, len(episodes))]
        return [_score(result, logged) for result, logged in answers]

    def _watch_time_limit(self, results: list[Result]) -> None:
        """A model that loads in the first call is cut off by the time limit, and would be loaded again for ever."""
        if self._code.has_answered:
            return
        self._late_calls.append(sum(result.is_late for result in results))
        if len(self._late_calls) >= MAX_LATE_GROUPS and sum(self._late_calls) >= MAX_LATE_CALLS:
            raise InputError(
                f"env {self._env.name}: no call of the reward {self.name} has ended within reward_timeout = "
                f"{self._env.reward_timeout:g} s. If it loads a model in its first call, load that at import, at the "
                "top of its file. Otherwise raise reward_timeout."
            )


def _with_logged(result: Result) -> tuple[Result, dict[str, float]]:
    """The function's own result, and the mean of what it gave to `log_metric` under each name."""
    if result.failure:
        return result, {}
    value, pairs = result.value
    values: dict[str, list[float]] = defaultdict(list)
    for name, number in pairs:
        values[name] += _numbers_in({name: number}).values()
    return Result(value), {name: fmean(each) for name, each in values.items() if each}


def _score(result: Result, logged: dict[str, float]) -> Score:
    """Of a dict, `score` or `reward` is the reward, and the other numbers are metrics."""
    if isinstance(fields := result.value, dict):
        if not (key := next((key for key in ("score", "reward") if key in fields), None)):
            return Score(failure=f"returned a dict with no `score` or `reward`, only {list(fields)!r:.200}")
        result, logged = Result(fields.pop(key)), logged | _numbers_in(fields)
    number = as_number(result)
    return Score(failure=number.failure) if number.failure else Score(number.value, metrics=logged)


def _numbers_in(fields: dict[str, Any]) -> dict[str, float]:
    numbers = {name: as_number(Result(value)) for name, value in flatten(fields).items()}
    return {name: each.value for name, each in numbers.items() if not each.failure}


async def score_group(
    rewards: list[Reward], row: Row, episodes: list[Unscored], progress: Progress, *, is_needed: bool = True
) -> list[Rollout]:
    """A rollout that any reward fails on gets no reward at all. Where none is needed and none is set, it gets 0."""
    whole = [episode for episode in episodes if not episode.failure]
    tables = await asyncio.gather(*(reward.score(row, whole, progress) for reward in rewards if whole))
    applying = [(reward, results) for reward, results in zip(rewards, tables, strict=False) if results]

    def scored(index: int, rollout: Rollout) -> Rollout:
        parts, total = dict(rollout.reward_parts), sum(rollout.reward_parts.values())  # from the environment's steps
        metrics = dict(rollout.metrics)
        for reward, results in applying:
            if failure := results[index].failure:
                return replace(rollout, failure=f"the reward {f'{reward.name} ' * (len(rewards) > 1)}{failure}")
            parts[reward.name] = results[index].value
            metrics |= {printable(f"{reward.name}/{name}"): value for name, value in results[index].metrics.items()}
            total += reward.weight * results[index].value
        if not parts and (is_needed or rewards):
            return replace(rollout, failure="every reward returned None")
        return replace(rollout, reward=float(total), reward_parts=parts, metrics=metrics)

    done = {episode: scored(index, episode.to_rollout()) for index, episode in enumerate(whole)}
    return [done.get(episode) or episode.to_rollout() for episode in episodes]


def _compiled(pattern: object) -> re.Pattern[str]:
    if not isinstance(pattern, str):
        raise InputError("""the reward regex needs a pattern: reward = {function = "regex", args.pattern = '...'}""")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(f"the reward regex: {pattern!r} is no regular expression: {error}") from None
