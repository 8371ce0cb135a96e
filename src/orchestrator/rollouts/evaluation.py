"""Scoring the weights that the servers hold on held-out problems."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import fmean, stdev

from orchestrator.envs.environment import Environment
from orchestrator.envs.reward_styles import Progress
from orchestrator.monitor.metrics import rollout_metrics
from orchestrator.rollouts.passing import pass_at, pass_rule
from orchestrator.rollouts.rollout import TEACHER_KL, Rollout
from orchestrator.rollouts.tokens import TokenPayload
from orchestrator.servers.attempts import Attempts
from orchestrator.servers.engine import RequestRefused, Sampling, seed_for
from orchestrator.servers.fleet import Fleet
from orchestrator.servers.routing import Lease
from shared.config import Config, EnvConfig, EvalConfig
from shared.runtime.logs import log

Results = dict[str, list[list[Rollout]]]  # for each environment, a group for each of its problems


class Evaluator:
    """Generates and scores every held-out problem."""

    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        envs: dict[str, Environment],
        keep: Callable[[int, Results], None] | None = None,
    ) -> None:
        """`keep` gets the step and the rollouts of each evaluation."""
        self._config, self._fleet, self._envs, self._keep = config, fleet, envs, keep

    async def evaluate(self, progress: Progress) -> dict[str, float]:
        """On the servers that the fleet holds back. If there are none, the caller keeps all weights still."""
        router = self._fleet.hold.router if self._fleet.hold.servers else self._fleet.router
        groups: dict[str, list[asyncio.Task[list[Rollout]]]] = {name: [] for name in self._envs}
        async with asyncio.TaskGroup() as tasks:
            for name, env in self._envs.items():
                for problem_id in range(len(env.problems)):
                    lease = await router.lease(self._config.eval.group_size)
                    groups[name].append(task := tasks.create_task(self._group(env, problem_id, lease, progress)))
                    task.add_done_callback(lease.release)  # it may be cancelled before it starts
        results = {name: [task.result() for task in own] for name, own in groups.items()}
        metrics: dict[str, float] = {}
        for name, env in self._envs.items():
            summary = summarise(env.config, results[name], self._config.eval)
            if env.teacher:  # it has no reward
                summary = {
                    key: value for key, value in summary.items() if not key.startswith(("reward", "stderr", "pass@"))
                }
                summary.setdefault(TEACHER_KL, math.nan)
            metrics |= {f"eval/{name}/{key}": value for key, value in summary.items()}
        if self._keep:
            self._keep(progress.global_step, results)
        return metrics

    async def _group(self, env: Environment, problem_id: int, lease: Lease, progress: Progress) -> list[Rollout]:
        config, own = self._config, self._config.eval
        seed = seed_for(config.seed, env.config.name, problem_id)
        max_tokens = own.max_tokens or config.sampling.max_tokens
        sampling = Sampling(own.group_size, own.temperature, max_tokens, seed, top_p=own.top_p, top_k=own.top_k or 0)
        attempts = Attempts(f"problem {problem_id} of the evaluation {env.config.name}", config.deterministic)
        try:
            episodes = await self._fleet.use_any(lease, partial(env.generate, problem_id, sampling=sampling), attempts)
        except RequestRefused as error:
            return [Rollout(TokenPayload(), "", failure=str(error))] * own.group_size
        return await env.score(problem_id, episodes, progress)


def summarise(env: EnvConfig, groups: list[list[Rollout]], config: EvalConfig) -> dict[str, float]:
    failures = Counter(rollout.failure for group in groups for rollout in group if rollout.failure)
    for reason, count in failures.most_common(3):
        log.warning(f"Evaluation {env.name} leaves out {count} of {len(groups) * config.group_size} rollouts: {reason}")
    scored = [rollout for group in groups for rollout in group if not rollout.failure]
    summary = (rollout_metrics(scored) if scored else {"reward": math.nan}) | {"failed": failures.total()}
    rewards = [[each.reward for each in group if each.reward is not None] for group in groups]
    if len(means := [fmean(group) for group in rewards if group]) > 1:
        summary["stderr"] = stdev(means) / math.sqrt(len(means))
    if not (passes := pass_rule(env, scored, config.pass_reward)):
        return summary
    verdicts = [[passes(each) for each in group if each.reward is not None] for group in groups]
    for k in sorted({config.group_size, *(2**power for power in range(config.group_size.bit_length()))}):
        if chances := [pass_at(k, sum(group), len(group)) for group in verdicts if len(group) >= k]:
            summary[f"pass@{k}"] = fmean(chances)
    return summary
