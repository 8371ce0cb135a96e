"""Tandem and TRL's GRPOTrainer in turn, on the same model, data, batch, lengths, precision and cores.

usage: uv run --group bench scripts/bench_trl.py speed [--shapes quickstart long] [--trl-steps 3] [--vllm-python PATH]
       uv run --group bench scripts/bench_trl.py accuracy [--seeds 0 1 2] [--systems Tandem TRL] [--generation plain]
       Both take any flag of rl.

TRL has no reference model and no gradient checkpointing. Neither side evaluates or checkpoints while it is timed.

`speed` tries TRL's settings one at a time for a step, keeps each that is faster, and times the best. TRL computes as
many tokens in each step as in the first, so a few steps are enough. Tandem runs for the whole of the config.

`accuracy` keeps both sides' weights at every tenth step, and has the same evaluator score them. To save time, TRL then
leaves out groups with equal rewards, which changes no gradient.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from measure import read_metrics, run_and_measure

HERE, BIN = Path(__file__).parent, Path(sys.executable).parent
SHAPES = {"quickstart": HERE.parent / "configs" / "quickstart.toml", "long": HERE / "long_shape" / "config.toml"}
KEEP_EVERY = 10
FIRST_TRIED = {"--passes": "group", "--allocator": "tuned", "--generation": "plain"}
CHANGES = [("--generation", "continuous"), ("--generation", "vllm"), ("--passes", "batch"), ("--allocator", "plain")]


def run(command, scratch):
    """The folder, the steps, and the peak memory."""
    folder = Path(tempfile.mkdtemp(dir=scratch)) / "run"
    memory = run_and_measure([*command, f"--output-dir={folder}"], folder.with_name("log"))
    return folder, read_metrics(folder), memory


def run_tandem(flags, scratch):
    return run([BIN / "rl", *flags, "--eval.env=[]", "--ckpt.interval=9999"], scratch)


def run_trl(flags, scratch, settings, args):
    python = args.vllm_python if settings["--generation"] == "vllm" else sys.executable
    return run([python, HERE / "trl_run.py", *map("=".join, settings.items()), *flags], scratch)


def seconds_of(steps):
    return fmean(line["time/step"] for line in steps)


def fastest_settings(flags, scratch, args):
    def trial(settings):
        _, steps, memory = run_trl([*flags, f"--max-steps={args.tuned_steps}"], scratch, settings, args)
        print(f"  TRL's trial with {settings}: {seconds_of(steps):.1f} s, peak {memory:.1f} GB", flush=True)
        return seconds_of(steps)

    tries = set(args.tries if args.tuned_steps else []) - (set() if args.vllm_python else {"vllm"})
    changes = [each for each in CHANGES if each[1] in tries]
    best = FIRST_TRIED | {"--generation": args.generation}
    least = trial(best) if changes else None
    for option, value in changes:
        if (seconds := trial(settings := best | {option: value})) < least:
            best, least = settings, seconds
    return best


def compare_speed(args, scratch):
    for shape in args.shapes:
        flags = [f"@{SHAPES[shape]}", *args.flags]
        print(f"{shape}, in {scratch}", flush=True)
        settings = fastest_settings(flags, scratch, args)
        _, *ours = run_tandem(flags, scratch)
        _, *theirs = run_trl([*flags, f"--max-steps={args.trl_steps}"], scratch, settings, args)
        for name, (steps, memory) in (("Tandem", ours), (f"TRL with {settings}", theirs)):
            print(
                f"  {name}: {seconds_of(steps):.1f} s a step, {seconds_of(steps) / seconds_of(ours[0]):.1f} times "
                f"Tandem's; {fmean(line['length/mean'] for line in steps):.0f} tokens a completion; "
                f"peak {memory:.1f} GB\n    {' '.join(format(line['time/step'], '.1f') for line in steps)}",
                flush=True,
            )


def held_out_accuracy(flags, folder):
    """By step. One server takes each set of weights in turn."""
    serve = [BIN / "inference", *flags, "--inference.port=0", "--inference.colocate"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "Serving" in line).split()[-1]
            command = [BIN / "tandem", "eval", *flags, f'--inference.urls=["{url}"]', "--weights"]

            def score(weights):
                metrics = json.loads(subprocess.check_output([*command, weights]))
                return next(value for name, value in metrics.items() if name.endswith("/reward"))

            return dict(sorted((int(path.name[5:]), score(path)) for path in folder.glob("weights/step_*")))
        finally:
            server.kill()


def compare_accuracy(args, scratch):
    settings = {"--passes": "batch", "--allocator": "tuned", "--generation": args.generation, "--equal-groups": "skip"}
    for system in args.systems:
        for seed in args.seeds:
            flags = [f"@{SHAPES['quickstart']}", f"--ckpt.keep-weights-every={KEEP_EVERY}", f"--seed={seed}"]
            flags += args.flags
            found = run_trl(flags, scratch, settings, args) if system == "TRL" else run_tandem(flags, scratch)
            folder, steps, _ = found
            curve = ", ".join(f"{score:.2f} at step {step}" for step, score in held_out_accuracy(flags, folder).items())
            rewards = [line["reward/mean"] for line in steps]
            print(f"{system}, seed {seed}: {curve}; a reward of {fmean(rewards[-10:]):.2f} in the last 10", flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("what", choices=["speed", "accuracy"], nargs="?", default="speed")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--steps", type=int, help="in place of the config's max_steps")
    parser.add_argument("--trl-steps", type=int, default=3, help="that TRL is timed for")
    parser.add_argument("--tuned-steps", type=int, default=1, help="of each trial of TRL's settings; 0 for no trials")
    values = [value for _, value in CHANGES]
    parser.add_argument("--tries", nargs="*", choices=values, default=values, help="which of TRL's settings to try")
    parser.add_argument("--generation", choices=["plain", "continuous", "vllm"], default="plain", help="TRL's at first")
    parser.add_argument("--vllm-python", help="of an environment that has a CPU build of vLLM, TRL and Tandem")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--systems", nargs="+", choices=["Tandem", "TRL"], default=["Tandem", "TRL"])
    args, flags = parser.parse_known_args()
    args.flags = flags + ([f"--max-steps={args.steps}"] if args.steps else [])
    (compare_speed if args.what == "speed" else compare_accuracy)(args, scratch := tempfile.mkdtemp(prefix="tandem-"))
    shutil.rmtree(scratch)  # after a failure it stays, with the logs
