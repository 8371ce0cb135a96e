"""The work of configs/diffusion.toml as a plain synchronous loop over a diffusers pipeline, with nothing of Tandem's.

usage: diffusers_loop.py MODEL STEPS. It prints each step's seconds and mean reward as a line of JSON.
"""

import json
import sys
import time
from pathlib import Path

import torch
from diffusers import DDIMPipeline
from huggingface_hub import snapshot_download

GROUPS, GROUP_SIZE, STEPS, STOCHASTIC_STEPS, CLIP = 2, 8, 5, 2, 1e-3


def download(model):
    return snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])


def gaussian(pipeline, latents, timestep, eta):
    """The mean and deviation of DDIM's next latent."""
    scheduler = pipeline.scheduler
    prediction = pipeline.unet(latents, timestep).sample
    mean = scheduler.step(prediction, timestep, latents, eta, variance_noise=torch.zeros_like(latents)).prev_sample
    previous = timestep - scheduler.config.num_train_timesteps // STEPS
    return mean, eta * scheduler._get_variance(timestep, previous) ** 0.5


def logprobs_of(latents, mean, deviation):
    return torch.distributions.Normal(mean, deviation).log_prob(latents).mean((1, 2, 3))


@torch.no_grad()
def sample_group(pipeline):
    size = pipeline.unet.config.sample_size
    latents, actions = torch.randn(1, 3, size, size).repeat(GROUP_SIZE, 1, 1, 1), []
    for step, timestep in enumerate(pipeline.scheduler.timesteps):
        mean, deviation = gaussian(pipeline, latents, timestep, float(step < STOCHASTIC_STEPS))
        after = mean + deviation * torch.randn_like(mean)
        if step < STOCHASTIC_STEPS:
            actions.append((timestep, latents, after, logprobs_of(after, mean, deviation)))
        latents = after
    red, green, blue = (latents / 2 + 0.5).clamp(0, 1).mean((2, 3)).T
    return actions, red - (green + blue) / 2


def train(model, num_steps):
    pipeline = DDIMPipeline.from_pretrained(model if Path(model).is_dir() else download(model))
    pipeline.scheduler.set_timesteps(STEPS)
    optimizer = torch.optim.AdamW(pipeline.unet.parameters(), lr=3e-5, weight_decay=0, fused=True)
    for _ in range(num_steps):
        start, groups = time.perf_counter(), [sample_group(pipeline) for _ in range(GROUPS)]
        for actions, rewards in groups:
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            for timestep, before, after, old in actions:
                ratio = (logprobs_of(after, *gaussian(pipeline, before, timestep, 1.0)) - old).exp()
                loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
                (loss / (GROUPS * STOCHASTIC_STEPS)).backward()
        torch.nn.utils.clip_grad_norm_(pipeline.unet.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        reward = torch.cat([rewards for _, rewards in groups]).mean().item()
        print(json.dumps({"time/step": time.perf_counter() - start, "reward/mean": reward}), flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    train(sys.argv[1], int(sys.argv[2]))
