"""Rollouts, and the record that follows a group from its draw to its outcome."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from shared.wire import Floats, Ints, Sample


@dataclass(frozen=True, slots=True, eq=False)
class Rollout:
    prompt: str
    completion: str
    prompt_ids: Ints
    completion_ids: Ints
    logprobs: Floats  # the sampler's, one for each of completion_ids
    finish_reason: str
    reward: float | None = None
    advantage: float | None = None
    failure: str | None = None  # why there is no reward

    def to_sample(self) -> Sample:
        assert self.advantage is not None
        tokens = np.concatenate([self.prompt_ids, self.completion_ids])
        return Sample.of(tokens, np.arange(len(self.prompt_ids), len(tokens)), self.logprobs, self.advantage)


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


@dataclass(frozen=True, slots=True)
class Draw:
    """One problem taken from the data. Draws are numbered through the whole run."""

    number: int
    env: str
    problem_id: int
    epoch: int
    is_repeat: bool = False  # its first group expired


@dataclass(slots=True)
class Group:
    id: int
    draw: Draw
    state: State
    version: int | None = None
    rollouts: tuple[Rollout, ...] = ()
    reason: str | None = None  # why it was not trained

    @property
    def scored(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.reward is not None]

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]
