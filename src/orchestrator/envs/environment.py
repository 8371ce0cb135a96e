"""An environment: one [[env]] table, ready to generate and score its problems."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

from orchestrator.data.columns import Row
from orchestrator.data.problems import Problems, read_problems
from orchestrator.data.splits import check_held_out
from orchestrator.data.tokenizer import Tokenizer
from orchestrator.envs.advantages import GroupAdvantages
from orchestrator.envs.agents.gateway import Gateway
from orchestrator.envs.agents.runner import AgentRunner
from orchestrator.envs.diffusion import ImageRunner
from orchestrator.envs.episodes import EpisodeRunner
from orchestrator.envs.supervised import SupervisedRunner
from orchestrator.envs.teacher import Teacher
from orchestrator.rewards.scoring import Reward, Unscored, score_group
from orchestrator.rewards.styles import Progress, Style
from orchestrator.rollouts.generation import Sampling
from orchestrator.rollouts.rollout import Rollout
from orchestrator.training.probes import Probe
from orchestrator.workers.pool import WorkerPools
from orchestrator.workers.results import Signature
from shared.config import Config, EnvConfig
from shared.errors import InputError


class Runner(Protocol):
    """Turns rows into episodes, for one kind of task: conversations, an agent's calls, demonstrations or images."""

    def style_of(self, signature: Signature) -> Style:
        """What a reward with these parameters gets of an episode."""

    def check_rows(self, problems: Problems, check_rewards: Callable[[Row], None]) -> None:
        """Raises InputError if any row could not be generated from or scored."""

    def probe(self, row: Row, config: Config) -> Probe: ...

    async def generate(self, row: Row, server: Any, sampling: Sampling) -> list[Any]: ...


OpenRunner = Callable[[EnvConfig, WorkerPools], Awaitable[Runner]]


@dataclass(frozen=True)
class Environment:
    """Generates and scores the problems of one [[env]] or [[eval.env]] table."""

    config: EnvConfig
    problems: Problems
    runner: Runner
    rewards: list[Reward]
    advantages: GroupAdvantages | None  # None for evaluation
    needs_reward: bool = True
    teacher: Teacher | None = None

    @classmethod
    async def open(
        cls, config: EnvConfig, open_runner: OpenRunner, workers: WorkerPools, advantages: GroupAdvantages | None
    ) -> Self:
        """With every row checked. Threads keep Ctrl-C prompt."""
        runner = await open_runner(config, workers)
        problems = await asyncio.to_thread(read_problems, config, "train" if advantages else "test")
        rewards = [await Reward.open(each, config, workers, runner.style_of) for each in config.reward]

        def check_rewards(row: Row) -> None:
            for reward in rewards:
                reward.check(row)

        await asyncio.to_thread(runner.check_rows, problems, check_rewards)
        return cls(config, problems, runner, rewards, advantages)

    async def generate(self, problem_id: int, server: Any, sampling: Sampling) -> list[Any]:
        return await self.runner.generate(self.problems[problem_id], server, sampling)

    async def score(self, problem_id: int, episodes: list[Unscored], progress: Progress) -> list[Rollout]:
        row = self.problems[problem_id]
        rollouts = await score_group(self.rewards, row, episodes, progress, is_needed=self.needs_reward)
        if self.teacher:
            rollouts = await self.teacher.score(rollouts, f"problem {problem_id} of {self.config.name}")
        return await self.advantages.assign(rollouts) if self.advantages else rollouts


async def _open_text_runner(
    run: Config, tokenizer: Tokenizer, gateway: Gateway, config: EnvConfig, workers: WorkerPools
) -> Runner:
    if config.has_agent:
        return await AgentRunner.open(tokenizer, gateway, config, workers)
    runner = await EpisodeRunner.open(tokenizer, config, workers)
    if run.needs_rewards and not (config.reward or config.environment or (runner.tools and runner.tools.gives_rewards)):
        raise InputError(f"env {config.name}: needs a `reward`, or a class of tools with a method `reward`")
    return SupervisedRunner(runner) if run.supervised else runner


async def open_environments(
    config: Config, train: list[EnvConfig], workers: WorkerPools, teacher: Teacher | None = None
) -> list[dict[str, Environment]]:
    """Those of `train`, and those for evaluation. Of the latter, the teacher scores those that have no reward."""
    check_held_out(config.env, config.eval.env)
    open_runner: OpenRunner = (
        partial(ImageRunner.open, config)
        if config.diffusion
        else partial(
            _open_text_runner,
            config,
            teacher.tokenizer if teacher else await asyncio.to_thread(Tokenizer, config.model),
            Gateway(config.model.name, workers.teardown),
        )
    )
    advantages = await GroupAdvantages.open(config, workers) if train else None

    async def open_one(env: EnvConfig, own: GroupAdvantages | None) -> Environment:
        opened = await Environment.open(env, open_runner, workers, own)
        is_taught = own or not env.may_give_rewards
        return replace(opened, needs_reward=config.needs_rewards, teacher=teacher if is_taught else None)

    return [
        {env.name: await open_one(env, own) for env in envs}
        for envs, own in ((train, advantages), (config.eval.env, None))
    ]
