"""What the trainer measures in the passes of one step."""

import math

import numpy as np
import torch

from shared.rpc.wire import Metrics
from trainer.losses import Loss, Scores
from trainer.policy import MicroBatch
from trainer.world import World

_SUMS = ("loss", "gap", "shift", "shift_squared", "entropy", "kl", "clipped", "clippable")
_COUNTS = ("scored", "sampled", "computed")


class StepMetrics:
    """This rank's running totals. A shift is an importance ratio minus 1, which keeps the digits of one near 1."""

    def __init__(self) -> None:
        self._sums = dict.fromkeys(_SUMS + _COUNTS, 0.0)
        self._largest = {"up": -math.inf, "down": -math.inf}  # shifts

    @torch.no_grad()
    def add(
        self, batch: MicroBatch, scores: Scores, loss: Loss | None, total: torch.Tensor, entropy: torch.Tensor
    ) -> None:
        is_sampled = np.repeat([len(sample.logprobs) > 0 for sample in batch.samples], scores.lengths)
        is_given = entropy.new_tensor(is_sampled) == 0  # a demonstration has no sampler
        log_ratio = scores.log_ratio.masked_fill(is_given, 0)
        shift = log_ratio.clamp(max=20).expm1()
        terms = {"loss": total, "gap": log_ratio.abs(), "shift": shift, "shift_squared": shift**2, "entropy": entropy}
        if scores.reference_logprobs is not None:
            terms["kl"] = scores.kl
        if loss and (clipped := loss.clipped(scores)) is not None:
            terms |= {"clipped": clipped.float(), "clippable": (scores.advantages != 0).float()}
        extremes = [each.masked_fill(is_given, -math.inf).max() for each in (shift, -shift)]
        *sums, up, down = torch.stack([*(each.sum() for each in terms.values()), *extremes]).tolist()  # one wait
        for name, value in zip([*terms, *_COUNTS], [*sums, len(is_sampled), is_sampled.sum(), batch.size], strict=True):
            self._sums[name] += float(value)
        self._largest = {"up": max(self._largest["up"], up), "down": max(self._largest["down"], down)}

    def over_ranks(self, world: World, loss_divisor: int, *, has_reference: bool) -> Metrics:
        sums, largest = world.sum(self._sums), world.max(self._largest)
        metrics = {
            "loss": sums["loss"] / max(1, loss_divisor),
            "entropy/mean": sums["entropy"] / max(1, sums["scored"]),
            "tokens/computed": sums["computed"],
        }
        if sums["sampled"]:
            metrics["logprob_gap/mean"] = sums["gap"] / sums["sampled"]
            shift = sums["shift"] / sums["sampled"]
            metrics |= {"ratio/mean": 1 + shift, "ratio/min": 1 - largest["down"], "ratio/max": 1 + largest["up"]}
            metrics["ratio/std"] = math.sqrt(max(0, sums["shift_squared"] / sums["sampled"] - shift**2))
        if sums["clippable"]:
            metrics["clipped/share"] = sums["clipped"] / sums["clippable"]
        if has_reference:
            metrics["kl/mean"] = sums["kl"] / max(1, sums["scored"])
        return metrics
