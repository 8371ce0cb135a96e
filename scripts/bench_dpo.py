"""Time DPO beside TRL's DPOTrainer, on pairs whose prompt is four times as long as a reply.

Both read the same rows in the same order, and compute in float32. Memory is the peak of all of a side's processes.

usage: uv run --group bench scripts/bench_dpo.py [--steps 4] [--epochs 2] [--reply-words 40] [any flag of rl]
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq
import tomli
from measure import read_metrics, run_and_measure

CONFIG = Path(__file__).parent.parent / "configs" / "dpo.toml"
TEXT = "the a of to and in that is was for on with as at by from they we this have not but what all were when"
PAIRS_PER_STEP = 4
TRL_SETTINGS = {  # its other defaults are kept, but for bfloat16, which is slower on a CPU
    "TRL": {"gradient_checkpointing": False},
    "TRL with gradient checkpointing, its default": {"gradient_checkpointing": True},
}


def write_pairs(path, count, reply_words):
    """A word is about a token. The template's own text counts toward the prompt, and lengths vary by a quarter."""
    rng = random.Random(0)

    def message(role, length):
        text = " ".join(rng.choices(TEXT.split(), k=round(length * rng.uniform(0.75, 1.25))))
        return [{"role": role, "content": text}]

    with path.open("w") as file:
        for _ in range(count):
            row = {"prompt": message("user", max(4, 4 * reply_words - 22))}
            print(
                json.dumps(row | {side: message("assistant", reply_words) for side in ("chosen", "rejected")}),
                file=file,
            )


def rollouts_of(run):
    paths = sorted((run / "rollouts").iterdir(), key=lambda path: int(path.stem.partition("_")[2]))
    return [row for path in paths for row in pq.read_table(path).to_pylist()]


def run_trl(name, run):
    import datasets
    import torch
    import transformers
    import trl

    config, steps = tomli.loads((run / "config.toml").read_text()), []
    rows = [json.loads(line) for line in Path(config["env"][0]["data"]).read_text().splitlines()]

    class Timer(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.last = time.perf_counter()

        def on_log(self, args, state, control, logs, **_):
            before, self.last = self.last, time.perf_counter()
            steps.extend([(logs["loss"], self.last - before)] if "loss" in logs else [])

    settings = trl.DPOConfig(
        f"{run}/trl",
        beta=config["dpo"]["beta"],
        per_device_train_batch_size=PAIRS_PER_STEP,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=config["trainer"]["optim"]["lr"],
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": torch.float32},
        max_length=None,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **TRL_SETTINGS[name],
    )
    data = datasets.Dataset.from_list([rows[row["problem_id"]] for row in rollouts_of(run)[::2]])
    trl.DPOTrainer(config["model"]["name"], args=settings, train_dataset=data, callbacks=[Timer()]).train()
    (run / "trl.json").write_text(json.dumps(steps))


def compare(args, flags):
    with tempfile.TemporaryDirectory() as scratch:
        run, data = Path(scratch) / "run", Path(scratch) / "pairs.jsonl"
        write_pairs(data, args.steps * PAIRS_PER_STEP, args.reply_words)
        fixed = [f"--output-dir={run}", "--eval.env=[]", "--trainer.optim.decay=constant", "--trainer.optim.lr=1e-6"]
        fixed += [f"--env.0.data={data}", f"--epochs={args.epochs}", f"--groups-per-step={PAIRS_PER_STEP}"]
        memory = run_and_measure([Path(sys.executable).with_name("rl"), f"@{CONFIG}", *fixed, *flags], f"{scratch}/log")
        steps, sequences = read_metrics(run), [row["sequences"][0] for row in rollouts_of(run)]
        prompt, reply = (
            median(each["positions"][0] for each in sequences),
            median(len(each["positions"]) for each in sequences),
        )
        print(f"A prompt has {prompt:.0f} tokens and a reply {reply:.0f}. Tandem takes {memory:.1f} GB.", flush=True)
        spans = {"first epoch": slice(1, args.steps), "later epochs": slice(args.steps, None)}  # step 1 warms up
        for name in TRL_SETTINGS:
            memory = run_and_measure([sys.executable, __file__, "--trl", name, run], f"{scratch}/log")
            losses, seconds = zip(*json.loads((run / "trl.json").read_text()), strict=True)
            gap = max(abs(loss - step["loss"]) for loss, step in zip(losses, steps, strict=True))
            print(f"{name}: {memory:.1f} GB, and a loss that differs by at most {gap:.1e}")
            for title, span in spans.items():
                if steps[span]:
                    ours, theirs = median(step["time/step"] for step in steps[span]), median(seconds[span])
                    print(f"  {title}: {theirs:.2f} s a step, Tandem {ours:.2f} s, {theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=4, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--reply-words", type=int, default=40)
    parser.add_argument("--trl", nargs=2, help=argparse.SUPPRESS)
    args, flags = parser.parse_known_args()
    run_trl(args.trl[0], Path(args.trl[1])) if args.trl else compare(args, flags)
