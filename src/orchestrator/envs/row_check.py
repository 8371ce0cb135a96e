"""Before any rollout: refusing the data if any row could not be generated from or scored."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

from orchestrator.data.columns import BadRow, Row
from orchestrator.data.problems import Problems
from shared.config import EnvConfig
from shared.errors import InputError
from shared.runtime.logs import log

T = TypeVar("T")

BATCH = 1000
SECONDS_BETWEEN_LINES = 2


def checked_batches(problems: Problems, env: EnvConfig, check: Callable[[Row], T]) -> Iterator[dict[int, T]]:
    """What `check` gives for each row, by the row's number. If it raises, the InputError names the row."""
    for batch in _batches(problems, env.name):
        results = {}
        for number, row in batch:
            try:
                results[number] = check(row)
            except Exception as error:  # a template may raise anything
                said = error if isinstance(error, BadRow) else f"cannot be made into a prompt: {error}"
                raise InputError(f"{env.data}: row {number} {said}") from None
        yield results


def refuse_too_long(env: EnvConfig, lengths: dict[int, int], fault: str) -> None:
    """`lengths` has the tokens of each such row, by its number."""
    if lengths:
        rows = ", ".join(f"row {number} ({length} tokens)" for number, length in islice(lengths.items(), 10))
        raise InputError(f"{env.data}: {fault}: {rows}. Raise model.seq_len or remove them.")


def _batches(problems: Problems, env: str) -> Iterator[list[tuple[int, Row]]]:
    """With a progress bar in a terminal, and a line now and then anywhere else."""
    console, rows, last_line = Console(stderr=True), enumerate(problems, 1), time.monotonic()
    has_bar = console.is_interactive and len(problems) > 10 * BATCH
    with Progress(console=console, transient=True, disable=not has_bar, redirect_stdout=False) as bar:
        task = bar.add_task(f"Checking {env}", total=len(problems))
        while batch := list(islice(rows, BATCH)):
            yield batch
            bar.advance(task, len(batch))
            if not has_bar and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                log.info(f"env {env}: checked {batch[-1][0]:,} of {len(problems):,} rows")
                last_line = time.monotonic()
