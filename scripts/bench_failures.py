"""Whether a model learns to stop writing the replies that crash or hang its grader.

usage: uv run scripts/bench_failures.py [--seeds 3] [--faults raises hangs] [--source ANOTHER_CHECKOUT/src]

A tiny model of the tests' trains through `rl`. The grader fails on a reply that begins with a, b, c or d. It pays 1 for
any other, and up to 1 more for later letters, so that nothing else pushes the model away from those four.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean

sys.path.append(str(Path(__file__).parent.parent))

from tests.orchestrator.test_failing_rewards import FRAGILE_GRADER, LEARNING, fragile_shares
from tests.support.models import make_model
from tests.support.processes import Command
from tests.support.project import Project

FAULTS = {"raises": "raise ValueError(completion)", "hangs": "while True: pass"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--source", type=Path, default=Path(__file__).parent.parent / "src")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = make_model(Path(tempfile.mkdtemp(dir=scratch)), "llama")
        for fault in args.faults:
            for seed in range(args.seeds):
                project = Project(Path(tempfile.mkdtemp(dir=scratch)), model)
                project.set_reward(FRAGILE_GRADER.format(fault=FAULTS[fault]))
                flags = f"{LEARNING} --seed {seed} --env.0.reward-timeout 0.1"
                Command(
                    "rl", project.args(flags), project.folder, {"PYTHONPATH": str(args.source.resolve())}
                ).succeeds()
                shares = fragile_shares(project)
                first, last = fmean(shares[:2]), fmean(shares[-3:])
                print(f"{fault}, seed {seed}: {first:.0%} in the first 2 steps, {last:.0%} in the last 3", flush=True)
