"""From a group's rewards to each rollout's advantage: GRPO's group-relative baseline, or the user's function.

This runs as a group is scored, so that the buffer can replace a group on which the user's function fails.
`training/token_advantages.py` then gives each token its advantage, on the way to the trainer.
"""

from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, stdev
from typing import Self

import numpy as np

from orchestrator.rewards.arguments import taken_by
from orchestrator.rollouts.rollout import Rollout
from orchestrator.workers.failures import Triage
from orchestrator.workers.pool import WorkerPool, WorkerPools
from orchestrator.workers.results import Result, as_list, as_number
from shared.config import AdvantageConfig, Config
from shared.errors import InputError

PER_TOKEN = "advantages"  # the payload's array, where the user's function gave one advantage for each token
_SUPPLIED = ("rewards", "lengths", "finish_reasons", "reward_parts")


def grpo_advantages(rewards: list[float], *, normalize: bool) -> list[float]:
    """`(r - mean) / std` is GRPO's (arXiv 2402.03300), and `r - mean` is Dr. GRPO's (arXiv 2503.20783)."""
    # The mean of equal floats can differ from them in the last digit, which Adam would blow up to a full step.
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    scale = stdev(rewards) + 1e-6 if normalize else 1
    return [(reward - mean) / scale for reward in rewards]


def overlong_penalty(rollout: Rollout, max_tokens: int, share: float) -> float:
    """DAPO's soft overlong punishment (arXiv 2503.14476, equation 13), for the longest reply of a rollout."""
    if not share:
        return 0.0
    if rollout.finish_reason == "length":
        return -1.0
    sampled = [sequence.positions for sequence in rollout.payload.sequences]
    replies = [reply for each in sampled for reply in np.split(each, np.flatnonzero(np.diff(each) > 1) + 1)]
    cache = share * max_tokens
    return max(-1.0, min(0.0, (max_tokens - cache - max(map(len, replies))) / cache))


@dataclass(frozen=True)
class GroupAdvantages:
    """Compares the rollouts of a group, as [advantage] says."""

    config: AdvantageConfig
    code: WorkerPool | None  # the user's own function
    max_tokens: int = 1  # of a reply, for the overlong penalty
    triage: Triage | None = None  # of that function

    @classmethod
    async def open(cls, config: Config, workers: WorkerPools) -> Self:
        if not config.advantage.function:
            return cls(config.advantage, None, config.sampling.max_tokens)
        code = await workers.load(config.advantage.function, "function", config.env[0])
        if unknown := set(code.signatures[""].required) - set(_SUPPLIED):
            raise InputError(f"advantage.function takes {min(unknown)!r}, but it can only take {', '.join(_SUPPLIED)}")
        return cls(config.advantage, code, config.sampling.max_tokens, Triage.of("the advantage function", workers))

    async def assign(self, rollouts: list[Rollout]) -> list[Rollout]:
        """A rollout with no reward stays out of the baseline. One that is masked stays in it."""
        scored = [rollout for rollout in rollouts if rollout.reward is not None]
        results = dict(zip(scored, await self._compute(scored), strict=True))
        return [self._with(rollout, results[rollout]) if rollout in results else rollout for rollout in rollouts]

    async def _compute(self, scored: list[Rollout]) -> list[Result]:
        rewards = [
            rollout.reward + overlong_penalty(rollout, self.max_tokens, self.config.overlong_share)
            for rollout in scored
            if rollout.reward is not None
        ]
        if self.config.overlong_share:  # that penalty must not put a reply below one that failed
            lowest = min(rewards, default=0)
            rewards = [lowest if each.failure else reward for each, reward in zip(scored, rewards, strict=True)]
        if not (self.code and self.triage) or len(scored) < 2:
            return list(map(Result, grpo_advantages(rewards, normalize=self.config.normalize)))
        columns = zip(*((each.size, each.finish_reason, each.reward_parts) for each in scored), strict=True)
        arguments = taken_by(self.code.signatures[""], dict(zip(_SUPPLIED, [rewards, *columns], strict=True)))
        results = as_list(await self.triage.run(partial(self.code, arguments)), len(scored))
        return [
            _per_token(result, rollout.size) if isinstance(result.value, list) else as_number(result)
            for rollout, result in zip(scored, results, strict=True)
        ]

    def _with(self, rollout: Rollout, result: Result) -> Rollout:
        if result.failure:
            return replace(rollout, reward=None, failure=f"the advantage function {result.failure}")
        advantage, payload = result.value, rollout.payload
        if isinstance(advantage, list):
            payload = replace(payload, arrays={**payload.arrays, PER_TOKEN: np.array(advantage, np.float32)})
            advantage = fmean(advantage)
        is_masked = self.config.mask_truncated and rollout.is_truncated
        return replace(rollout, payload=payload, advantage=advantage, is_masked=is_masked)


def _per_token(result: Result, size: int) -> Result:
    numbers = list(map(as_number, as_list(result, size)))
    return next((each for each in numbers if each.failure), Result([each.value for each in numbers]))
