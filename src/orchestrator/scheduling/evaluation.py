"""Scoring the weights that the servers hold on held-out problems."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean, stdev

from orchestrator.envs.environment import Environment
from orchestrator.monitor.failure_counts import by_kind
from orchestrator.monitor.metrics import rollout_metrics
from orchestrator.monitor.metrics_file import DECLINED, INCOMPLETE
from orchestrator.rewards.passing import pass_at, pass_rule
from orchestrator.rewards.scoring import Unscored
from orchestrator.rewards.styles import Progress
from orchestrator.rollouts.generation import Sampling, seed_for
from orchestrator.rollouts.rollout import TEACHER_KL, Rollout
from orchestrator.rollouts.tokens import TokenPayload
from orchestrator.servers.attempts import Attempts
from orchestrator.servers.engine import RequestRefused
from orchestrator.servers.fleet import Fleet
from orchestrator.servers.routing import Lease
from orchestrator.workers.failures import Outage, floor_of, is_declined
from shared.config import Config, EnvConfig, EvalConfig
from shared.runtime.clock import now
from shared.runtime.logs import log

Results = dict[str, list[list[Rollout]]]  # for each environment, a group for each of its problems


@dataclass
class _Problem:
    """As far as its evaluation has come."""

    env: Environment
    id: int
    episodes: list[Unscored] = field(default_factory=list)  # that wait for their rewards
    rollouts: list[Rollout] = field(default_factory=list)
    outage: Outage | None = None  # that ended the last attempt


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
        self._lowest: dict[str, float] = {}  # each environment's reward, in all evaluations so far

    async def evaluate(self, progress: Progress) -> dict[str, float]:
        """On the servers that the fleet holds back. If there are none, the caller keeps all weights still."""
        problems = {name: [_Problem(env, id) for id in range(len(env.problems))] for name, env in self._envs.items()}
        await self._attempt_until_done([problem for own in problems.values() for problem in own], progress)
        results = {name: [problem.rollouts for problem in own] for name, own in problems.items()}
        metrics: dict[str, float] = {}
        for name, env in self._envs.items():
            rewards = [each.reward for group in results[name] for each in group]
            self._lowest[name] = floor_of([self._lowest.get(name), *rewards])
            summary = summarise(env.config, results[name], self._config.eval, self._lowest[name])
            if env.teacher:  # it has no reward
                summary = {
                    key: value for key, value in summary.items() if not key.startswith(("reward", "stderr", "pass@"))
                }
                summary.setdefault(TEACHER_KL, math.nan)
            metrics |= {f"eval/{name}/{key}": value for key, value in summary.items()}
        if self._keep:
            self._keep(progress.global_step, results)
        return metrics

    async def _attempt_until_done(self, problems: list[_Problem], progress: Progress) -> None:
        """Those that met an outage get more attempts at the end. By then, code that had never worked may have."""
        left = await self._attempt_all(problems, progress)
        deadline = now() + self._config.inference.outage_timeout
        while left:
            await asyncio.sleep(min(problem.outage.pause for problem in left if problem.outage))
            num_before, left = len(left), await self._attempt_all(left, progress)
            may_recover = len(left) < num_before or any(each.outage and each.outage.has_worked for each in left)
            if not may_recover or now() >= deadline:
                break
        if outage := next((each.outage for each in left if each.outage and each.outage.traceback), None):
            log.warning(f"The evaluation goes without {len(left)} problems:\n{outage.traceback}")

    async def _attempt_all(self, problems: list[_Problem], progress: Progress) -> list[_Problem]:
        """Returns those that met an outage."""
        router = self._fleet.pinned.router if self._fleet.pinned.servers else self._fleet.router
        async with asyncio.TaskGroup() as tasks:
            for problem in problems:
                lease = None if problem.episodes else await router.lease(self._config.eval.group_size)
                task = tasks.create_task(self._attempt(problem, lease, progress))
                if lease:
                    task.add_done_callback(lease.release)  # it may be cancelled before it starts
        return [problem for problem in problems if problem.outage]

    async def _attempt(self, problem: _Problem, lease: Lease | None, progress: Progress) -> None:
        problem.outage = None
        try:
            if lease:
                problem.episodes = await self._generate(problem.env, problem.id, lease)
            problem.rollouts = await problem.env.score(problem.id, problem.episodes, progress)
            problem.episodes = []
        except (RequestRefused, Outage) as error:
            problem.outage = error if isinstance(error, Outage) else None
            problem.rollouts = [Rollout(TokenPayload(), "", failure=str(error))] * self._config.eval.group_size

    async def _generate(self, env: Environment, problem_id: int, lease: Lease) -> list[Unscored]:
        config, own = self._config, self._config.eval
        seed = seed_for(config.seed, env.config.name, problem_id)
        max_tokens = own.max_tokens or config.sampling.max_tokens
        sampling = Sampling(own.group_size, own.temperature, max_tokens, seed, top_p=own.top_p, top_k=own.top_k or 0)
        attempts = Attempts(f"problem {problem_id} of the evaluation {env.config.name}", config.deterministic)
        return await self._fleet.use_any(lease, partial(env.generate, problem_id, sampling=sampling), attempts)


def summarise(env: EnvConfig, groups: list[list[Rollout]], config: EvalConfig, lowest: float = 0) -> dict[str, float]:
    """No failure raises a score. Only what a reward declines is left out of the means, and that never passes."""
    rollouts = [rollout for group in groups for rollout in group]
    failed = [(each.failure, each.reward is not None) for each in rollouts if each.failure]
    for line in by_kind(failed):
        log.warning(f"Evaluation {env.name}, of {len(rollouts):,} rollouts: {line}")
    num_declined = sum(is_declined(failure) for failure, _ in failed)
    num_missing = sum(each.reward is None for each in rollouts) - num_declined
    summary = {"failed": len(failed), INCOMPLETE: num_missing, DECLINED: num_declined / len(rollouts)}
    if all(each.reward is None for each in rollouts):
        return {"reward": math.nan} | summary

    lowest = floor_of([lowest, *(each.reward for each in rollouts)])
    counted = [_counted(group, lowest, keeps_rewards=env.agent_error_reward is not None) for group in groups]
    summary = rollout_metrics([each for group in counted for each in group]) | summary
    if len(means := [fmean(each.reward or 0 for each in group) for group in counted if group]) > 1:
        summary["stderr"] = stdev(means) / math.sqrt(len(means))
    if not (passes := pass_rule(env, [each for each in rollouts if not each.failure], config.pass_reward)):
        return summary
    verdicts = [[not each.failure and passes(each) for each in group] for group in groups]
    for k in sorted({config.group_size, *(2**power for power in range(config.group_size.bit_length()))}):
        if chances := [pass_at(k, sum(group), len(group)) for group in verdicts if len(group) >= k]:
            summary[f"pass@{k}"] = fmean(chances)
    return summary


def _counted(group: list[Rollout], lowest: float, *, keeps_rewards: bool) -> list[Rollout]:
    """Those that count in the means. One that is missing gets `lowest`, the floor of all evaluations so far.

    So does a group that failed as a whole, since its own floor of 0 would be a top score among negative rewards.
    """
    has_own_floor = keeps_rewards or any(not each.failure for each in group)
    return [
        each if has_own_floor and each.reward is not None else replace(each, reward=lowest)
        for each in group
        if not is_declined(each.failure)
    ]
