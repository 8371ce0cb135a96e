"""The messages between orchestrator and trainer: msgpack in one ZeroMQ frame, with arrays as raw bytes."""

from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from shared.config import Config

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
        """The sampler's log-probability at each of `positions`."""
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


def agreed_config(config: Config) -> dict[str, Any]:
    """The settings that both sides must have in common."""
    own = {"address", "ranks", "connect_timeout", "heartbeat_timeout"}
    return config.model_dump(mode="json", include={"output_dir", "model", "trainer"}, exclude={"trainer": own})


def read_address(path: Path) -> PublishedAddress | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=PublishedAddress)
    except FileNotFoundError:
        return None
