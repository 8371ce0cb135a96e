"""Supervised training: each row of the data is a rollout, and the loss is its cross-entropy."""

import math

import numpy as np

from orchestrator.algorithms.base import Algorithm
from orchestrator.buffer.groups import Group
from orchestrator.envs.demonstrations import DemonstrationRunner
from orchestrator.envs.environment import Runner
from orchestrator.envs.episodes import EpisodeRunner
from orchestrator.rewards.summary import failure_metrics
from orchestrator.rollouts.rollout import Rollout
from orchestrator.rollouts.tokens import unsampled
from orchestrator.training.model import TrainedModel
from shared.config import EnvConfig
from shared.rpc.samples import Sample


class Supervised(Algorithm):
    """It has no servers, rewards or advantages."""

    loss = "cross_entropy"

    def runner_for(self, episodes: EpisodeRunner) -> Runner:
        return DemonstrationRunner(episodes)

    async def assign_advantages(self, rollouts: list[Rollout]) -> list[Rollout]:
        return rollouts

    async def to_samples(self, groups: list[Group], policy: TrainedModel) -> list[Sample]:
        return [sample for group in groups for rollout in group.trainable for sample in unsampled(rollout.payload)]

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        return {}

    async def evaluate(
        self, env: EnvConfig, groups: list[list[Rollout]], policy: TrainedModel | None
    ) -> dict[str, float]:
        assert policy
        scores = await policy.score(
            [sample for group in groups for each in group for sample in unsampled(each.payload)]
        )
        loss = -float(np.concatenate(scores).mean(dtype=np.float64)) if scores else math.nan
        return {"loss": loss} | failure_metrics(env, groups)
