"""The order in which problems are drawn, and what is known about each."""

import zlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass
class Deck:
    """One environment's problems, shuffled anew for each epoch."""

    order: NDArray[np.int64]  # this epoch's problem ids
    num_groups: NDArray[np.int64]  # scored groups of each problem
    mean_reward: NDArray[np.float64]  # of each problem's last scored group; NaN before the first
    epoch: int = 0
    cursor: int = 0
    credit: float = 0.0  # how far this environment is behind its share of the draws

    @classmethod
    def new(cls, size: int, env: str, seed: int) -> Self:
        return cls(_shuffled(size, env, seed, 0), np.zeros(size, np.int64), np.full(size, np.nan))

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
        return replace(self, num_groups=self.num_groups.copy(), mean_reward=self.mean_reward.copy())


def _shuffled(size: int, env: str, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, zlib.crc32(env.encode()), epoch]).permutation(size)


def next_env(decks: dict[str, Deck], weights: dict[str, float]) -> str:
    """Take turns among the environments in `weights`, each in proportion to its weight."""
    total = sum(weights.values())
    for env, weight in weights.items():
        decks[env].credit += weight / total
    chosen = max(weights, key=lambda env: decks[env].credit)
    decks[chosen].credit -= 1
    return chosen
