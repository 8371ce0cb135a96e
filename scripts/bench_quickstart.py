"""Run the quickstart with several seeds, and report accuracy, time a step, log-probability gap and memory.

usage: uv run scripts/bench_quickstart.py [--seeds 0 1 2] [any flag of rl]
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from measure import read_metrics, run_and_measure

CONFIG = Path(__file__).parent.parent / "configs" / "quickstart.toml"


def run_seed(seed, flags):
    with tempfile.TemporaryDirectory() as scratch:
        command = [Path(sys.executable).with_name("rl"), f"@{CONFIG}", f"--output-dir={scratch}/run", f"--seed={seed}"]
        memory = run_and_measure([*command, *flags], f"{scratch}/log")
        lines = read_metrics(f"{scratch}/run")
    accuracy = [line["eval/addition/reward"] for line in lines if "eval/addition/reward" in line]
    steps = [line for line in lines if "time/step" in line]
    return {
        **({"accuracy before": accuracy[0], "accuracy after": accuracy[-1]} if accuracy else {}),
        "seconds a step": fmean(line["time/step"] for line in steps),  # with evaluations and checkpoints
        "median": median(line["time/step"] for line in steps),
        "largest gap": max(line["logprob_gap/mean"] for line in steps),
        "peak GB": memory,
    }


def show(title, figures):
    print(f"{title}: " + ", ".join(f"{name} {value:.3g}" for name, value in figures.items()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, flags = parser.parse_known_args()
    results = []
    for seed in args.seeds:
        results.append(run_seed(seed, flags))
        show(f"seed {seed}", results[-1])
    show("mean", {name: fmean(result[name] for result in results) for name in results[0]})
