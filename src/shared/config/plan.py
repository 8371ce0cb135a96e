"""The keys of [plan]."""

from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from shared.config.section import Section


class PlanConfig(Section):
    """[plan]: what `tandem plan` assumes, and what it tries."""

    run: Path | None = None
    """For `tandem plan`: an earlier run's folder, for the lengths and speeds that this table leaves out."""
    gpus: NonNegativeInt | None = None
    """The GPUs of trainer and servers together, or 0 for a CPU. By default as many as are visible or asked for."""
    gpu_memory_gb: PositiveFloat | None = None
    """The memory of each, in GiB. By default that of the visible ones, or 80."""
    gpu_capability: PositiveFloat | None = None
    """Their CUDA capability, such as 7.5 for a T4. By default that of the visible ones, or 9."""
    max_staleness: list[NonNegativeInt] = Field(default=[0, 1, 2, 4, 8], min_length=1)
    """The bounds to try."""
    servers: list[PositiveInt] = []
    """The numbers of servers to try. By default 1, 2 and 4 times that of the run, or of inference.urls."""
    steps: PositiveInt = 40
    """Steps to measure for each, once the buffer has filled."""
    median_length: PositiveInt | None = None
    """Rollouts are log-normal around this many tokens, up to sampling.max_tokens."""
    length_sigma: NonNegativeFloat = 1
    """The deviation of their logarithm."""
    rollout_speed: PositiveFloat | None = None
    """Tokens a second of a rollout that has a server to itself."""
    server_speed: PositiveFloat | None = None
    """Tokens a second of a saturated server."""
    saturation: Literal["gradual", "sharp"] = "gradual"
    """Whether each further rollout slows the others a little, or none does until the server is saturated."""
    step_seconds: NonNegativeFloat | None = None
    """The trainer's time for a batch of average length. By default the run's, or that of trainer.simulate."""
    sync_seconds: NonNegativeFloat | None = None
    """How long a sync pauses the servers. By default the same, or 0."""
    reward_seconds: NonNegativeFloat | None = None
    """The time to score a group. By default the run's, or 0."""
