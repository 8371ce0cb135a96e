"""Measure configs/diffusion.toml: its speed beside a plain loop, or its reward under several settings.

usage: uv run scripts/bench_diffusion.py speed [--steps 10]
       uv run scripts/bench_diffusion.py reward [--seeds 0 1] [--settings "staleness 1" ...] [--pictures DIR]
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import tomli
from measure import read_metrics, run_and_measure
from PIL import Image

HERE = Path(__file__).parent
CONFIG = HERE.parent / "configs" / "diffusion.toml"
JPEG = ["--env.0.reward=jpeg_compressibility", "--eval.env.0.reward=jpeg_compressibility"]


def clipped(staleness, clip):
    return [
        f"--buffer.max-staleness={staleness}",
        f"--trainer.loss.clip-low={clip}",
        f"--trainer.loss.clip-high={clip}",
    ]


SETTINGS = {
    **{f"staleness {bound}": [f"--buffer.max-staleness={bound}"] for bound in (0, 1, 2)},
    **{f"staleness {bound}, clip {clip}": clipped(bound, clip) for bound in (1, 2) for clip in (1e-4, 1e-3, 0.2)},
    "not normalised": ["--advantage.normalize=false"],
    "jpeg": JPEG,
    "jpeg, not normalised": [*JPEG, "--advantage.normalize=false"],
}


def run_tandem(args, scratch, flags):
    command = [Path(sys.executable).with_name("rl"), f"@{CONFIG}", f"--output-dir={scratch}/run"]
    command += [f"--model.name={args.model}", f"--max-steps={args.steps}", *flags]
    return run_and_measure(command, f"{scratch}/log"), read_metrics(f"{scratch}/run")


def run_plain(args, scratch, flags):
    memory = run_and_measure(
        [sys.executable, HERE / "diffusers_loop.py", args.model, str(args.steps)], f"{scratch}/log"
    )
    lines = Path(scratch, "log").read_text().splitlines()
    return memory, [json.loads(line) for line in lines if line.startswith("{")]


def speed(args):
    """With no evaluation, which the plain loop has none of."""
    sides = {"plain loop": (run_plain, [])}
    sides |= {f"Tandem, {name}": (run_tandem, SETTINGS[name]) for name in ("staleness 0", "staleness 1", "staleness 2")}
    plain = None
    for name, (run, flags) in sides.items():
        with tempfile.TemporaryDirectory() as scratch:
            start = time.monotonic()
            memory, steps = run(args, scratch, [*flags, "--eval.env=[]"])
            whole, each = time.monotonic() - start, fmean(line["time/step"] for line in steps)
        plain = plain or (whole, each)
        print(
            f"{name}: {each:.1f} s a step ({plain[1] / each:.2f} times as fast), {whole:.0f} s in all "
            f"({plain[0] / whole:.2f} times), {memory:.1f} GB, last reward {steps[-1]['reward/mean']:.3f}",
            flush=True,
        )


def reward(args):
    for seed in args.seeds:
        for name in args.settings:
            with tempfile.TemporaryDirectory() as scratch:
                _, lines = run_tandem(args, scratch, [*SETTINGS[name], f"--seed={seed}"])
                if args.pictures:
                    write_sheet(
                        Path(scratch, "run", "images", "eval"), args.steps, args.pictures / f"{name} {seed}.png"
                    )
            held_out = {line["step"]: round(line["eval/pictures/reward"], 3) for line in lines if "time/eval" in line}
            gap = fmean(line["logprob_gap/mean"] for line in lines if "time/step" in line)
            print(f"{name}, seed {seed}: evaluation reward by step {held_out}, mean gap {gap:.1e}", flush=True)


def write_sheet(images, last_step, path, side=48):
    """The evaluation's images before training in one row, and after it in another."""
    rows = [sorted((images / f"step_{step}").glob("*.png")) for step in (0, last_step)]
    sheet = Image.new("RGB", ((side + 2) * len(rows[0]), (side + 2) * 2), "white")
    for row, files in enumerate(rows):
        for column, file in enumerate(files):
            sheet.paste(Image.open(file).resize((side, side)), (column * (side + 2) + 1, row * (side + 2) + 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "reward"])
    parser.add_argument("--model", default=tomli.loads(CONFIG.read_text())["model"]["name"])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--pictures", type=Path)
    args = parser.parse_args()
    {"speed": speed, "reward": reward}[args.what](args)
