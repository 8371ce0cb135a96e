"""Each denoising step as a Gaussian over the next latent. A deterministic step is one with no deviation."""

import math
from typing import Any, Protocol

import torch
from diffusers import DDIMScheduler, FlowMatchEulerDiscreteScheduler
from torch import Tensor

from shared.rpc.trajectories import Denoising


class Schedule(Protocol):
    """The steps of one sampler."""

    scheduler: Any  # the diffusers scheduler that takes the same steps without noise
    deviations: list[float]  # of each step

    def mean(self, step: int, latents: Tensor, prediction: Tensor) -> Tensor: ...


class DdimSchedule:
    """DDIM (arXiv 2010.02502) with eta = `noise` in the stochastic steps, as in DDPO (arXiv 2305.13301)."""

    def __init__(self, config: dict[str, Any], denoising: Denoising) -> None:
        self.scheduler = scheduler = DDIMScheduler.from_config(config)
        scheduler.set_timesteps(denoising.steps)
        self._etas = [denoising.noise * (step < denoising.stochastic_steps) for step in range(denoising.steps)]
        zero, one = torch.zeros(1, 1, 1, 1), torch.ones(1, 1, 1, 1)
        self.deviations = [float(self._step(step, zero, zero, one)) for step in range(denoising.steps)]

    def mean(self, step: int, latents: Tensor, prediction: Tensor) -> Tensor:
        return self._step(step, latents, prediction, torch.zeros_like(latents))

    def _step(self, step: int, latents: Tensor, prediction: Tensor, noise: Tensor) -> Tensor:
        timestep, eta = int(self.scheduler.timesteps[step]), self._etas[step]
        result: Tensor = self.scheduler.step(prediction, timestep, latents, eta, variance_noise=noise).prev_sample
        return result


class FlowSchedule:
    """Euler steps, where the stochastic ones follow the SDE of Flow-GRPO (arXiv 2505.05470).

    At noise level s, with its change d < 0 and the predicted velocity u, such a step from x has the mean
    `x (1 + g^2 d / 2s) + u (1 + g^2 (1 - s) / 2s) d` and the deviation `g sqrt(-d)`, with
    `g = noise sqrt(s / (1 - s))`. The first level is 1, so in that divisor the second stands in for it.
    """

    def __init__(self, config: dict[str, Any], denoising: Denoising, **spacing: Any) -> None:
        self.scheduler = FlowMatchEulerDiscreteScheduler.from_config(config, stochastic_sampling=False)
        self.scheduler.set_timesteps(denoising.steps, **spacing)
        levels = self.scheduler.sigmas.tolist()
        self.deviations: list[float] = []
        self._factors: list[tuple[float, float]] = []
        for step in range(denoising.steps):
            s, d = levels[step], levels[step + 1] - levels[step]
            g = denoising.noise * math.sqrt(s / (1 - min(s, levels[1]))) * (step < denoising.stochastic_steps)
            self.deviations.append(g * math.sqrt(-d))
            self._factors.append((1 + g**2 * d / (2 * s), (1 + g**2 * (1 - s) / (2 * s)) * d))

    def mean(self, step: int, latents: Tensor, prediction: Tensor) -> Tensor:
        of_latents, of_prediction = self._factors[step]
        return latents * of_latents + prediction * of_prediction


def log_density(latents: Tensor, means: Tensor, deviations: Tensor) -> Tensor:
    """Of latents [B, C, H, W] under Gaussians with these means and deviations [B], as a mean over C, H and W."""
    squared = (latents - means).square().flatten(1).mean(1)
    return -squared / (2 * deviations**2) - deviations.log() - math.log(2 * math.pi) / 2
