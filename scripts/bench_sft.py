"""Time `sft` beside TRL's SFTTrainer and a plain transformers loop, and compare their losses.

All three train the same tokens in the same order, in float32: the other two read them from Tandem's rollouts/.

usage: uv run --group bench scripts/bench_sft.py [--steps 8] [--shapes plain system] [any flag of sft]
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq
import tomli
from measure import read_metrics, run_and_measure

CONFIG = Path(__file__).parent.parent / "configs" / "sft.toml"
RULES = " ".join(f"Rule {number}: add the ones, then the tens, and answer with the sum alone." for number in range(10))
SHAPES = {  # SmolLM2's template adds a system prompt of its own, so the first shape does without the template
    "plain": ["--env.0.use-chat-template=false"],
    "system": [f"--env.0.system-prompt={RULES}"],
}
WARM_UP = 2  # steps that are not timed


def batches_of(run):
    """Each step's token ids, with a mask that is 1 where there is loss."""
    for step in range(1, len(list((run / "rollouts").iterdir())) + 1):
        rows = pq.read_table(run / "rollouts" / f"step_{step}.parquet")["sequences"].to_pylist()
        yield [
            {
                "input_ids": each["token_ids"],
                "completion_mask": [int(place in each["positions"]) for place in range(len(each["token_ids"]))],
            }
            for [each] in rows
        ]


def with_plain_loop(model, batches, optim, run):
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), optim["lr"], weight_decay=0, fused=True)
    for batch in batches:
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in batch], batch_first=True)
            for key in ("input_ids", "completion_mask")
        )
        loss = model(input_ids=ids, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), optim["max_grad_norm"])
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), time.perf_counter()


def with_trl(model, batches, optim, run):
    import datasets
    import transformers
    import trl

    steps = []

    class Timer(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            steps.extend([(logs["loss"], time.perf_counter())] if "loss" in logs else [])

    settings = trl.SFTConfig(
        f"{run}/trl",
        per_device_train_batch_size=len(batches[0]),
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=optim["lr"],
        lr_scheduler_type="constant",
        completion_only_loss=True,
        gradient_checkpointing=False,  # these two defaults would slow it on a CPU
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    data = datasets.Dataset.from_list([row for batch in batches for row in batch])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[Timer()]).train()
    return steps


PEERS = {"TRL": with_trl, "plain loop": with_plain_loop}


def run_peer(peer, run):
    import torch
    import transformers

    config = tomli.loads((run / "config.toml").read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(config["model"]["name"], dtype=torch.float32)
    losses, times = zip(*PEERS[peer](model, list(batches_of(run)), config["trainer"]["optim"], run), strict=True)
    seconds = [after - before for before, after in zip(times[WARM_UP - 1 :], times[WARM_UP:], strict=False)]
    (run / "peer.json").write_text(json.dumps([losses, median(seconds)]))


def compare(shape, flags):
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        fixed = [f"--output-dir={run}", "--eval.env=[]", "--trainer.optim.decay=constant"]
        command = [Path(sys.executable).with_name("sft"), f"@{CONFIG}", *fixed, *SHAPES[shape], *flags]
        memory = run_and_measure(command, f"{scratch}/log")
        steps = read_metrics(run)
        own = median(step["time/step"] for step in steps[WARM_UP:])
        print(f"Shape {shape}\n  Tandem: {own:.2f} s a step, {memory:.1f} GB", flush=True)
        for peer in PEERS:
            memory = run_and_measure([sys.executable, __file__, "--peer", peer, run], f"{scratch}/log")
            losses, seconds = json.loads((run / "peer.json").read_text())
            gap = max(abs(loss - step["loss"]) for loss, step in zip(losses, steps, strict=True))
            print(
                f"  {peer}: {seconds:.2f} s a step, {memory:.1f} GB. Tandem is {seconds / own:.2f} times as fast, "
                f"and its loss differs by at most {gap:.1e}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    args, flags = parser.parse_known_args()
    if args.peer:
        run_peer(args.peer[0], Path(args.peer[1]))
    for shape in [] if args.peer else args.shapes:
        compare(shape, [f"--max-steps={args.steps}", *flags])
