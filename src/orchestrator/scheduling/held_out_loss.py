"""Evaluation in a supervised run: the trainer's cross-entropy on held-out demonstrations."""

import math
from dataclasses import dataclass

import numpy as np

from orchestrator.envs.environment import Environment
from orchestrator.rewards.styles import Progress
from orchestrator.rollouts.generation import Sampling
from orchestrator.training.connection import TrainerConnection, within_message_limit
from shared.rpc.samples import Sample

_ONE = Sampling(n=1, temperature=1, max_tokens=1, seed=0)


@dataclass
class HeldOutLoss:
    """A demonstration's log-probabilities are 0, so the trainer's gap to them is its loss."""

    trainer: TrainerConnection
    envs: dict[str, Environment]

    async def evaluate(self, progress: Progress) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, env in self.envs.items():
            samples, num_failed = await _samples_of(env)
            total = count = 0.0
            for part in within_message_limit(samples):
                mean, _ = await self.trainer.measure_gap(part, temperature=1)
                num_tokens = sum(len(sample.positions) for sample in part)
                total += mean * num_tokens
                count += num_tokens
            metrics |= {f"eval/{name}/loss": total / count if count else math.nan, f"eval/{name}/failed": num_failed}
        return metrics


async def _samples_of(env: Environment) -> tuple[list[Sample], int]:
    """With the number of rows that gave none."""
    rollouts = [each.to_rollout() for row in range(len(env.problems)) for each in await env.generate(row, None, _ONE)]
    samples = [sample for each in rollouts for sample in each.payload.to_samples(np.zeros(each.size, np.float32))]
    return samples, sum(each.failure is not None for each in rollouts)
