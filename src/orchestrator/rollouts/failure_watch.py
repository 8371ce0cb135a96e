"""Stopping a run whose groups keep failing, or keep being filtered."""

import re
from collections import Counter, deque

from orchestrator.buffer.buffer import ALL_EQUAL, ALL_TRUNCATED, Buffer
from orchestrator.buffer.groups import Group, State
from orchestrator.servers.engine import BAD_REPLY
from orchestrator.servers.fleet import TIMED_OUT
from shared.config import Config
from shared.errors import TandemError
from shared.runtime.logs import log

FIRST_GROUPS = 16  # if these all fail for one reason, so will the rest
WINDOW, MAX_BAD_SHARE = 256, 0.1  # of the last rollouts, those that a server may send with bad log-probabilities
_ADVICE = {
    f"{State.FILTERED}: {ALL_EQUAL}": "Try the environment's `reward` with `tandem check`. If it is right, the "
    "problems are too hard or too easy for this model, or sampling.max_tokens is too low.",
    f"{State.FILTERED}: {ALL_TRUNCATED}": "Raise sampling.max_tokens, or turn advantage.mask_truncated off.",
}


class FailureWatch:
    """Sees each group as it ends, and raises TandemError once going on is of no use."""

    def __init__(self, config: Config, buffer: Buffer) -> None:
        self._config, self._buffer = config, buffer
        self._drops_in_a_row: Counter[str] = Counter()
        self._first_failures: list[str] = []
        self._were_bad: deque[bool] = deque(maxlen=WINDOW)

    def note(self, group: Group) -> None:
        self._watch_drops(group)
        self._watch_first_groups(group)
        self._watch_replies(group)

    def _watch_replies(self, group: Group) -> None:
        """Groups that lose only some rollouts still train, so the count of drops would never stop the run."""
        self._were_bad.extend(rollout.failure == BAD_REPLY for rollout in group.rollouts)
        if len(self._were_bad) == WINDOW and (count := sum(self._were_bad)) > MAX_BAD_SHARE * WINDOW:
            raise TandemError(f"{BAD_REPLY} for {count} of the last {WINDOW} rollouts")

    def _watch_first_groups(self, group: Group) -> None:
        """By their numbers, and not by who ends first: a failure can be much quicker than a success."""
        is_late = str(group.reason).startswith(TIMED_OUT)  # that depends on the load, so later groups may be in time
        if group.id < FIRST_GROUPS and group.state is State.FAILED and not is_late:
            self._first_failures.append(str(group.reason))
        if len(self._first_failures) < FIRST_GROUPS or self._config.buffer.first_changed("max_consecutive_drops"):
            return
        kinds = {re.split(r": |[\d'\"\[{]", reason)[0] for reason in self._first_failures}  # without the values
        if len(kinds) == 1:
            counts = "".join(
                f"\n  {count} failed: {why}" for why, count in Counter(self._first_failures).most_common(5)
            )
            raise TandemError(
                f"the first {FIRST_GROUPS} groups all failed:{counts}\n"
                "`tandem check` tries the rewards without a model. To go on, set buffer.max_consecutive_drops."
            )

    def _watch_drops(self, group: Group) -> None:
        if group.state is State.READY:
            self._drops_in_a_row.clear()
            return
        cause = f"{group.state}: {group.reason}"
        if group.state is State.FAILED and cause not in self._drops_in_a_row and len(self._drops_in_a_row) < 5:
            log.warning(f"Group {group.id} {cause}")
        self._drops_in_a_row[cause] += 1
        is_last_of_the_data = self._buffer.is_finished and self._buffer.step == 0
        if self._drops_in_a_row.total() >= self._config.buffer.max_consecutive_drops or is_last_of_the_data:
            counts = "".join(f"\n  {count} {cause}" for cause, count in self._drops_in_a_row.most_common(10))
            advice = "".join(f"\n{text}" for cause, text in _ADVICE.items() if cause in self._drops_in_a_row)
            total = self._drops_in_a_row.total()
            raise TandemError(f"none of the last {total} groups could be trained:{counts}{advice}")
