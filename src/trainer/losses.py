"""Losses. Each maps whole rollouts' log-probabilities to a sum, and says what that sum is divided by."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from shared.config import LossConfig
from shared.wire import Sample


@dataclass(frozen=True)
class Scores:
    """The P tokens of a micro-batch that carry loss, rollout after rollout."""

    logprobs: Tensor  # [P], the trainer's, with a gradient
    sampler_logprobs: Tensor  # [P]
    advantages: Tensor  # [P]
    lengths: list[int]  # tokens of each rollout


class Loss(Protocol):
    def total(self, scores: Scores) -> Tensor: ...

    def count(self, sample: Sample) -> int:
        """What this rollout adds to the divisor, whether or not it is computed."""

    def can_skip(self, sample: Sample) -> bool:
        """Whether this rollout's gradient is zero whatever the model says."""


@dataclass(frozen=True)
class MaskedRatioLoss:
    """`-keep * A * r` for each token, with r = p / q the trainer's probability over the sampler's."""

    config: LossConfig

    def total(self, scores: Scores) -> Tensor:
        with torch.no_grad():
            shift = scores.logprobs.exp() - scores.sampler_logprobs.exp()
            keep = shift * scores.advantages.sign() <= self.config.max_shift
            ratio = (scores.logprobs - scores.sampler_logprobs).exp().clamp(max=self.config.max_ratio)
        # The last factor is 1, with the gradient of log p: a capped token still learns, at the capped weight.
        return -(keep * scores.advantages * ratio * (scores.logprobs - scores.logprobs.detach()).exp()).sum()

    def count(self, sample: Sample) -> int:
        return len(sample.positions)

    def can_skip(self, sample: Sample) -> bool:
        return sample.advantage == 0
