"""Packing denoising steps into passes, so that each distinct latent goes through the model once.

The rollouts of a group share their prompt and starting noise, so they share the prediction of their first step. A
trajectory's steps do not depend on each other, so they may lie in different passes.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shared.rpc.samples import Sample


class State(NamedTuple):
    """All that the denoiser sees."""

    conditioning: bytes
    step: int
    latent: memoryview


@dataclass(frozen=True)
class Pass:
    """One micro-batch. Each of its samples is a single step."""

    states: list[State]
    samples: list[Sample]
    sources: list[int]  # for each sample, the state that it left
    results: list[memoryview]  # and the latent that it reached

    @property
    def size(self) -> int:
        return len(self.states)


def pack(samples: list[Sample], max_states: int, ranks: int, *, share_states: bool = True) -> list[Pass]:
    """The fewest passes that fit, rounded up to a multiple of `ranks`, and even in size."""
    actions: dict[tuple[State, int], list[tuple[Sample, memoryview]]] = {}
    for number, sample in enumerate(samples):
        latents, size = memoryview(sample.latent_bytes), len(sample.latent_bytes) // (len(sample.positions) + 1)
        for index, step in enumerate(sample.positions.tolist()):
            before, after = (latents[start : start + size] for start in (index * size, (index + 1) * size))
            single = Sample.of([], [step], sample.logprobs[[index]], sample.advantages[index])
            state = State(sample.conditioning or b"", step, before)
            actions.setdefault((state, 0 if share_states else number), []).append((single, after))
    keys = list(actions)
    count = math.ceil(len(keys) / (max_states * ranks)) * ranks
    passes = []
    for index in range(count):
        own = keys[index * len(keys) // count : (index + 1) * len(keys) // count]
        singles = [single for key in own for single, _ in actions[key]]
        results = [after for key in own for _, after in actions[key]]
        sources = [source for source, key in enumerate(own) for _ in actions[key]]
        # FSDP needs every rank in every pass. A rank with nothing to do computes a state, and gives it no weight.
        passes.append(Pass([state for state, _ in own or keys[:1]], singles, sources, results))
    return passes
