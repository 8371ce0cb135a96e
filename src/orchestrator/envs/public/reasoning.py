"""reasoning-gym's procedural tasks, with their own scoring."""

import difflib
import functools
import json
import random
import zlib
from itertools import islice
from typing import Any

import reasoning_gym as gym
from reasoning_gym.factory import DATASETS
from reasoning_gym.utils import extract_answer

HELD_OUT = 10  # one question in this many, by its hash, is for evaluation alone: small tasks repeat their questions


def make_rows(task: str, size: int, seed: int, settings: dict[str, Any], split: str) -> list[dict[str, Any]]:
    if task not in DATASETS:
        raise ValueError(f"there is no such task. The nearest are {difflib.get_close_matches(task, DATASETS, 3, 0)}")
    num_tried = 3 * HELD_OUT * size + 1000
    dataset = json.dumps([task, settings | {"size": num_tried, "seed": seed}])
    entries = ((index, _entry(dataset, index)) for index in range(num_tried))
    rows = (
        {"prompt": entry["question"], "answer": entry["answer"], "gym_dataset": dataset, "gym_index": index}
        for index, entry in entries
        if (_hash_of(entry) % HELD_OUT == 0) == (split == "test")
    )
    if not (found := list(islice(rows, size))):
        raise ValueError(f"with these settings it has too few different questions for the split {split}")
    return [row | {"gym_hash": _hash_of({"question": row["prompt"]})} for row in found]


def reasoning_gym(
    final_text: str, finish_reason: str, gym_dataset: str, gym_index: int, gym_hash: int, score_truncated: bool = False
) -> float:
    """The task's own score of what is in the last <answer> tags, or else of the whole reply after its reasoning."""
    if finish_reason != "stop" and not score_truncated:
        return 0.0
    entry, score = _entry(gym_dataset, gym_index), _dataset(gym_dataset).score_answer
    if _hash_of(entry) != gym_hash:
        raise ValueError("reasoning-gym made another question from the same seed")
    tagged = extract_answer(final_text)
    try:
        return float(score(final_text if tagged is None else tagged, entry))
    except Exception:  # some tasks raise on an answer that they cannot parse
        score(entry["answer"], entry)  # unless they do on their own too
        return 0.0


@functools.lru_cache(256)
def _entry(dataset: str, index: int) -> Any:
    """Made again where it is scored, since JSON would turn its tuples into lists, which some tasks tell apart."""
    own = _dataset(dataset)
    random.seed(index)
    return own[index]


@functools.cache
def _dataset(dataset: str) -> Any:
    task, settings = json.loads(dataset)
    random.seed(0)
    return gym.create_dataset(task, **settings)


def _hash_of(entry: dict[str, Any]) -> int:
    return zlib.crc32(entry["question"].encode())
