"""reasoning-gym's procedural tasks, with their own scoring."""

import difflib
import functools
import json
import random
from typing import Any

import reasoning_gym as gym
from reasoning_gym.factory import DATASETS
from reasoning_gym.utils import extract_answer


def make_rows(task: str, size: int, seed: int, settings: dict[str, Any]) -> list[dict[str, Any]]:
    if task not in DATASETS:
        raise ValueError(f"there is no such task. The nearest are {difflib.get_close_matches(task, DATASETS, 3, 0)}")
    random.seed(seed)
    return [
        {"prompt": entry["question"], "answer": entry["answer"], "gym": json.dumps([task, settings, entry])}
        for entry in gym.create_dataset(task, size=size, seed=seed, **settings)
    ]


def reasoning_gym(completion: str, gym: str, finish_reason: str, score_truncated: bool = False) -> float:
    """The task's own score of what is in the last <answer> tags, or else of the whole reply after its reasoning."""
    if finish_reason != "stop" and not score_truncated:
        return 0.0
    task, settings, entry = json.loads(gym)
    reply = completion.rpartition("</think>")[2].strip()
    tagged = extract_answer(reply)
    return float(_dataset(task, json.dumps(settings)).score_answer(reply if tagged is None else tagged, entry))


@functools.cache
def _dataset(task: str, settings: str) -> Any:
    return gym.create_dataset(task, size=1, seed=0, **json.loads(settings))
