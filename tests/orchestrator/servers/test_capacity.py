"""How many rollouts a server gets at once, on the virtual clock."""

import asyncio
import math
from statistics import median

import pytest

from orchestrator.rollouts.generation import Sampling
from orchestrator.servers.attempts import Attempts
from orchestrator.servers.capacity import FIRST_LIMIT
from orchestrator.servers.fleet import Fleet
from orchestrator.servers.routing import play_episodes
from orchestrator.servers.weights import WeightsId, WeightsKind
from orchestrator.training.simulated import SimulatedTransport
from orchestrator.training.weight_sync import WeightSync
from shared.config import Config
from shared.runtime.teardown import Teardown
from tandem.plan.clock import run_virtually
from tandem.plan.decoding import Speed
from tandem.plan.engine import ModelledEngine
from tandem.plan.sweep import _Memory, modelled_trainer, run_loop
from tandem.plan.workload import ModelledGroup, Workload, log_normal_groups

VARIED = log_normal_groups(4096, 8, 300, 1.0, 4800, seed=1)
LONG = log_normal_groups(4096, 8, 3000, 1.0, 48_000, seed=1)


class Watched(ModelledEngine):
    def __init__(self, *args):
        super().__init__(*args)
        self.batches, self.priorities = [], []

    async def generate(self, prompt, sampling, **options):
        self.batches.append((await ModelledEngine.read_activity(self, 0)).unfinished + sampling.n)
        self.priorities.append(sampling.priority)
        return await super().generate(prompt, sampling, **options)


class Silent(Watched):
    async def read_activity(self, timeout):
        return None


class SlowPrompts(Watched):
    """No token is generated while it reads a prompt."""

    num_reading = 0

    async def generate(self, *args, **options):
        generating = asyncio.ensure_future(super().generate(*args, **options))
        self.num_reading += 1
        await self.pause()
        await asyncio.sleep(0.2 * self.num_reading)
        self.num_reading -= 1
        if not self.num_reading:
            await self.resume()
        return await generating


def run(workload, kind=Watched, groups_per_step=32, max_steps=12, bound=3, **inference):
    """The engine, its capacity at the end, and the seconds that the run took."""
    sizes = {"groups_per_step": groups_per_step, "group_size": len(workload.groups[0].lengths), "max_steps": max_steps}
    config = Config(model={"name": "m"}, buffer={"max_staleness": bound}, inference=inference, **sizes)

    async def main():
        engines = [kind("server", workload)]
        trainer = modelled_trainer(config, workload)
        fleet = await run_loop(config, workload, engines, _Memory(engines), *trainer, math.inf)
        return engines[0], fleet.servers[0].capacity, asyncio.get_running_loop().time()

    return run_virtually(main())


def test_rollouts_that_are_done_free_their_places_and_the_cap_still_holds():
    one_long = Workload([ModelledGroup([10, 10, 10, 1000], [0, 1, 0, 1])], Speed(10, 1e6, is_sharp=True), 0)
    (engine, _, seconds), (_, _, unreported) = (
        run(one_long, kind, 8, 1, max_inflight=12) for kind in (Watched, Silent)
    )
    assert max(engine.batches) == 12 and seconds < 115 and unreported == pytest.approx(300, abs=1)


def late_batch(engine):
    return median(engine.batches[-len(engine.batches) // 3 :])


@pytest.mark.slow
@pytest.mark.parametrize(("saturation", "num_steps"), [(40, 60), (400, 12)])
def test_the_batch_settles_at_what_saturates_the_server(saturation, num_steps):
    workload = Workload(LONG, Speed(50, 50 * saturation, is_sharp=True), 0)
    engine, _, _ = run(workload, groups_per_step=saturation // 2, max_steps=num_steps)
    assert 0.9 * saturation < late_batch(engine) < 1.2 * saturation + 8


def test_a_server_that_reports_nothing_keeps_the_first_limit():
    engine, capacity, _ = run(Workload(VARIED, Speed(10, 5000, is_sharp=True), 0), Silent, max_steps=4)
    assert capacity.limit == FIRST_LIMIT == max(engine.batches)


@pytest.mark.slow
def test_the_time_for_prompts_is_not_taken_for_a_batch_that_is_too_large():
    engine, _, _ = run(Workload(VARIED, Speed(25, 5000, is_sharp=True), 0), SlowPrompts, 64, max_steps=30)
    assert late_batch(engine) > 0.9 * 200


@pytest.mark.slow
def test_the_limit_rises_on_a_server_that_is_never_without_new_prompts():
    short = log_normal_groups(4096, 8, 30, 0.5, 100, seed=1)
    _, capacity, _ = run(
        Workload(short, Speed(30, 30 * 600, is_sharp=True), 0), groups_per_step=128, max_steps=16, bound=6
    )
    assert 600 < capacity.limit < 1200


def test_an_older_batch_has_priority():
    engine, _, _ = run(Workload(VARIED, Speed(10, 5000), 0), groups_per_step=2, max_steps=3)
    assert engine.priorities == [1, 1, 2, 2, 3, 3]


def with_fleet(num_servers, scenario):
    async def main():
        async with Teardown() as teardown:
            workload = Workload(VARIED, Speed(10, 5000), 0)
            engines = [ModelledEngine(str(index), workload) for index in range(num_servers)]
            fleet = Fleet(engines, Config(model={"name": "m"}), teardown)
            await fleet.start(wait_for_all=True)
            await WeightSync(fleet, SimulatedTransport(0)).sync(WeightsId("run", 0, 0, kind=WeightsKind.SIMULATED))
            return await scenario(fleet)

    return run_virtually(main())


def test_an_episode_that_ends_frees_its_place():
    async def scenario(fleet):
        async def episode(seconds):
            await asyncio.sleep(seconds)
            return fleet.servers[0].capacity.occupancy

        def play(server):
            return play_episodes(map(episode, [1, 2, 3]))

        seen = await fleet.use(await fleet.router.lease(3), play, Attempts("a group", is_deterministic=False))
        return seen, fleet.servers[0].capacity.occupancy

    assert with_fleet(1, scenario) == ([3, 2, 1], 0)


def test_the_server_with_the_oldest_batch_gets_half_as_much():
    async def scenario(fleet):
        first, second = fleet.servers
        with first.capacity.request(Sampling(1, 1, 1, 0, priority=1)):
            for _ in range(30):
                await fleet.router.lease(1)
        return first.usage.load, second.usage.load

    assert with_fleet(2, scenario) == (10, 20)
