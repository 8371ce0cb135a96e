"""Before a model loads: refusing the data if any row could not be generated from or scored."""

import time
from collections.abc import Iterator
from itertools import islice

from rich.console import Console
from rich.progress import Progress

from orchestrator.data.columns import BadRow, Row
from orchestrator.data.problems import Problems
from orchestrator.envs.episodes import EpisodeRunner
from orchestrator.envs.rewards import Reward
from shared.errors import InputError
from shared.runtime.logs import log

BATCH = 1000
SECONDS_BETWEEN_LINES = 2


def check_rows(problems: Problems, runner: EpisodeRunner, rewards: list[Reward]) -> None:
    data, seq_len = runner.config.data, runner.chat.tokenizer.model.seq_len
    too_long = []
    for batch in _batches(problems, runner.config.name):
        texts = {}
        for number, row in batch:
            try:
                if text := _prompt_to_measure(row, runner, seq_len):
                    texts[number] = text
                runner.check(row)
                for reward in rewards:
                    reward.check(row)
            except Exception as error:  # a template may raise anything
                said = error if isinstance(error, BadRow) else f"cannot be made into a prompt: {error}"
                raise InputError(f"{data}: row {number} {said}") from None
        for number, ids in zip(texts, runner.chat.encode(list(texts.values())) if texts else [], strict=True):
            if len(ids) >= seq_len:
                too_long.append(f"row {number} ({len(ids)} tokens)")
    if too_long:
        raise InputError(
            f"{data}: model.seq_len = {seq_len} leaves no room for a reply to {len(too_long)} "
            f"of the prompts: {', '.join(too_long[:10])}. Raise model.seq_len or remove them."
        )


def _prompt_to_measure(row: Row, runner: EpisodeRunner, seq_len: int) -> str | None:
    """None if it is sure to fit: a token has at least one byte, so a short prompt is neither rendered nor tokenized."""
    if not (prompt := runner.prompt_of(row)):
        return None
    conversation = runner.opening(row, prompt)
    for message in conversation.messages:
        message["content"].encode()  # half of a surrogate pair raises
    is_plain = not (conversation.tools or any(len(message) > 2 for message in conversation.messages))
    return None if runner.chat.check(conversation) < seq_len and is_plain else runner.chat.render(conversation)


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
