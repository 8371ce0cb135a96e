"""The learning rate of each step. It follows from the step and the config alone, so a resume needs no state."""

import math

from orchestrator.buffer.buffer import BufferState
from shared.config import Config, OptimConfig


def last_step(config: Config, contents: BufferState, *, as_the_step_began: bool = False) -> int:
    """Where the run ends if no more groups are filtered or fail."""
    if config.max_epochs is None:
        assert config.max_steps is not None
        return config.max_steps
    samplers = contents.samplers.values()
    undrawn = sum(
        max(0, (config.max_epochs - sampler.epoch) * len(sampler.order) - sampler.cursor) for sampler in samplers
    )
    num_groups = undrawn + len(contents.pending) + len(contents.repeats) + len(contents.dropped) * as_the_step_began
    by_data = contents.step + math.ceil(num_groups / config.groups_per_step)
    return min(by_data, config.max_steps or by_data)


def learning_rate(optim: OptimConfig, step: int, last_step: int) -> float:
    """Steps count from 1. The decay would reach its floor one step after the last, so that no step is idle."""
    if step <= optim.warmup_steps:
        return optim.lr * step / optim.warmup_steps
    progress = (step - 1 - optim.warmup_steps) / (last_step - optim.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[optim.decay]
    return optim.lr * (optim.min_lr_ratio + (1 - optim.min_lr_ratio) * left)
