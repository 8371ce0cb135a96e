"""Difficulty pools: a queue each of easy, normal and hard problems, drawn from by shares."""

from collections import OrderedDict

import numpy as np

from orchestrator.buffer.sampler import POOLS, ProblemSampler, weighted_round_robin
from shared.config import PoolsConfig


class DifficultyPools:
    """A problem that is drawn, or changes pool, goes to the back of its queue. Both take constant time.

    The sampler holds all the state: each problem's pool, and a ticket that gives its place in the queue.
    """

    def __init__(self, sampler: ProblemSampler, config: PoolsConfig) -> None:
        self._sampler, self._config = sampler, config
        if sampler.ticket.max() < 0:  # the queues start as the epoch would have gone on
            sampler.ticket[np.roll(sampler.order, -sampler.cursor)] = np.arange(len(sampler.order))
        self._next_ticket = int(sampler.ticket.max()) + 1
        sampler.pool[:] = self._pool_of(sampler.mean_reward)
        line = np.argsort(sampler.ticket)
        self._queues = {
            name: OrderedDict.fromkeys(line[sampler.pool[line] == index].tolist()) for index, name in enumerate(POOLS)
        }

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(queue) for name, queue in self._queues.items()}

    def draw(self) -> tuple[int, str]:
        """A problem and its pool. An empty pool's share goes to the others."""
        shares = {name: getattr(self._config, name) for name, queue in self._queues.items() if queue}
        shares = {name: share for name, share in shares.items() if share} or dict.fromkeys(shares, 1.0)
        pool = weighted_round_robin(self._sampler.pool_credit, shares)
        self._requeue(problem_id := next(iter(self._queues[pool])), POOLS.index(pool))
        return problem_id, pool

    def update(self, problem_id: int) -> None:
        """Call when the problem has a new mean reward."""
        if (pool := int(self._pool_of(self._sampler.mean_reward[problem_id]))) != self._sampler.pool[problem_id]:
            self._requeue(problem_id, pool)

    def _requeue(self, problem_id: int, pool: int) -> None:
        del self._queues[POOLS[self._sampler.pool[problem_id]]][problem_id]
        self._queues[POOLS[pool]][problem_id] = None
        self._sampler.pool[problem_id], self._sampler.ticket[problem_id] = pool, self._next_ticket
        self._next_ticket += 1

    def _pool_of(self, mean_reward: np.ndarray) -> np.ndarray:
        """Normal for NaN, which is a problem that was never scored."""
        is_easy, is_hard = mean_reward >= self._config.easy_from, mean_reward <= self._config.hard_up_to
        return np.where(is_easy, POOLS.index("easy"), np.where(is_hard, POOLS.index("hard"), POOLS.index("normal")))
