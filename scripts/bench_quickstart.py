"""The quickstart from command to exit, with several seeds: time, accuracy, log-probability gap and memory.

usage: uv run scripts/bench_quickstart.py [--seeds 0 1 2] [--against COMMIT] [--config FILE] [--keep DIR]
       It takes any flag of rl too.

With --against, that commit of Tandem runs after each seed, with the same libraries and config.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from measure import read_metrics, run_and_measure

ROOT = Path(__file__).parent.parent


def run_seed(seed, args, name, source):
    os.environ["PYTHONPATH"] = str(source)
    with tempfile.TemporaryDirectory() as scratch:
        command = [Path(sys.executable).with_name("rl"), f"@{args.config}", f"--output-dir={scratch}/run"]
        start = time.monotonic()
        memory = run_and_measure([*command, f"--seed={seed}", *args.flags], f"{scratch}/log")
        seconds, lines = time.monotonic() - start, read_metrics(f"{scratch}/run")
        if args.keep:
            shutil.copy(f"{scratch}/run/metrics.jsonl", args.keep / f"{name}-{seed}.jsonl")
    steps = [line for line in lines if "time/step" in line]
    accuracy = {
        f"accuracy at step {line['step']}": value
        for line in lines
        for key, value in line.items()
        if key.startswith("eval/") and key.endswith("/reward")
    }
    return accuracy | {
        "reward in the last 10 steps": fmean(line["reward/mean"] for line in steps[-10:]),
        "seconds in all": seconds,
        "outside the steps": seconds - sum(line["time/step"] for line in steps),
        "seconds a step": fmean(line["time/step"] for line in steps),  # with evaluations and checkpoints
        "largest gap": max(line["logprob_gap/mean"] for line in steps),
        "peak GB": memory,
    }


def source_of(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    compileall.compile_dir(folder, quiet=1)
    return Path(folder) / "src"


def show(title, figures):
    print(f"{title}: " + ", ".join(f"{name} {value:.3g}" for name, value in figures.items()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--config", default=ROOT / "configs" / "quickstart.toml")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a folder for each run's metrics")
    args, flags = parser.parse_known_args()
    args.flags = flags
    with tempfile.TemporaryDirectory() as folder:
        sources = {"now": ROOT / "src"} | ({args.against: source_of(args.against, folder)} if args.against else {})
        results = {name: [] for name in sources}
        for seed in args.seeds:
            for name, source in sources.items():
                results[name].append(run_seed(seed, args, name, source))
                show(f"{name}, seed {seed}", results[name][-1])
    for name, own in results.items():
        show(f"{name}, mean", {key: fmean(result[key] for result in own) for key in own[0]})
