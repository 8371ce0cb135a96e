"""Rollouts, and the record that follows a group from its draw to its outcome."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shared.rpc.wire import Floats, Ints, Sample


@dataclass(frozen=True, slots=True, eq=False)
class Rollout:
    prompt: str
    completion: str
    prompt_ids: Ints
    completion_ids: Ints
    logprobs: Floats  # the sampler's, one for each of completion_ids; 0 for the environment's tokens
    finish_reason: str
    reward: float | None = None
    advantage: float | None = None
    failure: str | None = None  # why there is no reward
    reward_parts: dict[str, float] = field(default_factory=dict)  # before their weights
    is_masked: bool = False  # in its group's baseline, but not trained
    num_turns: int = 0
    loss_mask: NDArray[np.bool_] | None = None  # which of completion_ids the model sampled; None if all

    @classmethod
    def opened(cls, prompt: str, ids: list[int], failure: str | None = None) -> Self:
        """Before the first reply."""
        return cls(
            prompt, "", np.array(ids, np.int32), np.empty(0, np.int32), np.empty(0, np.float32), "", failure=failure
        )

    @property
    def tokens(self) -> Ints:
        return np.concatenate([self.prompt_ids, self.completion_ids])

    @property
    def is_truncated(self) -> bool:
        return self.finish_reason != "stop"

    @property
    def num_sampled(self) -> int:
        return len(self.completion_ids) if self.loss_mask is None else int(self.loss_mask.sum())

    @property
    def start_of_last_reply(self) -> int:
        """In completion_ids."""
        return 0 if self.loss_mask is None else int(np.flatnonzero(~self.loss_mask)[-1]) + 1

    def to_sample(self) -> Sample:
        assert self.advantage is not None
        tokens, sampled = self.tokens, slice(None) if self.loss_mask is None else self.loss_mask
        positions = np.arange(len(self.prompt_ids), len(tokens), dtype=np.int32)
        return Sample.of(tokens, positions[sampled], self.logprobs[sampled], self.advantage)


class State(StrEnum):
    # Pending
    WAITING = "waiting"  # for a server, after a resume or after its server was lost
    RUNNING = "running"  # being generated or scored
    READY = "ready"
    SENT = "sent"  # with the trainer
    # Outcomes
    TRAINED = "trained"
    FILTERED = "filtered"
    FAILED = "failed"
    EXPIRED = "expired"


PENDING = (State.WAITING, State.RUNNING, State.READY, State.SENT)


@dataclass(frozen=True, slots=True)
class Timing:
    """How long a group took, for the planner to calibrate on. A server's clock stands still while it is paused."""

    server: str
    server_clock: float  # when the group began
    generate_seconds: float  # by that clock
    score_seconds: float


@dataclass(frozen=True, slots=True)
class Draw:
    """One problem taken from the data. Draws are numbered through the whole run."""

    number: int
    env: str
    problem_id: int
    epoch: int
    is_repeat: bool = False  # its first group expired
    pool: str | None = None  # if it came from a difficulty pool, and not from the epoch's order


@dataclass(slots=True)
class Group:
    id: int
    draw: Draw
    state: State
    version: int | None = None
    rollouts: tuple[Rollout, ...] = ()
    reason: str | None = None  # why it was not trained
    timing: Timing | None = None  # not kept in a checkpoint

    @property
    def scored(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.reward is not None]

    @property
    def trainable(self) -> list[Rollout]:
        return [rollout for rollout in self.scored if not rollout.is_masked]

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]
