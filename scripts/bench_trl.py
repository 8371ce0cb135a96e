"""Tandem and TRL's GRPOTrainer in turn, on the same model, data, batch, lengths, precision and cores.

usage: uv run --with 'trl==1.20.*' scripts/bench_trl.py [--shapes quickstart long] [--steps N] [--tuned-steps 2]

TRL runs with no reference model and no gradient checkpointing: first as installed, and then for a few steps with
Tandem's tuning of the allocator. Neither side evaluates or checkpoints while it is timed. Both keep their weights every
fourth step, and the same evaluator scores those afterwards.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from measure import read_metrics, run_and_measure

from shared.cli import parse

HERE, BIN = Path(__file__).parent, Path(sys.executable).parent
SHAPES = {"quickstart": HERE.parent / "configs" / "quickstart.toml", "long": HERE / "long_shape" / "config.toml"}
KEEP_EVERY, TARGET = 4, 0.7


def run_tandem(flags, folder):
    own = [f"--output-dir={folder}", "--eval.env=[]", "--ckpt.interval=9999", f"--ckpt.keep-weights-every={KEEP_EVERY}"]
    memory = run_and_measure([BIN / "rl", *flags, *own], f"{folder}.log")
    return read_metrics(folder), memory


def run_trl(flags, folder, *options):
    command = [sys.executable, HERE / "trl_run.py", f"--keep-every={KEEP_EVERY}", *options, *flags]
    memory = run_and_measure([*command, f"--output-dir={folder}"], f"{folder}.log")
    return read_metrics(folder), memory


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
                metrics = json.loads(subprocess.check_output([*command, weights], stderr=subprocess.DEVNULL))
                return next(value for name, value in metrics.items() if name.endswith("/reward"))

            return [{int(path.name[5:]): score(path) for path in Path(each).glob("weights/step_*")} for each in folders]
        finally:
            server.kill()


def show(name, steps, memory, tandem):
    seconds, ours = (fmean(line["time/step"] for line in lines[: len(steps)]) for lines in (steps, tandem))
    print(
        f"  {name}: {seconds:.1f} s a step over {len(steps)} steps, {seconds / ours:.1f} times Tandem's over the same; "
        f"{fmean(line['length/mean'] for line in steps):.0f} tokens a completion; peak {memory:.1f} GB\n"
        f"    {' '.join(format(line['time/step'], '.1f') for line in steps)}",
        flush=True,
    )


def compare(shape, args, scratch):
    flags = [f"@{SHAPES[shape]}", *([f"--max-steps={args.steps}"] if args.steps else [])]
    print(shape, flush=True)
    tandem, memory = run_tandem(flags, f"{scratch}/tandem")
    show("Tandem", tandem, memory, tandem)
    trl, memory = run_trl(flags, f"{scratch}/trl")
    show("TRL", trl, memory, tandem)
    if count := min(args.tuned_steps, len(trl)):
        show("TRL, first steps", trl[:count], memory, tandem)
        show("TRL, tuned", *run_trl([*flags, f"--max-steps={count}"], f"{scratch}/tuned", "--tune-allocator"), tandem)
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--steps", type=int, help="by default 20 for the quickstart, and 3 for the long shape")
    parser.add_argument("--tuned-steps", type=int, default=2)
    args = parser.parse_args()
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as scratch:
            compare(shape, args, scratch)
