"""What the planner takes as given: the rollouts' lengths and rewards, and how fast each part is."""

import asyncio
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from orchestrator.rewards.styles import Progress
from orchestrator.rollouts.generation import Completion, Sampling
from orchestrator.rollouts.rollout import Rollout, TokenSequence
from orchestrator.rollouts.tokens import TokenPayload
from orchestrator.servers.server import Server
from shared.rpc.samples import Floats, Sample
from tandem.plan.decoding import Speed


class _BlankPayload(TokenPayload):
    """Its tokens take no memory, and no time to copy."""

    def to_samples(self, advantages: Floats) -> list[Sample]:
        return [Sample(b"", b"", {"advantages": advantages.tobytes()})]


@dataclass(frozen=True)
class ModelledGroup:
    """The lengths and rewards of one problem's rollouts."""

    lengths: list[int]
    rewards: list[float]  # for the buffer's filters, if they come from a run

    @cached_property
    def completions(self) -> list[Completion]:
        blanks: list[Any] = [np.ndarray(length, np.int32, bytes(4), strides=(0,)) for length in self.lengths]
        return [Completion("", blank, blank, "stop", None) for blank in blanks]

    @cached_property
    def rollouts(self) -> list[Rollout]:
        sequences = [TokenSequence(each.ids, each.ids, each.logprobs) for each in self.completions]
        pairs = zip(sequences, self.rewards, strict=True)
        return [Rollout(_BlankPayload(sequences=(each,)), "stop", reward, 0.0) for each, reward in pairs]


@dataclass(frozen=True)
class Workload:
    """The model of a job, and the environment of a planned run.

    Its problems are its groups, so a slow problem stays slow.
    """

    groups: list[ModelledGroup]
    speed: Speed
    step_seconds: float  # for a batch of average length
    sync_seconds: float = 0.0
    export_seconds: float = 0.0
    reward_seconds: float = 0.0
    is_step_fixed: bool = False  # whatever the lengths, as in a simulated run
    step_length: float | None = None  # the mean length at which `step_seconds` was measured, if it was
    num_servers: int = 1

    @cached_property
    def mean_length(self) -> float:
        return fmean(length for group in self.groups for length in group.lengths)

    async def generate(self, problem_id: int, server: Server, sampling: Sampling) -> list[Completion]:
        return await server.generate([problem_id], sampling)

    async def score(self, problem_id: int, episodes: list[Completion], progress: Progress) -> list[Rollout]:
        if self.reward_seconds:
            await asyncio.sleep(self.reward_seconds)
        return self.groups[problem_id].rollouts


def log_normal_groups(count: int, size: int, median: float, sigma: float, limit: int, seed: int) -> list[ModelledGroup]:
    """Each rollout's length is drawn by itself."""
    lengths = np.random.default_rng(seed).lognormal(np.log(median), sigma, (count, size)).round().clip(1, limit)
    return [ModelledGroup(row, [float(index % 2) for index in range(size)]) for row in lengths.astype(int).tolist()]
