"""Time TRL's GRPOTrainer on the quickstart's task, with its fastest settings.

usage: uv run --with 'trl==1.20.*' scripts/bench_trl.py [--steps 4]
"""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import datasets
import transformers
import trl

from shared.cli import parse
from shared.usercode import load_callable

CONFIG = Path(__file__).parent.parent / "configs" / "quickstart.toml"


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def tick(self, *args, **kwargs):
        self.times.append(time.perf_counter())

    on_train_begin = on_step_end = tick


def time_steps(config, steps):
    correct = load_callable(config.env[0].reward[0].function)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.name)
    data = datasets.Dataset.from_json(config.env[0].data)
    data = data.map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})

    def reward(completions, completion_ids, answer, **_):
        reasons = ["stop" if ids[-1] == tokenizer.eos_token_id else "length" for ids in completion_ids]
        return list(map(correct, [messages[0]["content"] for messages in completions], answer, reasons))

    with tempfile.TemporaryDirectory() as scratch:
        settings = trl.GRPOConfig(
            output_dir=scratch,
            max_steps=steps,
            per_device_train_batch_size=config.groups_per_step * config.group_size,
            num_generations=config.group_size,
            max_completion_length=config.sampling.max_tokens,
            temperature=config.sampling.temperature,
            learning_rate=config.trainer.optim.lr,
            lr_scheduler_type="constant",
            beta=0.0,
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            model_init_kwargs={"dtype": "float32"},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        clock = Clock()
        trl.GRPOTrainer(config.model.name, reward, settings, data, callbacks=[clock]).train()
    return [end - start for start, end in pairwise(clock.times)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    seconds = time_steps(parse([f"@{CONFIG}"], {}), parser.parse_args().steps)
    print(f"TRL {trl.__version__}: {fmean(seconds):.1f} s a step ({', '.join(f'{each:.1f}' for each in seconds)})")
