"""The payload of a language model's rollout."""

from dataclasses import replace
from typing import Self

import numpy as np

from orchestrator.rollouts.rollout import IMAGE_COUNTS, PROMPT_IMAGE, Attachment, Payload
from shared.config import Config
from shared.modeling.vision.files import media_type_of, thumbnail
from shared.rpc.samples import Floats, Sample, pack_images


class TokenPayload(Payload):
    """One or more token sequences. Its actions are their sampled tokens, sequence after sequence.

    Each sequence is a sample of its own, so a loss that takes a mean over a rollout takes it over each sequence.
    """

    kind = "tokens"

    @property
    def size(self) -> int:
        return sum(len(sequence.positions) for sequence in self.sequences)

    def with_images(self, images: tuple[bytes, ...], counts: list[int]) -> Self:
        """Each sequence shows as many of the images as its count says, from the first on."""
        arrays = {} if set(counts) == {len(images)} else {IMAGE_COUNTS: np.array(counts, np.int32)}
        return replace(self, arrays={**self.arrays, **arrays}, attachments=attach_images(images))

    def to_samples(self, advantages: Floats) -> list[Sample]:
        samples, start, images = [], 0, images_in(self)
        counts = list(self.arrays.get(IMAGE_COUNTS, [len(images)] * len(self.sequences)))
        packed = {count: pack_images(images[:count]) for count in set(counts)}
        for each, count in zip(self.sequences, counts, strict=True):
            end = start + len(each.positions)
            if end > start:
                samples.append(Sample.of(each.token_ids, each.positions, each.logprobs, advantages[start:end]))
                samples[-1].conditioning = packed[count]
            start = end
        return samples

    def why_untrainable(self, config: Config) -> str | None:
        is_too_long = any(len(sequence) > config.model.seq_len for sequence in self.sequences)
        return "it is longer than model.seq_len" if is_too_long else None

    def for_log(self) -> Self:
        small = {
            name: Attachment("image/jpeg", thumbnail(each.data)) if name.startswith(PROMPT_IMAGE) else each
            for name, each in self.attachments.items()
        }
        return replace(self, attachments=small)


def unsampled(payload: Payload) -> list[Sample]:
    """A demonstration's samples, which have no sampler's log-probabilities."""
    return [sample.with_arrays(logprobs=()) for sample in payload.to_samples(np.zeros(payload.size, np.float32))]


def attach_images(images: tuple[bytes, ...]) -> dict[str, Attachment]:
    return {f"{PROMPT_IMAGE}{number}": Attachment(media_type_of(each), each) for number, each in enumerate(images)}


def images_in(payload: Payload) -> tuple[bytes, ...]:
    """Those of its prompts."""
    return tuple(each.data for name, each in payload.attachments.items() if name.startswith(PROMPT_IMAGE))


def sampler_logprobs(payload: Payload) -> Floats:
    return np.concatenate([np.empty(0, np.float32), *(each.logprobs for each in payload.sequences)])
