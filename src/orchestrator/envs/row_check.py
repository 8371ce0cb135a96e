"""Before any rollout: refusing the data if any row could not be generated from or scored."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

from orchestrator.data.columns import BadRow, Row
from orchestrator.data.files import parse_json
from orchestrator.data.problems import Problems
from shared.config import EnvConfig
from shared.errors import InputError
from shared.runtime.logs import log

T = TypeVar("T")
U = TypeVar("U")
RowFilter = Callable[[pa.Array], NDArray[np.bool_]]

BATCH_ROWS = 1000
BATCH_CHARACTERS = 500_000  # a tokenizer needs some hundred bytes for each token of a batch
SECONDS_BETWEEN_LINES, SECONDS_BETWEEN_UPDATES = 2, 0.1


def checked_batches(
    problems: Problems, env: EnvConfig, check: Callable[[Row], T | None], passes_unread: RowFilter | None = None
) -> Iterator[dict[int, T]]:
    """What `check` gives for each row, by its number, but for None. If it raises, the InputError names the row.

    `passes_unread` tells from some rows' JSON which of them would give None.
    """
    results: dict[int, T] = {}
    num_characters = 0
    for number, row in _rows_to_check(problems, f"env {env.name}: checked", passes_unread):
        try:
            result = check(row)
        except Exception as error:  # a template may raise anything
            said = error if isinstance(error, BadRow) else f"cannot be made into a prompt: {error}"
            raise InputError(f"{env.data}: row {number} {said}") from None
        if result is None:
            continue
        results[number] = result
        num_characters += len(result) if isinstance(result, str) else 0
        if len(results) == BATCH_ROWS or num_characters > BATCH_CHARACTERS:
            yield results
            results, num_characters = {}, 0
    yield results


def _rows_to_check(problems: Problems, title: str, passes_unread: RowFilter | None) -> Iterator[tuple[int, Row]]:
    num_before = 0
    with _progress(len(problems), title) as show:
        for chunk in filter(len, problems.rows.chunks):
            places = np.flatnonzero(~passes_unread(chunk)) if passes_unread else np.arange(len(chunk))
            for number, text in zip((places + num_before + 1).tolist(), chunk.take(places).to_pylist(), strict=True):
                yield number, parse_json(text)
                show(number)
            show(num_before := num_before + len(chunk))


def check_every_row(problems: Problems, env: EnvConfig, check: Callable[[Row], None]) -> None:
    for _ in checked_batches(problems, env, check):
        pass


def map_beside(function: Callable[[T], U], batches: Iterable[T]) -> list[U]:
    """On a thread, while the next batch is made. That pays for a tokenizer, which lets go of the interpreter."""
    results: list[Future[U]] = []
    with ThreadPoolExecutor(1) as thread:
        for batch in batches:
            if results:
                results[-1].result()  # so that only two batches are in memory
            results.append(thread.submit(function, batch))
    return [each.result() for each in results]


def refuse_too_long(env: EnvConfig, lengths: dict[int, int], fault: str) -> None:
    """`lengths` has the tokens of each such row, by its number."""
    if lengths:
        rows = ", ".join(f"row {number} ({length} tokens)" for number, length in islice(lengths.items(), 10))
        raise InputError(f"{env.data}: {fault}: {rows}. Raise model.seq_len or remove them.")


def with_progress(rows: Iterable[T], total: int, title: str) -> Iterator[T]:
    with _progress(total, title) as show:
        for number, row in enumerate(rows, 1):
            yield row
            show(number)


@contextmanager
def _progress(total: int, title: str) -> Iterator[Callable[[int], None]]:
    """Once it takes a while, a progress bar in a terminal, and a line now and then anywhere else."""
    console, due = Console(stderr=True), time.monotonic() + SECONDS_BETWEEN_LINES
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total)

    def show(number: int) -> None:
        nonlocal due
        if time.monotonic() <= due:
            return
        if console.is_interactive:
            bar.update(task, completed=number)
            if not bar.live.is_started:
                shown.enter_context(bar)
        else:
            log.info(f"{title} {number:,} of {total:,} rows")
        due = time.monotonic() + (SECONDS_BETWEEN_UPDATES if console.is_interactive else SECONDS_BETWEEN_LINES)

    with ExitStack() as shown:
        yield show
