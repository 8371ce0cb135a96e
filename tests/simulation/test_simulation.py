"""scripts/simulate_faults.py runs more seeds, and replays one."""

import asyncio
import logging
import random
from collections import Counter

import pytest

from orchestrator.buffer.buffer import Buffer
from orchestrator.buffer.groups import State
from orchestrator.buffer.screening import SCREENED_OUT, SKIPPED, Screening
from orchestrator.scheduling.producer import RolloutProducer
from orchestrator.servers.fleet import Fleet
from orchestrator.workers.failures import Triage
from shared.errors import TandemError
from tandem.plan.clock import run_virtually
from tests.simulation.servers import Machine
from tests.simulation.world import World, play, random_config
from tests.support.marks import exhaustive

FOUND_A_FAULT = (1323, 5823, 7753)  # seeds


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "tandem")


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [[*range(200), *FOUND_A_FAULT], pytest.param(range(200, 400), marks=exhaustive)])
def test_no_seed_breaks_the_bound_or_loses_or_repeats_a_group(seeds):
    outcomes, faults = set(), Counter()
    for seed in seeds:
        try:
            world = play(seed)
        except BaseException as error:
            error.add_note(f"uv run scripts/simulate_faults.py --replay {seed}")
            raise
        outcomes |= {group.state for step in world.steps for group in step}
        faults += world.faults.counts
    assert outcomes == {State.TRAINED, State.FILTERED, State.FAILED, State.EXPIRED}
    assert len(faults) == 10 and min(faults.values()) > 10


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 300), marks=exhaustive)])
def test_nor_does_any_with_screening(seeds):
    reasons = set()
    for seed in seeds:
        try:
            reasons |= {group.reason for step in play(seed, screen=True).steps for group in step}
        except BaseException as error:
            error.add_note(f"uv run scripts/simulate_faults.py --screen --replay {seed}")
            raise
    assert reasons >= {SCREENED_OUT, SKIPPED}


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 200), marks=exhaustive)])
def test_nor_does_any_whose_settings_change(seeds):
    ends = set()
    for seed in seeds:
        try:
            ends.add(play(seed, steer=True).config.max_steps)
        except BaseException as error:
            error.add_note(f"play({seed}, print, steer=True)")
            raise
    assert len(ends) > 3


@pytest.mark.slow
def test_a_seed_replays():
    first, second = [], []
    for trace in (first, second):
        for seed in range(20):
            play(seed, trace.append)
    assert first == second and any("FAULT" in line for line in first)


async def no_wait(self):
    pass


async def blame_the_reply(self, failed, num_successes):
    pass


def failure_of(seed, *, screen=False):
    try:
        play(seed, screen=screen)
    except AssertionError as error:
        return str(error)
    return ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "broken", "message"),
    [
        (RolloutProducer, "_newest_version", 0, "never had"),
        (RolloutProducer, "_newest_version", 99, "could be kept"),
        (RolloutProducer, "finish_version", no_wait, "with no faults"),
        (Fleet, "_target_of", lambda self, server: self.target, "other weights than it names"),
        (Buffer, "_num_places", lambda self, version: 99, "staleness bound"),
        (Triage, "_require_working", blame_the_reply, "has changed a reward"),
        (Buffer, "release", lambda self, group: self.fail(group, "raised ConnectionError"), "a row was lost"),
    ],
)
def test_the_simulation_finds_a_loop_that_is_broken(monkeypatch, kind, name, broken, message):
    monkeypatch.setattr(kind, name, broken)
    assert any(message in failure_of(seed) for seed in range(60))


def test_the_simulation_finds_a_history_that_outlives_a_rewind(monkeypatch):
    monkeypatch.setattr(Screening, "take_back", lambda self, changes: None)
    assert any("with no faults" in failure_of(seed, screen=True) for seed in (206, 308, 309, 333))


def calm_world(seed, *, are_ours, **inference):
    config = random_config(seed)
    config.inference = config.inference.model_copy(update={"group_timeout": 3600} | inference)
    world = World(config, random.Random(seed), 0, lambda line: None)
    world.poison, world.are_ours = {}, are_ours
    world.machines = world.new_machines(len(world.machines))
    return world


@pytest.mark.parametrize(("are_ours", "message"), [(False, "no server is working"), (True, "max_restarts = 3")])
def test_when_no_server_comes_back_the_run_stops_and_says_so(monkeypatch, are_ours, message):
    async def fail_at_once(machine):
        starts.append(asyncio.get_running_loop().time())

    async def main(seed):
        world = calm_world(seed, are_ours=are_ours, max_restarts=3)
        world.machines = world.machines[:1]
        asyncio.get_running_loop().call_later(1.5, world.machines[0].die)
        await world.run()

    monkeypatch.setattr(Machine, "start", fail_at_once)
    monkeypatch.setattr(Machine, "_later", lambda *_: None)
    for seed in range(20):
        starts = []
        with pytest.raises(TandemError, match=message):
            run_virtually(main(seed))
        assert starts == pytest.approx([1.5, 2.5, 5.5] if are_ours else [])


def test_two_short_outages_in_one_long_step_are_not_one_long_outage():
    async def main():
        world = calm_world(0, are_ours=False, outage_timeout=60)
        world.machines, world.step_seconds = world.machines[:1], 1000
        for moment in (100, 900):
            asyncio.get_running_loop().call_later(moment, world.machines[0].die)
        world.config.max_steps = 2
        return (await world.run()).check()

    assert len(run_virtually(main()).steps) == 2
