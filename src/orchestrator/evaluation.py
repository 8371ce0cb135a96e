"""Scoring the weights that the servers hold on held-out problems."""

import asyncio
from collections import Counter
from statistics import fmean

from orchestrator.connection import RequestRefused, Sampling, ServerError, seed_for
from orchestrator.environment import Environment
from orchestrator.fleet import MAX_LOST_SERVERS, Fleet, Lease
from orchestrator.groups import Rollout
from shared.config import Config
from shared.logs import log


class Evaluator:
    def __init__(self, config: Config, fleet: Fleet, envs: dict[str, Environment]) -> None:
        self._config, self._fleet, self._envs = config, fleet, envs

    async def evaluate(self) -> dict[str, float]:
        """The caller keeps the weights still until this returns."""
        metrics: dict[str, float] = {}
        for env in self._envs.values():
            async with asyncio.TaskGroup() as tasks:
                results = [
                    tasks.create_task(self._attempt(env, problem_id, await self._fleet.lease(1)))
                    for problem_id in range(len(env.problems))
                ]
            summary = _summarise(env.name, [task.result() for task in results])
            metrics |= {f"eval/{env.name}/{name}": value for name, value in summary.items()}
        return metrics

    async def _attempt(self, env: Environment, problem_id: int, lease: Lease) -> Rollout | str:
        """A scored rollout, or the reason why there is none."""
        config, num_lost = self._config, 0
        seed = seed_for(config.seed, env.name, problem_id)
        sampling = Sampling(1, config.eval.temperature, config.sampling.max_tokens, seed)
        while True:
            try:
                rollouts = await self._fleet.use(lease, lambda server: env.generate(problem_id, server, sampling))
            except (ServerError, RequestRefused) as error:
                if isinstance(error, RequestRefused) or (num_lost := num_lost + 1) == MAX_LOST_SERVERS:
                    return str(error)
                lease = await self._fleet.lease(1)
            else:
                [rollout] = await env.score(problem_id, rollouts)
                return rollout.failure or rollout


def _summarise(env: str, results: list[Rollout | str]) -> dict[str, float]:
    scored = [result for result in results if isinstance(result, Rollout)]
    for reason, count in Counter(result for result in results if isinstance(result, str)).most_common(3):
        log.warning(f"Evaluation {env} leaves out {count} of {len(results)} rollouts: {reason}")
    if not scored:
        return {"reward": float("nan"), "failed": len(results)}
    return {
        "reward": fmean(rollout.reward for rollout in scored if rollout.reward is not None),
        "length": fmean(len(rollout.completion_ids) for rollout in scored),
        "truncated": fmean(rollout.finish_reason == "length" for rollout in scored),
        "failed": len(results) - len(scored),
    }
