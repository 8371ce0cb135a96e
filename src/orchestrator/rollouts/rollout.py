"""A rollout is a summary and a payload.

The buffer, the metrics and the planner read only the summary. A payload is opened by the environment that makes it, by
`records.py`, which stores it, and on its way to the trainer, where it gets its advantages and becomes samples.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from orchestrator.rollouts.turns import Turn, for_each_action, turns_of
from shared.config import Config
from shared.rpc.choices import EXPERTS, Choices, joined
from shared.rpc.samples import Floats, Ints, Sample
from shared.runtime.spool import Bytes

IMAGE = "image"  # the attachment that a rollout made, if it made one
CALLS = "calls"  # the attachment with an agent's calls, as JSON
SEED = "seed"  # the array with the seed of that image's starting noise
PROMPT_IMAGE = "prompt_image_"  # with a number from 0, the attachments with the images of a prompt
IMAGE_COUNTS = "image_counts"  # the array with how many of those each sequence has, if some have fewer than all
IMAGE_NUMBERS = "image_numbers"  # and the one with which they are, sequence after sequence, if not the first ones
PER_TOKEN = "advantages"  # the array with an advantage for each action, if they differ
TOOL_CALLS, TOOL_ERRORS = "tools/calls", "tools/errors"  # among the metrics of a rollout that could call tools
IS_DESIRABLE = "is_desirable"  # and among those of a reply that the data gives a label
INCOMPLETE = "incomplete"  # of an evaluation: how many rollouts it lacks through no fault of their replies
DECLINED = "declined"  # and the share of its rollouts that a reward chose not to score
OPPOSITION = "opposition"  # how far one role's gain is another's loss: see rewards/opposition.py


@dataclass(frozen=True, slots=True, eq=False)
class TokenSequence:
    """Tokens as the model saw them, and which of them it sampled."""

    token_ids: Ints
    positions: Ints  # the sampled places in token_ids, rising
    logprobs: Floats  # the sampler's, one for each of positions
    choices: Choices = field(default_factory=dict)  # what else the sampler chose, if the run trains with that

    @classmethod
    def of_prompt(cls, token_ids: list[int]) -> Self:
        return cls(np.array(token_ids, np.int32), np.empty(0, np.int32), np.empty(0, np.float32))

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def prompt_ids(self) -> Ints:
        """All before the first sampled token."""
        return self.token_ids[: self.positions[0] if len(self.positions) else None]

    @property
    def completion_ids(self) -> Ints:
        """All from the first sampled token on, with any that the environment added."""
        return self.token_ids[len(self.prompt_ids) :]

    @property
    def num_routed(self) -> int:
        """How many of its tokens have their experts."""
        return len(self.choices.get(EXPERTS, ()))

    def with_sampled(self, token_ids: Ints, logprobs: Floats, choices: Choices | None = None) -> Self:
        start, end = len(self), len(self) + len(token_ids)
        positions = _counting(end.bit_length())[start:end]
        if len(self.positions):
            positions, logprobs = np.concatenate([self.positions, positions]), np.concatenate([self.logprobs, logprobs])
        chosen = joined([(self.choices, self.num_routed + 1), (choices or {}, end)])
        return type(self)(np.concatenate([self.token_ids, token_ids]), positions, logprobs, chosen)

    def with_context(self, token_ids: list[int]) -> Self:
        """These tokens carry no loss."""
        return replace(self, token_ids=np.concatenate([self.token_ids, np.array(token_ids, np.int32)]))


@cache
def _counting(num_bits: int) -> Ints:
    """0, 1, 2 and so on. Positions are views of it, since copies would be a quarter of the buffer's memory."""
    numbers = np.arange(1 << num_bits, dtype=np.int32)
    numbers.flags.writeable = False
    return numbers


@dataclass(frozen=True, slots=True)
class Attachment:
    """A file that belongs to a rollout, such as an image."""

    media_type: str
    content: Bytes  # it may lie in a spool

    @property
    def data(self) -> bytes:
        return bytes(self.content)

    def __reduce__(self) -> tuple[Any, ...]:  # an algorithm may keep rollouts in its state, and a view has no pickle
        return Attachment, (self.media_type, self.data)


@dataclass(frozen=True, eq=False)
class Payload(ABC):
    """What was sampled. All kinds are made of these parts, so one stored format holds them all.

    A subclass adds no field. It says what the parts mean: how many actions they hold, and how those are trained.
    """

    kind: ClassVar[str]  # its name in a stored record

    prompt: str = ""  # these two are for people to read
    completion: str = ""
    sequences: tuple[TokenSequence, ...] = ()
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # such as a value for each token, or latents
    attachments: Mapping[str, Attachment] = field(default_factory=dict)

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of actions that the policy took: sampled tokens, or stochastic denoising steps."""

    @abstractmethod
    def to_samples(self, advantages: Floats) -> list[Sample]:
        """What the trainer gets, given one advantage for each action."""

    @abstractmethod
    def why_untrainable(self, config: Config) -> str | None:
        """Why a run that resumes with this config cannot train on it."""

    def for_log(self) -> Self:
        """Without the parts that are too large to keep for every step."""
        return self


@dataclass(frozen=True, slots=True, eq=False)
class Rollout:
    """One attempt at a problem. The version of the weights that sampled it is its group's."""

    payload: Payload
    finish_reason: str
    reward: float | None = None  # None if it failed to get one, or if its environment has no rewards
    advantage: float | None = None  # the mean over its actions, if they differ
    failure: str | None = None  # why there is no reward, or only the lowest: see workers/failures.py
    reward_parts: dict[str, float] = field(default_factory=dict)  # before their weights
    metrics: dict[str, float] = field(default_factory=dict)  # numbers that are logged, and not trained on
    is_masked: bool = False  # in its group's baseline, but not trained
    num_turns: int = 0
    role: str = ""  # see roles.py
    episode: int | None = None  # its number in the group, if the group has roles

    @property
    def size(self) -> int:
        return self.payload.size

    @property
    def turns(self) -> list[Turn]:
        """Its replies in order, with rewards that add up to its own."""
        return turns_of(self.payload.arrays, self.size, self.reward or 0.0, has_failed=bool(self.failure))

    def by_token(self, of_turns: ArrayLike) -> NDArray[np.float64]:
        """From a number for each of `turns`."""
        return for_each_action(self.turns, of_turns)

    @property
    def is_scored(self) -> bool:
        """It has a reward, or needs none."""
        return self.reward is not None or self.failure is None

    @property
    def is_truncated(self) -> bool:
        return self.finish_reason != "stop"
