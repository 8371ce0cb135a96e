"""One evaluation: a group for each held-out problem, and what the algorithm makes of those."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

from orchestrator.algorithms.base import Algorithm, plain_numbers
from orchestrator.envs.environment import Environment
from orchestrator.rewards.scoring import Unscored
from orchestrator.rewards.styles import Progress
from orchestrator.rollouts.generation import Sampling, seed_for
from orchestrator.rollouts.rollout import Rollout
from orchestrator.rollouts.tokens import TokenPayload
from orchestrator.servers.attempts import Attempts
from orchestrator.servers.engine import RequestRefused
from orchestrator.servers.fleet import Fleet
from orchestrator.servers.routing import Lease
from orchestrator.training.model import TrainedModel
from orchestrator.workers.failures import Outage
from shared.config import Config
from shared.runtime.logs import log
from shared.runtime.tasks import now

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
    """Generates and scores every held-out problem. With no fleet, the data has the rollouts."""

    def __init__(self, config: Config, fleet: Fleet | None, algorithm: Algorithm) -> None:
        self._config, self._fleet, self._algorithm = config, fleet, algorithm
        self._group_size = config.eval.group_size if fleet else config.group_size

    async def evaluate(self, progress: Progress, policy: TrainedModel | None) -> tuple[dict[str, float], Results]:
        """On the fleet's pinned servers. If there are none, the caller keeps all weights still."""
        envs = self._algorithm.eval_envs
        problems = {name: [_Problem(env, id) for id in range(len(env.problems))] for name, env in envs.items()}
        await self._attempt_until_done([problem for own in problems.values() for problem in own], progress)
        results = {name: [problem.rollouts for problem in own] for name, own in problems.items()}
        metrics: dict[str, float] = {}
        for name, env in envs.items():
            summary = await self._algorithm.evaluate(env.config, results[name], policy)
            metrics |= {f"eval/{name}/{key}": value for key, value in plain_numbers(summary).items()}
        return metrics, results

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
        fleet = self._fleet
        router = (fleet.pinned.router if fleet.pinned.servers else fleet.router) if fleet else None
        async with asyncio.TaskGroup() as tasks:
            for problem in problems:
                lease = await router.lease(self._group_size) if router and not problem.episodes else None
                task = tasks.create_task(self._attempt(problem, lease, progress))
                if lease:
                    task.add_done_callback(lease.release)  # it may be cancelled before it starts
        return [problem for problem in problems if problem.outage]

    async def _attempt(self, problem: _Problem, lease: Lease | None, progress: Progress) -> None:
        problem.outage = None
        try:
            if not problem.episodes:
                problem.episodes = await self._generate(problem.env, problem.id, lease)
            problem.rollouts = await problem.env.score(problem.id, problem.episodes, progress)
            problem.episodes = []
        except (RequestRefused, Outage) as error:
            problem.outage = error if isinstance(error, Outage) else None
            problem.rollouts = [Rollout(TokenPayload(), "", failure=str(error))] * self._group_size

    async def _generate(self, env: Environment, problem_id: int, lease: Lease | None) -> list[Unscored]:
        config, own = self._config, self._config.eval
        seed = seed_for(config.seed, env.config.name, problem_id)
        max_tokens = own.max_tokens or config.sampling.max_tokens
        sampling = Sampling(self._group_size, own.temperature, max_tokens, seed, top_p=own.top_p, top_k=own.top_k or 0)
        if not (self._fleet and lease):
            return await env.generate(problem_id, None, sampling)
        attempts = Attempts(f"problem {problem_id} of the evaluation {env.config.name}", config.deterministic)
        return await self._fleet.use_any(lease, partial(env.generate, problem_id, sampling=sampling), attempts)
