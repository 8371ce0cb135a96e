"""An environment: one [[env]] table, ready to generate and score its problems."""

import asyncio
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import jinja2

from orchestrator.data.chat import Chat, Tokenizer
from orchestrator.data.columns import BadRow, Row
from orchestrator.data.problems import Problems, read_problems
from orchestrator.data.prompts import Prompts
from orchestrator.envs.advantages import GroupAdvantages
from orchestrator.envs.episodes import Episode, EpisodeRunner
from orchestrator.envs.rewards import Progress, Reward, score_group
from orchestrator.envs.tools import Tools
from orchestrator.rollouts.rollout import Rollout
from orchestrator.servers.engine import Sampling
from orchestrator.servers.server import Server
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
        runner = EpisodeRunner(config, prompts, tools.chat if tools else chat, tools, users_class)
        environment = cls(config, problems, runner, rewards, advantages)
        await asyncio.to_thread(environment._check)
        return environment

    def first_prompt(self) -> list[int]:
        prompt = self.runner.prompt_of(self.problems[0]) or "Hello, this is a test."
        ids: list[int] = self.runner.begin(prompt).sequence.token_ids.tolist()
        return ids

    async def generate(self, problem_id: int, server: Server, sampling: Sampling) -> list[Episode]:
        row = self.problems[problem_id]
        if self.runner.is_multi_turn:
            return await together(self.runner.play(row, server, sampling, index) for index in range(sampling.n))
        first = self.runner.begin(self.runner.prompts.of(row))
        episodes = [replace(first, turns=[]) for _ in range(sampling.n)]
        await self.runner.reply(episodes, server, sampling)
        return episodes

    async def score(self, problem_id: int, episodes: list[Episode], progress: Progress) -> list[Rollout]:
        rollouts = await score_group(self.rewards, self.problems[problem_id], episodes, progress)
        return await self.advantages.assign(rollouts) if self.advantages else rollouts

    def _check(self) -> None:
        """Refuse the data if any row could not be generated from or scored."""
        rows, too_long, seq_len = enumerate(self.problems, 1), [], self.runner.chat.tokenizer.model.seq_len
        while batch := list(islice(rows, 1000)):
            texts = [self._checked_prompt(number, row) for number, row in batch]
            for (number, _), ids in zip(batch, self.runner.chat.encode(texts), strict=True):
                if len(ids) >= seq_len:
                    too_long.append(f"row {number} ({len(ids)} tokens)")
        if too_long:
            raise InputError(
                f"{self.config.data}: model.seq_len = {seq_len} leaves no room for a reply to {len(too_long)} "
                f"of the prompts: {', '.join(too_long[:10])}. Raise model.seq_len or remove them."
            )

    def _checked_prompt(self, number: int, row: Row) -> str:
        try:
            prompt = self.runner.prompt_of(row)
            text = self.runner.chat.render(self.runner.opening(prompt)) if prompt else ""
            text.encode()
            self.runner.check(row)
            for reward in self.rewards:
                reward.check(row)
        except Exception as error:  # a template may raise anything
            said = error if isinstance(error, BadRow) else f"cannot be made into a prompt: {error}"
            raise InputError(f"{self.config.data}: row {number} {said}") from None
        return text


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
