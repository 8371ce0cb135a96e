"""How close each staleness bound and order comes to the limit, which is the slower side running flat out.

usage: uv run scripts/bench_schedule.py [--steps 200] [--max-inflight 256 768] [--large-steps 80]

The production loop runs on a virtual clock: 32 groups of 8, log-normal lengths, and a trainer as fast as the fleet.
The last line is the real time that the planner takes over an hour of a run on 64 servers.
"""

import argparse
import time

from shared.config import Config
from tandem.plan.decoding import Speed
from tandem.plan.sweep import plan_steps, predict
from tandem.plan.workload import Workload, log_normal_groups

MEDIAN, LIMIT = 1000, 10_000  # tokens, and tokens a second
BOUNDS = (0, 1, 2, 4, 8)


def workload_for(speed, groups_per_step, tokens_per_second):
    groups = log_normal_groups(8192, 8, MEDIAN, 1.0, 16 * MEDIAN, seed=0)
    mean = Workload(groups, speed, 0).mean_length
    return Workload(groups, speed, groups_per_step * 8 * mean / tokens_per_second)


def config_for(groups_per_step, **tables):
    return Config(model={"name": "modelled"}, groups_per_step=groups_per_step, group_size=8, **tables)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--max-inflight", type=int, nargs=2, default=[256, 768], help="for each of the two fleets")
    parser.add_argument("--large-steps", type=int, default=80, help="of the run on 64 servers")
    args = parser.parse_args()
    print("saturated by  order    ", *(f"bound {bound}" for bound in BOUNDS), sep="  ")
    for saturation, cap in zip((32, 256), args.max_inflight, strict=True):
        workload = workload_for(Speed(LIMIT / saturation, LIMIT, is_sharp=True), 32, LIMIT)
        for order in ("oldest", "freshest"):
            tables = {"buffer": {"order": order}, "inference": {"max_inflight": cap}}
            config = config_for(32, plan={"steps": args.steps}, **tables)
            shares = [predict(config, workload, bound, 1).trained / LIMIT for bound in BOUNDS]
            print(f"{saturation:12}  {order:9}", *(f"{share:7.2f}" for share in shares), sep="  ", flush=True)

    workload, start = workload_for(Speed(100, 4000), 256, 64 * 2000), time.process_time()
    steps = plan_steps(config_for(256, max_steps=args.large_steps), workload, 64)
    hours = sum(step["time/step"] for step in steps) / 3600
    print(f"64 servers, 256 groups a step: {(time.process_time() - start) / hours:.1f} s for each planned hour")
