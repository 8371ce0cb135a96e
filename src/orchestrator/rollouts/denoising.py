"""The payload of a diffusion model's rollout."""

from dataclasses import replace
from typing import Self

import msgspec
import numpy as np

from orchestrator.rollouts.generation import Trajectory
from orchestrator.rollouts.rollout import IMAGE, SEED, Attachment, Payload
from shared.config import Config
from shared.modeling.diffusion.spec import denoising_of
from shared.rpc.samples import LATENTS, Floats, Sample
from shared.rpc.trajectories import Denoising
from shared.rpc.wire import MAX_MESSAGE_BYTES

MAX_LATENT_BYTES = MAX_MESSAGE_BYTES // 4  # in one sample, which leaves as much again for its prompt


class DenoisingPayload(Payload):
    """A trajectory. Its actions are the stochastic steps, and its `completion` only names the starting noise.

    It has the arrays `latents`, `logprobs` and `seed`, and the attachments `image`, `conditioning` and `denoising`.
    """

    kind = "denoising"

    @classmethod
    def of(cls, prompt: str, trajectory: Trajectory) -> Self:
        arrays = {"latents": trajectory.latents, "logprobs": trajectory.logprobs, SEED: np.array([trajectory.seed])}
        attachments = {
            IMAGE: Attachment("image/png", trajectory.image),
            "conditioning": Attachment("application/x-safetensors", trajectory.conditioning),
            "denoising": Attachment("application/json", msgspec.json.encode(trajectory.denoising)),
        }
        return cls(prompt, f"an image from seed {trajectory.seed}", (), arrays, attachments)

    @property
    def size(self) -> int:
        return len(self.arrays["logprobs"])

    def to_samples(self, advantages: Floats) -> list[Sample]:
        """One, unless the trajectory is too large for a message."""
        latents, samples = self.arrays["latents"], []
        length = MAX_LATENT_BYTES // latents[0].nbytes - 1
        for start in range(0, self.size, length):
            steps = np.arange(start, min(start + length, self.size))
            sample = Sample.of([], steps, self.arrays["logprobs"][steps], advantages[steps])
            sample.arrays[LATENTS] = latents[start : steps[-1] + 2].tobytes()
            sample.conditioning = self.attachments["conditioning"].data
            samples.append(sample)
        return samples

    def why_untrainable(self, config: Config) -> str | None:
        is_same = msgspec.json.decode(self.attachments["denoising"].data, type=Denoising) == denoising_of(config)
        return None if is_same else "it was sampled with other settings of [diffusion]"

    def for_log(self) -> Self:
        arrays = {name: array for name, array in self.arrays.items() if name != "latents"}
        return replace(self, arrays=arrays, attachments={"denoising": self.attachments["denoising"]})
