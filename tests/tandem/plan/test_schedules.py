"""The whole loop on a virtual clock, through thousands of seeded schedules of slow, failing and dying servers."""

import asyncio
import logging
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pytest

from orchestrator.buffer.groups import State
from orchestrator.servers.calls import OpenCalls
from orchestrator.servers.engine import RequestRefused, ServerError
from orchestrator.servers.weights import WeightsId
from orchestrator.training.simulated import SimulatedTrainer
from orchestrator.training.weight_files import SavedWeights
from shared.config import Config
from shared.errors import TandemError
from shared.runtime.clock import now
from tandem.plan.clock import run_virtually
from tandem.plan.decoding import Speed
from tandem.plan.engine import ModelledEngine
from tandem.plan.sweep import run_loop
from tandem.plan.workload import Workload, log_normal_groups

NUM_STEPS, NUM_PROBLEMS = 5, 1000


class UnreliableServer(ModelledEngine):
    """It knows which weights it really holds. After a death it comes back on the published ones, version 0."""

    def __init__(self, url, workload, rng, oldest_weights):
        slow = Speed(workload.speed.rollout / (factor := rng.choice([1, 1, 4])), workload.speed.server / factor)
        super().__init__(url, replace(workload, speed=slow))
        self.rng, self.oldest_weights = rng, oldest_weights
        self.error_rate = rng.choice([0, 0, 0.1, 0.4])
        self.version, self.is_dead = 0, False
        self.connections = OpenCalls()
        self.refused = set()  # problems
        for name in (
            "check_health",
            "check_settings",
            "read_label",
            "write_label",
            "pause",
            "resume",
            "is_paused",
            "is_sleeping",
            "load_weights",
        ):
            setattr(self, name, partial(self._over_the_network, getattr(self, name)))

    def die(self, downtime):
        def restart():
            self._set_paused(False)
            self.version, self.label, self.is_dead = 0, "default", False

        self.is_dead = True
        self.connections.drop_all("the connection was reset")
        asyncio.get_running_loop().call_later(downtime, restart)

    async def generate(self, prompt, sampling, **options):
        if not self.is_dead and self.rng.random() < self.error_rate / 8:
            self.refused.add(prompt[0])
            raise RequestRefused("400")
        version = self.version
        replies = await self._over_the_network(super().generate, prompt, sampling, **options)
        self.oldest_weights[prompt[0]] = version
        return replies

    async def load_weights(self, path):
        assert self._is_paused
        await asyncio.sleep(self.rng.uniform(0, 0.5))
        self.version = int(path.name)

    async def _over_the_network(self, call, *args, **options):
        if self.is_dead or self.rng.random() < self.error_rate / 4:
            raise ServerError(f"{self.url} cannot be reached")
        async with self.connections.open():
            return await call(*args, **options)


class ReloadingTransport(SavedWeights):
    """Its syncs take the real path of pause, reload, label and resume."""

    async def export(self, weights):
        self.path = Path(str(weights.version))
        return await super().export(weights)


def trainer_for(config, seconds, rng=None):
    cost_of = (lambda sample: rng.uniform(0, 2)) if rng else (lambda sample: 1)
    return SimulatedTrainer(config, seconds, WeightsId("run", 1, 0), cost_of, seconds), ReloadingTransport()


@dataclass
class Checker:
    config: Config
    oldest_weights: dict = field(default_factory=dict)  # by problem, of its last generation
    groups: list = field(default_factory=list)
    attempts: dict = field(default_factory=lambda: defaultdict(list))  # by problem, the seconds of each
    refused: set = field(default_factory=set)  # the problems that a server answered with a 400

    def write_step(self, step, groups, metrics):
        trained = [group for group in groups if group.state is State.TRAINED]
        assert len(trained) == self.config.groups_per_step
        for group in trained:
            assert step - 1 - self.config.buffer.max_staleness <= group.version < step
            assert group.version <= self.oldest_weights[group.draw.problem_id] < step
        self.groups += groups

    async def flush(self):
        pass

    def had_to_fail(self, group):
        """A server refused it, it outlasted its time limit, or one server after another failed under it."""
        attempts = self.attempts[group.draw.problem_id]
        is_late = attempts[-1] >= self.config.inference.group_timeout - 1e-3
        return group.draw.problem_id in self.refused or is_late or len(attempts) >= 5


