"""The payload of a language model's rollout."""

from orchestrator.rollouts.rollout import Payload
from shared.config import Config
from shared.rpc.samples import Floats, Sample


class TokenPayload(Payload):
    """One or more token sequences. Its actions are their sampled tokens, sequence after sequence.

    Each sequence is a sample of its own, so a loss that takes a mean over a rollout takes it over each sequence.
    """

    kind = "tokens"

    @property
    def size(self) -> int:
        return sum(len(sequence.positions) for sequence in self.sequences)

    def to_samples(self, advantages: Floats) -> list[Sample]:
        samples, start = [], 0
        for each in self.sequences:
            end = start + len(each.positions)
            if end > start:
                samples.append(Sample.of(each.token_ids, each.positions, each.logprobs, advantages[start:end]))
            start = end
        return samples

    def why_untrainable(self, config: Config) -> str | None:
        is_too_long = any(len(sequence) > config.model.seq_len for sequence in self.sequences)
        return "it is longer than model.seq_len" if is_too_long else None
