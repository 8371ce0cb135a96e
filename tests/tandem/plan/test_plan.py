import asyncio
import random

import pytest

from shared.config import Config
from shared.errors import InputError
from tandem.plan.calibration import Request, _replay, fit_speed, workload_of
from tandem.plan.clock import run_virtually
from tandem.plan.decoding import Decoder, Speed
from tandem.plan.engine import ModelledEngine
from tandem.plan.sweep import _Memory, modelled_trainer, predict, run_loop, sweep
from tandem.plan.workload import ModelledGroup, Workload
from tests.support.threads import orchestrate_here, urls_flag

EVEN = [ModelledGroup([100] * 4, [0, 1, 0, 1])] * 9


def config_for(**tables):
    return Config(model={"name": "m"}, groups_per_step=4, group_size=4, **tables)


def test_a_server_slows_with_its_batch_and_speeds_up_as_rollouts_end():
    decoder = Decoder(Speed(10, 20, is_sharp=True))
    decoder.add(0, [10, 30])
    decoder.add(1, [10, 20])
    assert decoder.seconds_to_next() == pytest.approx(2 + 1)  # 10 steps of four, and 10 of two
    assert decoder.advance(3.5) == [1] and decoder.remove(0) == pytest.approx(10 + 25)


@pytest.mark.parametrize(
    ("bound", "servers", "step_seconds", "trainer_idle"),
    [(0, 1, 16 + 6 + 1, 17 / 23), (2, 1, 16 + 1, 11 / 17), (0, 4, 4 + 6 + 1, 5 / 11), (2, 4, 6, 0)],
)
def test_a_plan_that_can_be_worked_out_by_hand(bound, servers, step_seconds, trainer_idle):
    """A batch is 1,600 tokens, at 100 a second on each server. A step takes 6 s, and a sync pauses for 1 s."""
    workload = Workload(EVEN, Speed(100, 100, is_sharp=True), 6, sync_seconds=1)
    found = predict(config_for(plan={"steps": 120}), workload, bound, servers)
    assert (found.step_seconds, found.trainer_idle) == pytest.approx((step_seconds, trainer_idle), abs=0.2, rel=0.01)
    assert found.max_staleness <= bound and found.wasted == 0


def test_freshest_order_wastes_tokens_and_oldest_none():
    plan = {"median_length": 50, "rollout_speed": 20, "server_speed": 500, "step_seconds": 2}
    wasted = [
        predict(config := config_for(plan=plan, buffer={"order": order}), workload_of(config), 2, 2).wasted
        for order in ("oldest", "freshest")
    ]
    assert wasted[0] == 0 < wasted[1] < 1


def test_the_trainers_measured_time_is_scaled_to_other_lengths():
    workload = Workload(EVEN, Speed(1e4, 1e6), 6, step_length=25)
    assert predict(config_for(), workload, 2, 1).step_seconds == pytest.approx(24)


def test_a_row_names_the_cap_that_limits_it_and_made_up_rewards_are_not_filtered():
    plan = {
        "median_length": 50,
        "rollout_speed": 20,
        "server_speed": 5000,
        "step_seconds": 0,
        "servers": [1],
        "max_staleness": [2],
    }
    rows = [
        list(sweep(config_for(plan=plan, buffer={"reward_band": [2, 3]}, inference={"max_inflight": cap})))[-1]
        for cap in (4, 99)
    ]
    assert ["at inference.max_inflight" in row for row in rows] == [True, False]


def test_the_fit_finds_the_speeds_that_made_the_times():
    rng, true = random.Random(0), Speed(20, 160)
    requests = [Request(rng.uniform(0, 300), 0, [rng.randint(5, 200) for _ in range(4)]) for _ in range(60)]
    requests.sort(key=lambda request: request.start)
    timed = [
        Request(each.start, seconds, each.lengths)
        for each, seconds in zip(requests, _replay(requests, true), strict=True)
    ]
    found = fit_speed(timed)
    assert (found.rollout, found.server) == pytest.approx((20, 160), rel=0.02)


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(InputError, match=r"or else plan\.median_length, plan\.server_speed$"):
        workload_of(config_for(plan={"rollout_speed": 1}, trainer={"simulate": {}}))
    with pytest.raises(InputError, match="folder of a run with at least two steps"):
        workload_of(config_for(plan={"run": tmp_path}))


@pytest.mark.slow
def test_an_earlier_run_gives_lengths_and_speeds(project, server, command):
    orchestrate_here(project.config(f"{urls_flag(server)} --trainer.simulate {{step_seconds=0.2,sync_seconds=0}}"))
    flags = f"--plan.run {project.run.root} --plan.steps 5 --plan.max_staleness [0,2]"
    workload = workload_of(project.config(flags))
    lengths = [len(row["completion_ids"]) for row in project.rollouts()]
    assert sorted(length for group in workload.groups for length in group.lengths) == sorted(lengths)
    assert workload.step_seconds == pytest.approx(0.2) and workload.is_step_fixed
    output = command("tandem", args=["plan", *project.args(flags)]).succeeds().output
    assert output.endswith("\n".join(["", *sweep(project.config(flags)), ""]))
    assert [line.split()[:2] for line in output.splitlines()[-6:]] == [[n, bound] for n in "124" for bound in "02"]


def test_the_first_server_to_end_its_reload_takes_only_its_share():
    class Staggered(ModelledEngine):
        async def resume(self):
            await asyncio.sleep(0.02 * int(self.url))
            await super().resume()

    async def main():
        servers = [Staggered(str(index), workload) for index in range(4)]
        memory = _Memory(servers)
        await run_loop(config, workload, servers, memory, *modelled_trainer(config, workload), 1)
        return memory.steps

    config = config_for(max_steps=4, buffer={"max_staleness": 0})
    workload = Workload(EVEN, Speed(100, 100, is_sharp=True), 0)
    assert [round(step["time/step"]) for step in run_virtually(main())] == [4] * 4
