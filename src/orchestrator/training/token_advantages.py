"""The stage between the buffer and the trainer, which gives each sampled token its advantage.

Algorithms differ here and in the loss. The loop takes the stage as a function of one rollout.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from orchestrator.buffer.groups import Group
from orchestrator.envs.advantages import PER_TOKEN
from orchestrator.rollouts.rollout import TEACHER_LOGPROBS, Rollout
from orchestrator.rollouts.tokens import sampler_logprobs
from shared.config import Config
from shared.rpc.samples import Floats, Sample

TokenAdvantages = Callable[[Rollout], Floats]  # [rollout.size]


def from_rewards(rollout: Rollout) -> Floats:
    """As in GRPO, every token has its rollout's advantage, unless `advantage.function` gave one for each."""
    if PER_TOKEN in rollout.payload.arrays:
        return rollout.payload.arrays[PER_TOKEN]
    return np.full(rollout.size, rollout.advantage, np.float32)


def with_teacher(weight: float, rollout: Rollout) -> Floats:
    """Adds `weight * (log teacher - log student)`, whose expectation is minus the reverse KL at that token.

    This is the gradient of GKD's on-policy reverse KL (arXiv 2306.13649), estimated from the sampled token alone.
    """
    teacher: Floats = rollout.payload.arrays[TEACHER_LOGPROBS]
    return from_rewards(rollout) + np.float32(weight) * (teacher - sampler_logprobs(rollout.payload))


def as_configured(config: Config) -> TokenAdvantages:
    return partial(with_teacher, config.teacher.weight) if config.teacher else from_rewards


def to_samples(groups: list[Group], token_advantages: TokenAdvantages) -> list[Sample]:
    rollouts = [rollout for group in groups for rollout in group.trainable]
    return [sample for rollout in rollouts for sample in rollout.payload.to_samples(token_advantages(rollout))]