@dataclass(frozen=True)
class WatchedWorkload(Workload):
    checker: Checker = None

    async def generate(self, problem_id, server, sampling):
        start = now()
        try:
            return await super().generate(problem_id, server, sampling)
        finally:
            self.checker.attempts[problem_id].append(now() - start)


def play(seed, *, all_die=False):
    rng = random.Random(seed)
    bound = rng.randint(0, 3)
    config = Config(
        model={"name": "model"},
        max_steps=NUM_STEPS,
        groups_per_step=rng.randint(1, 4),
        group_size=2,
        seed=seed,
        buffer={"max_staleness": bound, "order": rng.choice(["oldest", "freshest"]), "filter_equal_rewards": True},
        inference={
            "sync_interval": rng.randint(1, bound + 1),
            "max_inflight": rng.choice([2, 6, None]),
            "group_timeout": rng.choice([4, 3600]),
        },
    )
    checker = Checker(config)
    workload = WatchedWorkload(GROUPS, Speed(40, 100), 0, reward_seconds=rng.choice([0, 0.3]), checker=checker)

    async def main():
        servers = [UnreliableServer(f"s{n}", workload, rng, checker.oldest_weights) for n in range(rng.randint(1, 3))]
        for server in servers:
            if all_die or rng.random() < 0.5:
                for_good = all_die or (server is not servers[0] and rng.random() < 0.5)
                downtime = 1e9 if for_good else rng.uniform(2, 5)
                asyncio.get_running_loop().call_later(rng.uniform(0.3, 1 if all_die else 8), server.die, downtime)

        async with asyncio.timeout(3000):
            fleet = await run_loop(config, workload, servers, checker, *trainer_for(config, 0.4, rng), check_seconds=1)
        assert all(server.usage.load == 0 for server in fleet.servers)
        assert not any(each._is_paused and not each.is_dead and not each.error_rate for each in servers)
        checker.refused = {problem for server in servers for problem in server.refused}
        return now()

    return run_virtually(main()), checker


GROUPS = [
    replace(group, rewards=[0, 0]) if index % 5 == 0 else group
    for index, group in enumerate(log_normal_groups(NUM_PROBLEMS, 2, 10, 1.0, 160, seed=0))
]


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "tandem")


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in (500, 1000, 1500))])
def test_every_schedule_ends_with_full_batches_within_the_bound_and_nothing_lost_or_repeated(first):
    outcomes = Counter()
    for seed in range(first, first + 500):
        try:
            checker = play(seed)[1]
            groups = checker.groups
            assert sorted(group.id for group in groups) == list(range(len(groups)))
            draws = [group.draw.number for group in groups if group.state is not State.EXPIRED]
            assert len(draws) == len(set(draws))
            assert all(checker.had_to_fail(group) for group in groups if group.state is State.FAILED)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        outcomes.update(group.state for group in groups)
    assert set(outcomes) == {State.TRAINED, State.FILTERED, State.FAILED, State.EXPIRED}


def test_when_every_server_dies_the_run_stops_and_says_so():
    for seed in range(100):
        with pytest.raises(TandemError, match=r"no server is working|did not come up"):
            play(seed, all_die=True)


def test_a_seed_repeats_its_schedule():
    assert [play(seed)[0] for seed in range(30)] == [play(seed)[0] for seed in range(30)]


def test_two_short_outages_in_one_long_step_are_not_one_long_outage():
    config = Config(model={"name": "model"}, max_steps=2, groups_per_step=1, group_size=2)
    workload, checker = Workload(GROUPS, Speed(40, 100), 0), Checker(config)

    async def main():
        server = UnreliableServer("s", workload, random.Random(0), checker.oldest_weights)
        server.error_rate = 0
        for moment in (100, 900):
            asyncio.get_running_loop().call_later(moment, server.die, 5)
        await run_loop(config, workload, [server], checker, *trainer_for(config, 1000), 1)

    run_virtually(main())
    assert [group.state for group in checker.groups] == [State.TRAINED] * 2
