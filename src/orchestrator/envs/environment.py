"""An environment: one [[env]] table, ready to generate and score its problems."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

from orchestrator.data.columns import Row
from orchestrator.data.problems import Problems, read_problems
from orchestrator.data.tokenizer import Tokenizer
from orchestrator.envs.advantages import GroupAdvantages
from orchestrator.envs.agents.gateway import Gateway
from orchestrator.envs.agents.runner import AgentRunner
from orchestrator.envs.episodes import EpisodeRunner
from orchestrator.envs.images import ImageRunner
from orchestrator.envs.reward_styles import Progress, Style
from orchestrator.envs.rewards import Reward, Unscored, score_group
from orchestrator.rollouts.probes import Probe
from orchestrator.rollouts.rollout import Rollout
from orchestrator.servers.engine import Sampling
from orchestrator.workers.pool import WorkerPools
from orchestrator.workers.results import Signature
from shared.config import Config, EnvConfig


class Runner(Protocol):
    """Turns rows into episodes, for one kind of task: conversations, an agent's calls, or images."""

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
        rollouts = await score_group(self.rewards, self.problems[problem_id], episodes, progress)
        return await self.advantages.assign(rollouts) if self.advantages else rollouts


async def _open_text_runner(tokenizer: Tokenizer, gateway: Gateway, config: EnvConfig, workers: WorkerPools) -> Runner:
    if config.has_agent:
        return await AgentRunner.open(tokenizer, gateway, config, workers)
    return await EpisodeRunner.open(tokenizer, config, workers)


async def open_environments(
    config: Config, train: list[EnvConfig], workers: WorkerPools
) -> list[dict[str, Environment]]:
    """Those of `train`, and those for evaluation."""
    open_runner: OpenRunner = (
        partial(ImageRunner.open, config)
        if config.diffusion
        else partial(
            _open_text_runner,
            await asyncio.to_thread(Tokenizer, config.model),
            Gateway(config.model.name, workers.teardown),
        )
    )
    advantages = await GroupAdvantages.open(config, workers) if train else None
    return [
        {env.name: await Environment.open(env, open_runner, workers, own) for env in envs}
        for envs, own in ((train, advantages), (config.eval.env, None))
    ]
