"""Stopping a run whose gradients are no longer finite. The trainer skips such an update, so it would learn nothing."""

import math

from orchestrator.buffer.groups import Group
from shared.errors import TandemError

MAX_NOT_FINITE = 3
LARGE_ADVANTAGE = 1e6


class GradientWatch:
    """Counts the gradients that were not finite since the last update."""

    def __init__(self) -> None:
        self._count = 0

    def check(self, metrics: dict[str, float], groups: list[Group]) -> None:
        if not metrics.get("update_skipped"):
            self._count = 0
        elif not math.isfinite(metrics["grad_norm"]):
            self._count += 1
        if self._count >= MAX_NOT_FINITE:
            largest = max(abs(rollout.advantage or 0) for group in groups for rollout in group.trainable)
            advice = (
                f"The last batch had an advantage of {largest:.3g}: scale the rewards down, or set advantage.normalize."
                if largest > LARGE_ADVANTAGE
                else "Lower trainer.optim.lr and resume from an earlier checkpoint, or check a loss of your own."
            )
            raise TandemError(f"the gradient was not finite in {self._count} steps, with no update between. {advice}")
