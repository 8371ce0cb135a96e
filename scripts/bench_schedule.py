"""How close each staleness bound comes to the limit, which is the slower side running flat out, and to its ceiling.

usage: uv run scripts/bench_schedule.py [--steps 200] [--caps 1.1 1.25 1.5 2 8] [--large-steps 80]

The production loop runs on a virtual clock: 32 groups of 8, log-normal lengths, and a trainer as fast as the fleet.
The last line is the real time that the planner takes over an hour of a run on 64 servers.
"""

import argparse
import time
from dataclasses import replace

from orchestrator.buffer.sampler import ProblemSampler
from shared.config import Config
from tandem.plan.decoding import Speed
from tandem.plan.sweep import plan_steps, predict
from tandem.plan.workload import Workload, log_normal_groups

MEDIAN, LIMIT = 1000, 10_000  # tokens, and tokens a second
BOUNDS = (0, 1, 2, 4, 8)
BATCH = 32


def workload_for(speed, groups_per_step, tokens_per_second):
    groups = log_normal_groups(8192, 8, MEDIAN, 1.0, 16 * MEDIAN, seed=0)
    mean = Workload(groups, speed, 0).mean_length
    return Workload(groups, speed, groups_per_step * 8 * mean / tokens_per_second)


def config_for(groups_per_step, **tables):
    return Config(model={"name": "modelled"}, groups_per_step=groups_per_step, group_size=8, **tables)


def ceiling(workload, bound, num_steps):
    """The share of the limit if each rollout ran at full speed from the moment that the bound allows it.

    Step k ends no sooner than its training after step k - 1, and no sooner than its longest group, generated and
    trained, after step k - 1 - bound. Its groups are those that the loop draws, over the steps that `predict` measures.
    """
    sampler, warm_up = ProblemSampler.new(len(workload.groups), "default", 0), 2 * (bound + 1)
    ends, tokens = [0.0] * (bound + 1), []
    for _ in range(warm_up + num_steps):
        groups = [workload.groups[sampler.draw("default", 0)[0]].lengths for _ in range(BATCH)]
        tokens.append(sum(map(sum, groups)))
        slowest = max(max(group) / workload.speed.rollout + sum(group) / LIMIT for group in groups)
        ends.append(max(ends[-1] + tokens[-1] / LIMIT, ends[-1 - bound] + slowest))
    return sum(tokens[warm_up:]) / (ends[-1] - ends[bound + warm_up]) / LIMIT


def shares(workload, num_steps, **tables):
    config = config_for(BATCH, plan={"steps": num_steps}, **tables)
    return [predict(config, workload, bound, 1).trained / LIMIT for bound in BOUNDS]


def show(title, values):
    print(f"  {title:34}", *(f"{value:7.2f}" for value in values), sep="  ", flush=True)


def compare(saturation, args):
    workload = workload_for(Speed(LIMIT / saturation, LIMIT, is_sharp=True), BATCH, LIMIT)
    print(f"{f'A fleet that {saturation} rollouts saturate':36}", *(f"bound {bound}" for bound in BOUNDS), sep="  ")
    show("the defaults", defaults := shares(workload, args.steps))
    capped = [shares(workload, args.steps, inference={"max_inflight": round(each * saturation)}) for each in args.caps]
    show("the best max_inflight", map(max, zip(*capped, strict=True)))
    show("the ceiling", ceilings := [ceiling(workload, bound, args.steps) for bound in BOUNDS])
    show("the defaults, as a share of it", [own / most for own, most in zip(defaults, ceilings, strict=True)])
    show("freshest order", shares(workload, args.steps, buffer={"order": "freshest"}))
    repeating = replace(workload, groups=workload.groups[: 16 * BATCH])
    show("512 problems that keep their length", shares(repeating, args.steps))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    caps = "values of max_inflight to try, as multiples of what saturates the fleet"
    parser.add_argument("--caps", type=float, nargs="+", default=[1.1, 1.25, 1.5, 2, 8], help=caps)
    parser.add_argument("--max-inflight", type=int, nargs=2, help="one value for each fleet, in place of those")
    parser.add_argument("--large-steps", type=int, default=80, help="of the run on 64 servers")
    args = parser.parse_args()
    for index, saturation in enumerate((32, 256)):
        args.caps = [args.max_inflight[index] / saturation] if args.max_inflight else args.caps
        compare(saturation, args)

    workload, start = workload_for(Speed(100, 4000), 256, 64 * 2000), time.process_time()
    steps = plan_steps(config_for(256, max_steps=args.large_steps), workload, 64)
    hours = sum(step["time/step"] for step in steps) / 3600
    print(f"64 servers, 256 groups a step: {(time.process_time() - start) / hours:.1f} s for each planned hour")
