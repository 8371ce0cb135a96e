"""An environment: one [[env]] table, ready to generate and score its problems."""

import asyncio
from dataclasses import dataclass, replace
from typing import Self

import jinja2

from orchestrator.data.chat import Chat
from orchestrator.data.problems import Problems, read_problems
from orchestrator.data.prompts import Prompts
from orchestrator.data.tokenizer import Tokenizer
from orchestrator.envs.advantages import GroupAdvantages
from orchestrator.envs.episodes import Episode, EpisodeRunner
from orchestrator.envs.reward_styles import Progress
from orchestrator.envs.rewards import Reward, score_group
from orchestrator.envs.row_check import check_rows
from orchestrator.envs.tools import Tools
from orchestrator.rollouts.rollout import Rollout
from orchestrator.servers.engine import Generator, Sampling
from orchestrator.workers.pool import WorkerPools
from shared.config import Config, EnvConfig
from shared.errors import InputError
from shared.runtime.teardown import together


@dataclass(frozen=True)
class Environment:
    """Generates and scores the problems of one [[env]] or [[eval.env]] table."""

    config: EnvConfig
    problems: Problems
    runner: EpisodeRunner
    rewards: list[Reward]
    advantages: GroupAdvantages | None  # None for evaluation

    @classmethod
    async def open(
        cls, config: EnvConfig, tokenizer: Tokenizer, workers: WorkerPools, advantages: GroupAdvantages | None
    ) -> Self:
        """With every row checked. Threads keep Ctrl-C prompt."""
        prompts, chat = Prompts(config), Chat(tokenizer, config.use_chat_template, config.chat_template_args)
        if config.chat_template_args and not chat.has_template:
            raise InputError(f"env {config.name}: chat_template_args is set, but no chat template is in use")
        problems = await asyncio.to_thread(read_problems, config, "train" if advantages else "test")
        limits = config.reward_timeout, config.max_concurrent_calls
        rewards = [
            Reward(each, config, await workers.load(each.function, "function", *limits)) for each in config.reward
        ]
        limits = config.turn_timeout, config.max_concurrent_calls
        functions = [await workers.load(spec, "tool", *limits) for spec in config.tools]
        try:
            tools = await asyncio.to_thread(Tools, functions, chat) if functions else None
        except jinja2.TemplateError as error:
            raise InputError(f"env {config.name}: the chat template refuses its tools: {error}") from None
        users_class = await workers.load(config.environment, "environment", *limits) if config.environment else None
        runner = EpisodeRunner(config, prompts, chat, tools, users_class)
        await asyncio.to_thread(check_rows, problems, runner, rewards)
        return cls(config, problems, runner, rewards, advantages)

    def first_prompt(self) -> list[int]:
        prompt = self.runner.prompt_of(self.problems[0]) or "Hello, this is a test."
        ids: list[int] = self.runner.begin(self.problems[0], prompt).sequence.token_ids.tolist()
        return ids

    async def generate(self, problem_id: int, server: Generator, sampling: Sampling) -> list[Episode]:
        row = self.problems[problem_id]
        if self.runner.is_multi_turn:
            return await together(self.runner.play(row, server, sampling, index) for index in range(sampling.n))
        first = self.runner.begin(row, self.runner.prompts.of(row))
        episodes = [replace(first, turns=[]) for _ in range(sampling.n)]
        await self.runner.reply(episodes, server, sampling)
        return episodes

    async def score(self, problem_id: int, episodes: list[Episode], progress: Progress) -> list[Rollout]:
        rollouts = await score_group(self.rewards, self.problems[problem_id], episodes, progress)
        return await self.advantages.assign(rollouts) if self.advantages else rollouts


async def open_environments(
    config: Config, train: list[EnvConfig], workers: WorkerPools
) -> list[dict[str, Environment]]:
    """Those of `train`, and those for evaluation."""
    tokenizer = await asyncio.to_thread(Tokenizer, config.model)
    advantages = await GroupAdvantages.open(config, workers) if train else None
    return [
        {env.name: await Environment.open(env, tokenizer, workers, own) for env in envs}
        for envs, own in ((train, advantages), (config.eval.env, None))
    ]
