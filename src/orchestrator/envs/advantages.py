"""From a group's rewards to its advantages."""

from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Self

from orchestrator.buffer.groups import Rollout
from orchestrator.workers.pool import Result, WorkerPool, WorkerPools, as_numbers
from shared.config import AdvantageConfig, Config
from shared.errors import InputError

_SUPPLIED = ("rewards", "lengths", "finish_reasons", "reward_parts")


def centred(rewards: list[float], *, normalize: bool) -> list[float]:
    # The mean of equal floats can differ from them in the last digit, which Adam would blow up to a full step.
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, scale = fmean(rewards), stdev(rewards) + 1e-6 if normalize else 1
    return [(reward - mean) / scale for reward in rewards]


@dataclass(frozen=True)
class Advantages:
    config: AdvantageConfig
    code: WorkerPool | None  # the user's own function

    @classmethod
    async def open(cls, config: Config, workers: WorkerPools) -> Self:
        if not config.advantage.function:
            return cls(config.advantage, None)
        env = config.env[0]
        code = await workers.load(config.advantage.function, "function", env.reward_timeout, env.max_concurrent_calls)
        if unknown := set(code.signatures[""].required) - set(_SUPPLIED):
            raise InputError(f"advantage.function takes {min(unknown)!r}, but it can only take {', '.join(_SUPPLIED)}")
        return cls(config.advantage, code)

    async def assign(self, rollouts: list[Rollout]) -> list[Rollout]:
        """A rollout with no reward stays out of the baseline. One that is masked stays in it."""
        scored = [rollout for rollout in rollouts if rollout.reward is not None]
        results = dict(zip(scored, await self._compute(scored), strict=True))
        return [self._with(rollout, results[rollout]) if rollout in results else rollout for rollout in rollouts]

    async def _compute(self, scored: list[Rollout]) -> list[Result]:
        rewards = [rollout.reward for rollout in scored if rollout.reward is not None]
        if not self.code or len(scored) < 2:
            return list(map(Result, centred(rewards, normalize=self.config.normalize)))
        columns = zip(*((each.num_sampled, each.finish_reason, each.reward_parts) for each in scored), strict=True)
        supplied, signature = dict(zip(_SUPPLIED, [rewards, *columns], strict=True)), self.code.signatures[""]
        arguments = {name: value for name, value in supplied.items() if signature.takes_all or name in signature.names}
        return as_numbers(await self.code(arguments), len(scored))

    def _with(self, rollout: Rollout, result: Result) -> Rollout:
        if result.failure:
            return replace(rollout, reward=None, failure=f"the advantage function {result.failure}")
        return replace(rollout, advantage=result.value, is_masked=self.config.mask_truncated and rollout.is_truncated)
