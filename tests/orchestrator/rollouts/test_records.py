from dataclasses import asdict

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.migrations import upgrade_rollout
from orchestrator.rollouts import records
from orchestrator.rollouts.rollout import Attachment, Payload, Rollout, TokenSequence
from orchestrator.rollouts.tokens import TokenPayload
from tests.support.project import last_sequence


def through_arrow(rollout):
    return pa.array([records.to_record(rollout)], pa.struct(records.ROLLOUT_FIELDS)).to_pylist()[0]


@st.composite
def sequences(draw):
    """A prompt, and then replies that may each be followed by the environment's tokens."""
    ids = st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=4)
    sequence = TokenSequence.of_prompt(draw(ids))
    for reply in draw(st.lists(ids, max_size=3)):
        sequence = sequence.with_sampled(np.int32(reply), -np.float32(reply) - 1)
        sequence = sequence.with_context(draw(ids | st.just([])))
    return sequence


@given(st.lists(sequences(), max_size=3))
def test_each_sampled_token_of_any_sequences_is_stored_and_trained_once(listed):
    rollout = Rollout(TokenPayload("p", "c", tuple(listed)), "stop", 1.0, 0.5)
    loaded = records.from_record(through_arrow(rollout))
    np.testing.assert_equal(asdict(loaded), asdict(rollout))
    samples = loaded.payload.to_samples(np.arange(loaded.size))
    assert [value for sample in samples for value in sample.advantages] == list(range(loaded.size))
    assert all((sample.logprobs == -np.float32(sample.tokens[sample.positions]) - 1).all() for sample in samples)


@given(sequences())
def test_format_1s_columns_give_the_sequence_back(sequence):
    record = through_arrow(Rollout(TokenPayload(sequences=(sequence,)), "stop"))
    columns = last_sequence(record)
    assert len(columns["logprobs"]) == len(columns["completion_ids"])
    newer = ("kind", "sequences", "arrays", "attachments", "metrics")
    older = {name: value for name, value in record.items() if name not in newer}
    assert upgrade_rollout(older | columns) == record | columns


def test_a_denoising_trajectory_needs_a_payload_class_and_no_change_of_format(monkeypatch):
    class Trajectory(Payload):
        kind = "trajectory"
        size = property(lambda self: len(self.arrays["logprobs"]))
        to_samples = why_untrainable = None

    monkeypatch.setitem(records.PAYLOAD_KINDS, Trajectory.kind, Trajectory)
    latents = np.random.default_rng(0).normal(size=(3, 4, 8, 8)).astype(np.float16)[:, :, ::2]
    arrays = {"latents": latents, "logprobs": np.float32([-0.5, -0.7]), "timesteps": np.int64([999, 800])}
    rollout = Rollout(Trajectory("a cat", arrays=arrays, attachments={"image": Attachment("image/png", b"\0")}), "stop")
    loaded = records.from_record(record := through_arrow(rollout))
    np.testing.assert_equal(asdict(loaded), asdict(rollout))
    assert (type(loaded.payload), loaded.payload.arrays["latents"].dtype) == (Trajectory, np.float16)
    assert (record["length"], record["sequences"]) == (2, [])
