"""Tandem and TRL's GRPOTrainer in turn, on the same model, data, batch, lengths, precision and cores.

usage: uv run --group bench scripts/bench_trl.py [--shapes quickstart long] [--steps N] [--tuned-steps 2]
       [any flag of rl]

TRL runs with no reference model and no gradient checkpointing, and in whichever is faster in a trial step: one pass
for the batch, or one for each group. It runs as installed, and then for a few steps with Tandem's tuning of the
allocator. Neither side evaluates or checkpoints while it is timed. Both keep their weights every
fourth step, and the same evaluator scores those afterwards.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from measure import read_metrics, run_and_measure

from shared.config.cli import parse

HERE, BIN = Path(__file__).parent, Path(sys.executable).parent
SHAPES = {"quickstart": HERE.parent / "configs" / "quickstart.toml", "long": HERE / "long_shape" / "config.toml"}
KEEP_EVERY, TARGET = 4, 0.7


def run(command, folder):
    start = time.monotonic()
    memory = run_and_measure(command, f"{folder}.log")
    steps = read_metrics(folder)
    rest = time.monotonic() - start - sum(line["time/step"] for line in steps)
    return steps, f"peak {memory:.1f} GB; {rest:.0f} s outside the steps"


def run_tandem(flags, folder):
    own = [f"--output-dir={folder}", "--eval.env=[]", "--ckpt.interval=9999", f"--ckpt.keep-weights-every={KEEP_EVERY}"]
    return run([BIN / "rl", *flags, *own], folder)


def run_trl(flags, folder, *options):
    command = [sys.executable, HERE / "trl_run.py", f"--keep-every={KEEP_EVERY}", *options, *flags]
    return run([*command, f"--output-dir={folder}"], folder)


def faster_way(flags, scratch):
    seconds = {}
    for name, options in {"batch": (), "group": ("--by-group",)}.items():
        [step], _ = run_trl([*flags, "--max-steps=1"], f"{scratch}/{name}", *options)
        print(f"  TRL's trial with a pass for each {name}: {step['time/step']:.1f} s", flush=True)
        seconds[options] = step["time/step"]
    return min(seconds, key=seconds.get)


def accuracies(flags, folders):
    """For each run, by step. One server takes each set of weights in turn."""
    port = "--inference.port=0"
    with subprocess.Popen(
        [BIN / "inference", *flags, port, "--inference.colocate"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(line for line in server.stdout if "Serving" in line).split()[-1]
            command = [BIN / "tandem", "eval", *flags, f'--inference.urls=["{url}"]', "--weights"]

            def score(weights):
                metrics = json.loads(subprocess.check_output([*command, weights]))
                return next(value for name, value in metrics.items() if name.endswith("/reward"))

            return [{int(path.name[5:]): score(path) for path in Path(each).glob("weights/step_*")} for each in folders]
        finally:
            server.kill()


def show(name, steps, costs, tandem):
    seconds, ours = (fmean(line["time/step"] for line in lines[: len(steps)]) for lines in (steps, tandem))
    print(
        f"  {name}: {seconds:.1f} s a step over {len(steps)} steps, {seconds / ours:.1f} times Tandem's over the same; "
        f"{fmean(line['length/mean'] for line in steps):.0f} tokens a completion; {costs}\n"
        f"    {' '.join(format(line['time/step'], '.1f') for line in steps)}",
        flush=True,
    )


def compare(shape, args, scratch):
    flags = [f"@{SHAPES[shape]}", *([f"--max-steps={args.steps}"] if args.steps else []), *args.flags]
    print(f"{shape}, in {scratch}", flush=True)
    tandem, costs = run_tandem(flags, f"{scratch}/tandem")
    show("Tandem", tandem, costs, tandem)
    args.way = faster_way(flags, scratch) if args.way is None else args.way  # tried on the first shape
    trl, costs = run_trl(flags, f"{scratch}/trl", *args.way)
    show("TRL", trl, costs, tandem)
    if count := min(args.tuned_steps, len(trl)):
        tuned = run_trl([*flags, f"--max-steps={count}"], f"{scratch}/tuned", *args.way, "--tune-allocator")
        show("TRL, tuned", *tuned, tandem)
    if parse(flags, {}).eval.env:
        found = accuracies(flags, [f"{scratch}/tandem", f"{scratch}/trl"])
        for name, steps, scores in zip(("Tandem", "TRL"), (tandem, trl), found, strict=True):
            elapsed = list(accumulate(line["time/step"] for line in steps))
            reached = min((step for step, score in scores.items() if score >= TARGET), default=None)
            curve = ", ".join(f"{scores[step]:.2f} at step {step}" for step in sorted(scores))
            print(
                f"  {name}: {curve}; {TARGET} " + (f"after {elapsed[reached - 1]:.0f} s" if reached else "not reached")
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--steps", type=int, help="by default 20 for the quickstart, and 6 for the long shape")
    parser.add_argument("--tuned-steps", type=int, default=2)
    args, args.flags = parser.parse_known_args(namespace=argparse.Namespace(way=None))
    for shape in args.shapes:
        compare(shape, args, scratch := tempfile.mkdtemp(prefix="tandem-bench-"))
        shutil.rmtree(scratch)  # after a failure it stays, with the logs
