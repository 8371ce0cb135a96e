"""A few actions from a server, for the trainer to score too. `training/logprob_check.py` compares the two."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from orchestrator.rollouts.denoising import DenoisingPayload
from orchestrator.rollouts.generation import Sampling
from orchestrator.servers.engine import CHECK
from shared.config import Config
from shared.rpc.samples import Sample

NUM_SAMPLES, NUM_TOKENS, MAX_PROMPT = 4, 6, 256


class Probe(Protocol):
    """A request that is cheap for both sides."""

    float32_limit: float  # two sides that start ten times closer than this can be held to it

    async def sample(self, server: Any, seed: int, *, is_exact: bool) -> list[Sample]:
        """`is_exact` says that there is no rounding noise to average out."""


class TokenProbe:
    """A few tokens in the middle of a prompt, where none is certain."""

    float32_limit = 1e-3

    def __init__(self, config: Config, prompt: list[int]) -> None:
        self._prompt = prompt[: min(MAX_PROMPT, (len(prompt) + 1) // 2)]
        self._max_tokens = min(NUM_TOKENS, config.model.seq_len - len(self._prompt))
        self._temperature = config.sampling.temperature

    async def sample(self, server: Any, seed: int, *, is_exact: bool) -> list[Sample]:
        max_tokens, start = 1 if is_exact else self._max_tokens, len(self._prompt)
        sampling = Sampling(NUM_SAMPLES, self._temperature, max_tokens, seed * NUM_SAMPLES, (), CHECK)
        return [
            Sample.of([*self._prompt, *reply.ids], range(start, start + len(reply.ids)), reply.logprobs, 0)
            for reply in await server.generate(self._prompt, sampling)
            if not reply.failure
        ]


@dataclass
class DenoisingProbe:
    """A group's first step, which is one latent for the model."""

    prompt: str
    float32_limit = 1e-5  # a mean over thousands of dimensions moves far less than a token's log-probability

    async def sample(self, server: Any, seed: int, *, is_exact: bool) -> list[Sample]:
        replies = await server.generate(self.prompt, Sampling(NUM_SAMPLES, 1, 1, seed * NUM_SAMPLES, (), CHECK))
        payloads = [DenoisingPayload.of(self.prompt, reply) for reply in replies if not reply.failure]
        return [sample for each in payloads for sample in each.to_samples(np.zeros(each.size, np.float32))]
