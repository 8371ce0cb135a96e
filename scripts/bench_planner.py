"""How well the planner predicts a run in real time, at a staleness bound other than the one it was calibrated on.

usage: uv run scripts/bench_planner.py [--bounds 0 2] [--steps 10] [any flag of rl]

The quickstart's model and data run on the embedded server, with a simulated trainer.
"""

import argparse
import sys
import tempfile
from itertools import permutations
from pathlib import Path
from statistics import fmean

from measure import read_metrics, run_and_measure

from shared.config.cli import parse
from tandem.plan.calibration import workload_of
from tandem.plan.sweep import plan_steps

CONFIG = Path(__file__).parent.parent / "configs" / "quickstart.toml"
FLAGS = ["--eval.env=[]", "--groups-per-step=4", "--sampling.max-tokens=24"]
FLAGS += ["--trainer.simulate={step_seconds=3, sync_seconds=0.3}"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--bounds", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--steps", type=int, default=10)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:

        def arguments(bound):
            own = [f"--max-steps={args.steps}", f"--buffer.max-staleness={bound}", f"--output-dir={scratch}/{bound}"]
            return [f"@{CONFIG}", *FLAGS, *own, *flags]

        for bound in args.bounds:
            run_and_measure([Path(sys.executable).with_name("rl"), *arguments(bound)], f"{scratch}/log")
        for source, target in permutations(args.bounds, 2):
            config = parse([*arguments(target), f"--plan.run={scratch}/{source}"], {})
            planned = fmean(step["time/step"] for step in plan_steps(config, workload_of(config), 1))
            steps = read_metrics(f"{scratch}/{target}")
            real, busy = (fmean(step[key] for step in steps) for key in ("time/step", "time/trainer"))
            print(
                f"calibrated at bound {source}, at bound {target}: planned {planned:.2f} s a step, "
                f"measured {real:.2f} s ({planned / real - 1:+.0%}), with the trainer idle for {1 - busy / real:.0%}"
            )
