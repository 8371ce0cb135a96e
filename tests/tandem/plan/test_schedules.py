"""The whole loop on a virtual clock, through thousands of seeded schedules of slow, failing and dying servers."""

import asyncio
import logging
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from orchestrator.buffer.groups import State
from orchestrator.servers.engine import RequestRefused, ServerError
from orchestrator.servers.server import Weights
from orchestrator.training.simulated import SimulatedTrainer
from shared.config import Config
from shared.errors import TandemError
from shared.runtime.clock import now
from tandem.plan.clock import run_virtually
from tandem.plan.decoding import Speed
from tandem.plan.engine import ModelledServer
from tandem.plan.sweep import run_loop
from tandem.plan.workload import Workload, log_normal_groups

NUM_STEPS, NUM_PROBLEMS = 5, 1000


class UnreliableServer(ModelledServer):
    """It knows which weights it really holds. After a death it comes back on the published ones, version 0."""

    def __init__(self, url, workload, rng, oldest_weights):
        slow = Speed(workload.speed.rollout / (factor := rng.choice([1, 1, 4])), workload.speed.server / factor)
        super().__init__(url, "model", replace(workload, speed=slow))
        self.rng, self.oldest_weights = rng, oldest_weights
        self.error_rate = rng.choice([0, 0, 0.1, 0.4])
        self.version, self.label, self.is_dead = 0, "default", False

    def die(self, downtime):
        def restart():
            self._catch_up()
            self.version, self.label, self.is_dead, self.is_paused = 0, "default", False, False

        self.is_dead = True
        self.drop_calls("the connection was reset")
        asyncio.get_running_loop().call_later(downtime, restart)

    async def _complete(self, model, salt, prompt, sampling):
        await self._reach()
        if self.rng.random() < self.error_rate / 8:
            raise RequestRefused("400")
        version = self.version
        replies = await super()._complete(model, salt, prompt, sampling)
        self.oldest_weights[prompt[0]] = version
        return replies

    async def _call(self, method, route, body, timeout):
        await self._reach()
        answer = await super()._call(method, route, body, timeout)
        if route == "/collective_rpc":
            assert self.is_paused
            await asyncio.sleep(self.rng.uniform(0, 0.5))
            self.version = int(body["kwargs"]["weights_path"])
        elif route == "/update_weight_version":
            self.label = body["new_version"]
        return answer | {"weight_version": self.label, "is_paused": self.is_paused}

    async def _reach(self):
        if self.is_dead or self.rng.random() < self.error_rate / 4:
            raise ServerError(f"{self.url} cannot be reached")


class ReloadingTrainer(SimulatedTrainer):
    """Its syncs take the real path of pause, reload, label and resume."""

    async def save_weights_for_sampler(self):
        if not self.fleet.target or self.fleet.target.version != self.version:
            await self.fleet.install(Weights(self.version, f"run-v{self.version}", Path(str(self.version))))


@dataclass
class Checker:
    config: Config
    oldest_weights: dict = field(default_factory=dict)  # by problem, of its last generation
    groups: list = field(default_factory=list)

    def write_step(self, step, groups, metrics):
        trained = [group for group in groups if group.state is State.TRAINED]
        assert len(trained) == self.config.groups_per_step
        for group in trained:
            assert step - 1 - self.config.buffer.max_staleness <= group.version < step
            assert group.version <= self.oldest_weights[group.draw.problem_id] < step
        self.groups += groups

    async def flush(self):
        pass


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
    workload, checker = Workload(GROUPS, Speed(40, 100), 0, reward_seconds=rng.choice([0, 0.3])), Checker(config)

    async def main():
        servers = [UnreliableServer(f"s{n}", workload, rng, checker.oldest_weights) for n in range(rng.randint(1, 3))]
        for server in servers:
            if all_die or rng.random() < 0.5:
                for_good = all_die or (server is not servers[0] and rng.random() < 0.5)
                downtime = 1e9 if for_good else rng.uniform(2, 5)
                asyncio.get_running_loop().call_later(rng.uniform(0.3, 1 if all_die else 8), server.die, downtime)

        def make_trainer(fleet):
            made.append(fleet)
            return ReloadingTrainer(fleet, "run", lambda samples: rng.uniform(0, 0.1), 0.4, 0)

        made = []
        async with asyncio.timeout(3000):
            await run_loop(config, workload, servers, checker, make_trainer, check_seconds=1)
        assert all(server.usage.load == 0 for server in made[0].servers)
        assert not any(each.is_paused and not each.is_dead and not each.error_rate for each in servers)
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
            groups = play(seed)[1].groups
            assert sorted(group.id for group in groups) == list(range(len(groups)))
            draws = [group.draw.number for group in groups if group.state is not State.EXPIRED]
            assert len(draws) == len(set(draws))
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
        await run_loop(config, workload, [server], checker, lambda fleet: ReloadingTrainer(fleet, "", len, 1000, 0), 1)

    run_virtually(main())
    assert len(checker.groups) == 2
