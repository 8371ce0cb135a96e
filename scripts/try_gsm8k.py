"""Two on-policy steps of configs/gsm8k.toml with a real model, on GSM8K rows that a stand-in for the hub serves.

usage: uv run scripts/try_gsm8k.py ROWS.jsonl MODEL [--keep DIR]
       It takes any flag of rl too, such as --inference.vllm-command or --model.lora.rank.

ROWS.jsonl has `question` and `answer`, as the files of openai/grade-school-math do. MODEL is a folder or a hub id.
It exits with 1 unless the first step updated the weights, and sampler and trainer agreed in both.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from measure import read_metrics, run_and_measure

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT))

from tests.support.hub import Hub, write_repository  # noqa: E402

MAX_GAP = 1e-3
SIZES = (
    "--max-steps=2 --groups-per-step=4 --group-size=8 --sampling.max-tokens=128 --model.seq-len=384 "
    "--buffer.max-staleness=0 --trainer.optim.warmup-steps=0"
)


def train(args, flags, folder):
    # Those with the shortest solutions, so that a small model gets some right in few tokens.
    rows = sorted(map(json.loads, args.rows.read_text().splitlines()), key=lambda row: len(row["answer"]))
    model = args.model
    if not Path(model).is_dir():  # the stand-in serves no models
        model = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"])
    command = [Path(sys.executable).with_name("rl"), f"@{ROOT}/configs/gsm8k.toml", f"--model.name={model}"]
    with Hub(folder) as hub:
        write_repository(hub.repositories / "openai/gsm8k", {"main": {"train": rows[:8], "test": rows[8:16]}})
        os.environ.update(hub.environ)
        start = time.monotonic()
        memory = run_and_measure([*command, f"--output-dir={folder}/run", *SIZES.split(), *flags], folder / "log")
    print(f"{time.monotonic() - start:.0f} s from command to exit, and {memory:.1f} GB at most")
    return read_metrics(folder / "run")


def judge(lines):
    steps = [line for line in lines if "time/step" in line]
    evaluations = {line["step"]: line["eval/gsm8k/reward"] for line in lines if "eval/gsm8k/reward" in line}
    for line in steps:
        names = ("reward/mean", "grad_norm", "staleness/max", "logprob_gap/mean")
        print(f"step {line['step']}: " + ", ".join(f"{name} {line[name]:.3g}" for name in names))
    print("held-out reward: " + ", ".join(f"{reward:.3g} at step {step}" for step, reward in evaluations.items()))
    if len(steps) != 2 or 2 not in evaluations:
        sys.exit("The run did not train and evaluate for two steps.")
    if steps[0]["update_skipped"]:
        sys.exit("The first step changed no weight, so the second did not test the sync. Try larger groups.")
    if not all(line["staleness/max"] == 0 and line["logprob_gap/mean"] < MAX_GAP for line in steps):
        sys.exit(f"The gap is not under {MAX_GAP} at staleness 0.")
    print("It passes.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("rows", type=Path)
    parser.add_argument("model")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the run and its log")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        judge(train(args, flags, (args.keep or Path(scratch)).resolve()))
