"""How many of a run's rollouts failed, and why."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.monitor.metrics_file import is_evaluation, is_step
from orchestrator.workers.failures import kind_of
from shared.runtime.layout import RunFolder

MAX_FILES, MAX_KINDS, MAX_CHARACTERS = 200, 5, 200


def by_kind(failures: Iterable[tuple[str, bool]]) -> list[str]:
    """A line for each of the commonest kinds, with its first example. Each failure says whether it got a reward."""
    counts: Counter[tuple[str, bool]] = Counter()
    examples: dict[tuple[str, bool], str] = {}
    for failure, is_scored in failures:
        counts[key := (kind_of(failure), is_scored)] += 1
        examples.setdefault(key, " ".join(failure.split())[:MAX_CHARACTERS])
    return [
        f"{count:,} {'ranked lowest' if key[1] else 'not scored'}: {examples[key]}"
        for key, count in counts.most_common(MAX_KINDS)
    ]


def failure_summary(run: RunFolder, lines: list[dict[str, Any]]) -> dict[str, list[str]]:
    """For training and for evaluation, if they had failures: a sentence with their number, and the reasons."""
    in_steps = {run.rollouts_at(line["step"]): line.get("rollouts/failed") for line in filter(is_step, lines)}
    in_evaluations = {run.evaluation_at(line["step"]): _num_failed(line) for line in filter(is_evaluation, lines)}
    summary = {}
    for where, counts in (("training", in_steps), ("evaluation", in_evaluations)):
        if paths := [path for path, count in counts.items() if count]:
            title = f"In {where}, {sum(filter(None, counts.values())):,.0f} rollouts failed"
            title += f". In the last {MAX_FILES} steps that had any" * (len(paths) > MAX_FILES)
            summary[title] = by_kind(each for path in paths[-MAX_FILES:] for each in _failures_in(path))
    return summary


def _num_failed(evaluation: dict[str, Any]) -> float:
    return sum(count for key, count in evaluation.items() if key.split("/")[::2] == ["eval", "failed"])


def _failures_in(path: Path) -> list[tuple[str, bool]]:
    try:
        rows = pq.read_table(path, columns=["failure", "reward"]).to_pylist()
    except (OSError, pa.ArrowException):  # a branch has no such file for its parent's steps
        return []
    return [(row["failure"], row["reward"] is not None) for row in rows if row["failure"]]
