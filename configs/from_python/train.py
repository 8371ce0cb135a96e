"""A whole run from one call, as in a notebook:  uv run configs/from_python/train.py"""

import random
import re

import tandem

pairs = random.Random(0).sample([(a, b) for a in range(2, 30) for b in range(2, a + 1)], 232)  # no sum comes twice
rows = [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in pairs]


def correct(completion, answer, finish_reason):
    return finish_reason == "stop" and re.findall(r"\d+", completion)[-1:] == [str(answer)]


run = tandem.train(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    data=rows[32:],
    eval_data=rows[:32],
    reward=correct,
    output_dir="outputs/from_python",
    max_steps=6,
    sampling={"max_tokens": 16},
    buffer={"max_staleness": 1},
    trainer={"optim": {"lr": 1e-5}},
)
print("Held-out accuracy:", *(f"{line['eval/default/reward']:.2f}" for line in run.evaluations))
print("The model is in", run.model)
