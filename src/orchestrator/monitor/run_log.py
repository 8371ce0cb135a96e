"""Writing `metrics.jsonl` and `rollouts/`, in order and off the event loop."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.buffer.buffer import Buffer
from orchestrator.buffer.groups import Group, Rollout, State
from orchestrator.rollouts.records import ROLLOUT_FIELDS, to_record
from shared.config import Config
from shared.errors import TandemError
from shared.runtime.files import publishing
from shared.runtime.layout import RunFolder
from shared.runtime.teardown import Teardown

Listener = Callable[[int, dict[str, float]], None]  # hears of each step and evaluation

_SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "env": pa.string(),
        "problem_id": pa.int64(),
        "group_id": pa.int64(),
        "epoch": pa.int64(),
        "draw": pa.int64(),
        "pool": pa.string(),
        "outcome": pa.string(),
        "reason": pa.large_string(),
        "version": pa.int64(),
        "server": pa.string(),
        **dict.fromkeys(("server_clock", "generate_seconds", "score_seconds"), pa.float64()),
        **ROLLOUT_FIELDS,
    }
)


class RunLog:
    def __init__(self, config: Config, buffer: Buffer, teardown: Teardown) -> None:
        self.listeners: list[Listener] = []
        self._config, self._buffer, self._teardown = config, buffer, teardown
        self._run = RunFolder(config.output_dir)
        self._last_write: asyncio.Task[None] | None = None

    def write_step(self, step: int, groups: list[Group], metrics: dict[str, float]) -> None:
        # The settings that an audit holds this step to go into the file's metadata.
        rules = {"max_staleness": self._config.buffer.max_staleness, "first_draw": self._buffer.contents.first_draw}

        def write() -> None:
            schema = _SCHEMA.with_metadata({name: str(value) for name, value in rules.items()})
            table = pa.Table.from_pylist([row for group in groups for row in _rows(step, group)], schema)
            with publishing(self._run.rollouts_at(step)) as partial:
                pq.write_table(table, partial, use_dictionary=False, compression="zstd")  # a third of the time
            self._append(step, metrics)

        self._queue(write)
        self._announce(step, metrics)

    def write_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        self._queue(lambda: self._append(step, metrics))
        self._announce(step, metrics)

    async def flush(self) -> None:
        """Returns once all that was written so far is on disk, and raises if any of it is not."""
        if self._last_write:
            await asyncio.shield(self._last_write)

    def _announce(self, step: int, metrics: dict[str, float]) -> None:
        for listener in self.listeners:
            listener(step, metrics)

    def _queue(self, write: Callable[[], None]) -> None:
        async def after(earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await earlier
            try:
                await asyncio.to_thread(write)
            except OSError as error:
                raise TandemError(f"cannot write the metrics and rollouts in {self._run.root}: {error}") from None

        self._last_write = self._teardown.spawn(after(self._last_write))

    def _append(self, step: int, metrics: dict[str, float]) -> None:
        with self._run.metrics.open("ab") as file:
            file.write(msgspec.json.encode({"step": step, **metrics}) + b"\n")  # NaN becomes null
            file.flush()
            os.fsync(file.fileno())


def _rows(step: int, group: Group) -> list[dict[str, Any]]:
    """A group that ended with no rollouts still gets one row, to account for its draw."""
    common = {
        "step": step,
        "env": group.draw.env,
        "problem_id": group.draw.problem_id,
        "group_id": group.id,
        "epoch": group.draw.epoch,
        "draw": group.draw.number,
        "pool": group.draw.pool,
        "outcome": group.state.value,
        "reason": group.reason,
        "version": group.version,
    } | (asdict(group.timing) if group.timing else {})
    return [common | to_record(rollout) | _own_outcome(rollout, group) for rollout in group.rollouts] or [common]


def _own_outcome(rollout: Rollout, group: Group) -> dict[str, str]:
    if rollout.failure:
        return {"outcome": "failed", "reason": rollout.failure}
    if rollout.is_masked and group.state is State.TRAINED:
        return {"outcome": "filtered", "reason": "it is truncated"}
    return {}
