"""The order in which problems are drawn, and what is known about each."""

import copy
import zlib
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

POOLS = ("normal", "easy", "hard")


@dataclass
class ProblemSampler:
    """Draws one environment's problems, shuffled anew for each epoch, and keeps their statistics."""

    order: NDArray[np.int64]  # this epoch's problem ids
    num_groups: NDArray[np.int64]  # scored groups of each problem
    mean_reward: NDArray[np.float64]  # of each problem's last scored group; NaN before the first
    pool: NDArray[np.int8]  # an index into POOLS
    ticket: NDArray[np.int64]  # rises from the front of a pool's queue to its back; -1 if pools were never used
    epoch: int = 0
    cursor: int = 0
    pool_credit: dict[str, float] = field(default_factory=dict)

    @classmethod
    def new(cls, size: int, env: str, seed: int) -> Self:
        statistics = np.zeros(size, np.int64), np.full(size, np.nan)
        return cls(_shuffled(size, env, seed, 0), *statistics, np.zeros(size, np.int8), np.full(size, -1))

    def draw(self, env: str, seed: int) -> tuple[int, int]:
        """A problem and its epoch."""
        drawn = int(self.order[self.cursor]), self.epoch
        self.cursor += 1
        if self.cursor == len(self.order):
            self.epoch, self.cursor = self.epoch + 1, 0
            self.order = _shuffled(len(self.order), env, seed, self.epoch)
        return drawn

    def record(self, problem_id: int, mean_reward: float) -> None:
        self.num_groups[problem_id] += 1
        self.mean_reward[problem_id] = mean_reward

    def copy(self) -> Self:
        return copy.deepcopy(self, {id(self.order): self.order})  # an order is replaced, never changed


def _shuffled(size: int, env: str, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, zlib.crc32(env.encode()), epoch]).permutation(size)


def weighted_round_robin(credit: dict[str, float], weights: dict[str, float]) -> str:
    """Choose among `weights`, each in proportion. `credit` keeps how far each is behind its share."""
    total = sum(weights.values())
    for name, weight in weights.items():
        credit[name] = credit.get(name, 0.0) + weight / total
    chosen = max(weights, key=credit.__getitem__)
    credit[chosen] -= 1
    return chosen
