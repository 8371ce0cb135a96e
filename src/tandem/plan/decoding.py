"""A server's continuous batching as arithmetic: each decoding step gives every running rollout one token."""

import math
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Speed:
    """How a server slows down with its batch."""

    rollout: float  # tokens a second of one rollout alone
    server: float  # tokens a second of a saturated server
    is_sharp: bool = False

    def step_seconds(self, batch: int) -> float:
        if self.is_sharp:
            return max(1 / self.rollout, batch / self.server)
        return 1 / self.rollout + (batch - 1) / self.server


class Decoder:
    """The rollouts that one server is generating, and how far each has come."""

    def __init__(self, speed: Speed) -> None:
        self._speed = speed
        self.num_tokens = self._num_steps = 0.0
        self._ends: list[tuple[float, bool, int]] = []  # a rollout's last step, whether it ends its request, and that
        self._starts: dict[int, tuple[float, Sequence[int]]] = {}

    def __len__(self) -> int:
        return len(self._ends)

    def add(self, request: int, lengths: Sequence[int]) -> None:
        self._starts[request] = self._num_steps, lengths
        for index, length in enumerate(sorted(lengths), 1):
            insort(self._ends, (self._num_steps + length, index == len(lengths), request))

    def remove(self, request: int) -> float:
        """Returns the tokens that were generated for it."""
        start, lengths = self._starts.pop(request)
        self._ends = [entry for entry in self._ends if entry[2] != request]
        return sum(min(length, self._num_steps - start) for length in lengths)

    def seconds_to_next(self) -> float:
        """Until a request finishes, if none is added."""
        seconds, steps = 0.0, self._num_steps
        for num_ended, (end, ends_request, _) in enumerate(self._ends):
            seconds += (end - steps) * self._speed.step_seconds(len(self._ends) - num_ended)
            if ends_request:
                return seconds
            steps = end
        return math.inf

    def advance(self, seconds: float) -> list[int]:
        """Returns the requests that finished."""
        finished, num_ended = [], 0
        for end, ends_request, request in self._ends:
            each = self._speed.step_seconds(batch := len(self._ends) - num_ended)
            if (end - self._num_steps) * each > seconds + 1e-5:
                self._num_steps += max(0.0, seconds) / each
                self.num_tokens += batch * max(0.0, seconds) / each
                break
            self.num_tokens += batch * (end - self._num_steps)
            seconds -= (end - self._num_steps) * each
            self._num_steps, num_ended = end, num_ended + 1
            if ends_request:
                finished.append(request)
                del self._starts[request]
        del self._ends[:num_ended]
        return finished
