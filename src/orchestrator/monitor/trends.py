"""A run's metrics as the diagnosis reads them: how it began, and how it stands now."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, takewhile
from statistics import fmean
from typing import Any

from orchestrator.monitor.metrics_file import INHERITED, SETUP, is_evaluation, is_step, num_missing, setup_key

Lines = list[dict[str, Any]]

MIN_WINDOW, MAX_WINDOW = 3, 50  # steps
LONG_RUN = 60  # steps, after which a gain at the start no longer counts as learning now
MIN_GROUPS = 12  # in a window, for its standard error to mean something
FALL_IN_ERRORS, FALL_IN_DEVIATIONS = 4, 0.4  # the first rules out chance, and the second a fall too small to matter


def values_of(lines: Lines, key: str) -> list[float]:
    return [line[key] for line in lines if line.get(key) is not None and math.isfinite(line[key])]


def mean_of(lines: Lines, key: str) -> float:
    """NaN if no line has the key. Every comparison with that is false, so a rule that lacks a metric stays quiet."""
    return fmean(values_of(lines, key) or [math.nan])


def has_updated(steps: Lines) -> bool:
    """A parent's steps do not count for a branch."""
    return any(not (step.get("update_skipped") or step.get(INHERITED)) and step.get("lr") != 0 for step in steps)


def since_last_change(lines: Lines, key: str) -> Lines:
    """The last lines that agree on this hash of their setup."""
    return list(takewhile(lambda line: line.get(key) == lines[-1].get(key), reversed(lines)))[::-1]


def reward_rose(before: Lines, after: Lines) -> bool:
    """By more than its standard error, with each group as one sample."""
    errors = [
        mean_of(steps, "reward/std") / math.sqrt(sum(values_of(steps, "groups/trained")) or 1)
        for steps in (before, after)
    ]
    return mean_of(after, "reward/unfiltered") - mean_of(before, "reward/unfiltered") > math.hypot(*errors)


@dataclass(frozen=True)
class Trends:
    """Means over a window at either end of the run, which is a quarter of its steps."""

    lines: Lines

    @cached_property
    def steps(self) -> Lines:
        """Since the task last changed."""
        return since_last_change(list(filter(is_step, self.lines)), SETUP)

    @cached_property
    def evaluations(self) -> Lines:
        return list(filter(is_evaluation, self.lines))

    @property
    def window(self) -> int:
        return min(MAX_WINDOW, max(MIN_WINDOW, len(self.steps) // 4))

    def early(self, key: str) -> float:
        return mean_of(self.steps[: self.window], key)

    def late(self, key: str) -> float:
        return mean_of(self.steps[-self.window :], key)

    @property
    def truncated(self) -> float:
        """The share now, with the filtered groups if the run has counted them."""
        share = self.late("truncated/unfiltered")
        return self.late("truncated/mean") if math.isnan(share) else share

    @cached_property
    def lost_peak(self) -> Lines:
        """The window with the highest reward, if the last one is far below it. Otherwise no steps."""
        rewards, size = values_of(self.steps, "reward/unfiltered"), self.window
        num_groups = size * mean_of(self.steps, "groups/trained")
        if len(rewards) != len(self.steps) or len(rewards) < 2 * size or not num_groups >= MIN_GROUPS:
            return []
        sums = [0, *accumulate(rewards)]
        start = max(reversed(range(len(rewards) - 2 * size + 1)), key=lambda first: sums[first + size] - sums[first])
        peak = self.steps[start : start + size]
        between_steps = math.sqrt(fmean((after - before) ** 2 for before, after in pairwise(rewards)) / 2)
        deviation = math.hypot(mean_of(self.steps, "reward/std"), between_steps)
        error = deviation * math.sqrt(2 / num_groups)
        fall = mean_of(peak, "reward/unfiltered") - self.late("reward/unfiltered")
        return peak if fall > max(FALL_IN_ERRORS * error, FALL_IN_DEVIATIONS * deviation) else []

    def reward_rose_since(self, step: int) -> bool:
        num_before = sum(line["step"] <= step for line in self.steps)
        before = self.steps[: max(num_before, self.window)][-self.window :]
        return reward_rose(before, self.steps[-self.window :])

    @property
    def is_stalled(self) -> bool:
        """The run has rewards, and they are not rising."""
        since = self.steps[len(self.steps) // 2 - 1]["step"] if len(self.steps) >= LONG_RUN else 0
        return math.isfinite(self.late("reward/std")) and not self.reward_rose_since(since)

    def evaluated(self, metric: str) -> dict[str, Lines]:
        """For each evaluation environment that has the metric, the evaluations that give it whole in today's setup."""
        keys = {key for line in self.evaluations[-1:] for key in line if key.split("/")[::2] == ["eval", metric]}
        found = {
            key: [line for line in self.evaluations if values_of([line], key) and not num_missing(line, key)]
            for key in sorted(keys)
        }
        return {
            key: since_last_change(lines, setup_key(key))
            for key, lines in found.items()
            if key.count("/") == 2 and lines
        }
