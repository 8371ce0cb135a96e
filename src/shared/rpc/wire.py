"""The messages between orchestrator and trainer: msgpack in one ZeroMQ frame, with arrays as raw bytes."""

import math
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from shared.config import Config
from shared.config.trainer import BUILT_IN_LOSSES
from shared.errors import InputError

PROTOCOL = 1
MAX_MESSAGE_BYTES = 64 << 20

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Metrics = dict[str, float]


class Sample(msgspec.Struct, array_like=True):
    """One rollout as the trainer sees it."""

    token_bytes: bytes
    position_bytes: bytes
    logprob_bytes: bytes
    advantage: float

    @classmethod
    def of(cls, tokens: Any, positions: Any, logprobs: Any, advantage: float) -> Self:
        return cls(
            np.asarray(tokens, "<i4").tobytes(),
            np.asarray(positions, "<i4").tobytes(),
            np.asarray(logprobs, "<f4").tobytes(),
            float(advantage),
        )

    @property
    def tokens(self) -> Ints:
        """Prompt and completion."""
        return np.frombuffer(self.token_bytes, "<i4")

    @property
    def positions(self) -> Ints:
        """The places in `tokens` that carry loss, rising."""
        return np.frombuffer(self.position_bytes, "<i4")

    @property
    def logprobs(self) -> Floats:
        """The sampler's log-probability at each of `positions`. Empty if nothing was sampled, for cross-entropy."""
        return np.frombuffer(self.logprob_bytes, "<f4")


class Message(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    pass


class Hello(Message):
    protocol: int
    nonce: str | None
    config: dict[str, Any]


class ForwardBackward(Message):
    samples: list[Sample]
    temperature: float
    loss: str | None = None  # a built-in one, in place of the config's


class MeasureGap(Message):
    """Compare the trainer's log-probabilities with the samples', and change nothing."""

    samples: list[Sample]
    temperature: float


class Place(Message):
    """Which parts are on the device. The others wait in host memory."""

    model: bool
    optimizer: bool


class MergeAdapter(Message):
    path: str


class OptimStep(Message):
    lr: float


class ExportWeights(Message):
    path: str


class SaveState(Message):
    path: str


class LoadState(Message):
    path: str


class Close(Message):
    exit_code: int
    reason: str


Verb = (
    Hello
    | ForwardBackward
    | MeasureGap
    | Place
    | OptimStep
    | ExportWeights
    | MergeAdapter
    | SaveState
    | LoadState
    | Close
)


class Request(msgspec.Struct):
    """Numbered from 0, the Hello. Requests take effect in order; those that write files are answered when done."""

    id: int
    verb: Verb


class Reply(Message):
    id: int
    version: int
    metrics: Metrics


class Refusal(Message):
    """The request failed, and the trainer goes on. `id` is None if the request could not be read."""

    id: int | None
    message: str


class Heartbeat(Message):
    stop_signal: int | None = None
    """Set once the trainer was told to stop. It keeps answering for the grace period."""


class PublishedAddress(msgspec.Struct):
    """What a trainer on a free port leaves in the run folder."""

    address: str
    nonce: str
    pid: int
    started: float  # when that process did


encode = msgspec.msgpack.encode
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_answer = msgspec.msgpack.Decoder(Reply | Refusal | Heartbeat).decode


def check_samples(verb: ForwardBackward | MeasureGap, seq_len: int, vocab_size: int, first_index: int = 0) -> None:
    if not 0 < verb.temperature < math.inf:
        raise InputError(f"the temperature must be positive, not {verb.temperature}")
    if isinstance(verb, ForwardBackward) and verb.loss not in (None, *BUILT_IN_LOSSES):
        raise InputError(f"the loss must be one of {', '.join(BUILT_IN_LOSSES)}, not {verb.loss!r}")
    may_be_unsampled = isinstance(verb, ForwardBackward) and verb.loss == "cross_entropy"
    for index, sample in enumerate(verb.samples, first_index):
        if fault := _fault_of(sample, seq_len, vocab_size, may_be_unsampled=may_be_unsampled):
            raise InputError(f"sample {index} {fault}")


def _fault_of(sample: Sample, seq_len: int, vocab_size: int, *, may_be_unsampled: bool) -> str | None:
    tokens, positions, logprobs = sample.tokens, sample.positions, sample.logprobs
    if not 2 <= len(tokens) <= seq_len:
        return f"has {len(tokens)} tokens, but needs from 2 to model.seq_len = {seq_len}"
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        return f"has a token outside the vocabulary of {vocab_size}"
    if not len(positions) or (np.diff(positions, prepend=0, append=len(tokens)) <= 0).any():
        return "needs loss positions that rise, after the first token and up to the last"
    has_enough = len(logprobs) == len(positions) or (may_be_unsampled and not len(logprobs))
    if not (has_enough and np.isfinite(logprobs).all() and math.isfinite(sample.advantage)):
        return "needs a finite advantage, and a finite log-probability at each loss position"
    return None


def agreed_config(config: Config) -> dict[str, Any]:
    """The settings that both sides must have in common."""
    own = {"address", "ranks", "connect_timeout", "heartbeat_timeout"}
    return config.model_dump(mode="json", include={"output_dir", "model", "trainer"}, exclude={"trainer": own})


def read_address(path: Path) -> PublishedAddress | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=PublishedAddress)
    except FileNotFoundError:
        return None
