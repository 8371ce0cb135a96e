"""A rollout as a record of Arrow, the same in `rollouts/` and in a saved buffer."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.buffer.groups import Rollout
from shared.errors import InputError

ROLLOUT_FIELDS = {
    "reward": pa.float64(),
    "reward_parts": pa.large_list(pa.struct({"name": pa.string(), "value": pa.float64()})),
    "advantage": pa.float64(),
    "is_masked": pa.bool_(),
    "finish_reason": pa.string(),
    "num_turns": pa.int64(),
    "failure": pa.large_string(),
    "prompt": pa.large_string(),
    "completion": pa.large_string(),
    "prompt_ids": pa.large_list(pa.int32()),
    "completion_ids": pa.large_list(pa.int32()),
    "logprobs": pa.large_list(pa.float32()),
    "loss_mask": pa.large_list(pa.bool_()),
}
_ARRAYS = {"prompt_ids": np.int32, "completion_ids": np.int32, "logprobs": np.float32, "loss_mask": np.bool_}


def to_record(rollout: Rollout) -> dict[str, Any]:
    parts = [{"name": name, "value": value} for name, value in rollout.reward_parts.items()]
    return {name: getattr(rollout, name) for name in ROLLOUT_FIELDS} | {"reward_parts": parts}


def from_record(record: dict[str, Any]) -> Rollout:
    fields: dict[str, Any] = {
        name: np.array(value, _ARRAYS[name]) if name in _ARRAYS and value is not None else value
        for name, value in record.items()
    }
    fields["reward_parts"] = {part["name"]: part["value"] for part in record["reward_parts"]}
    return Rollout(**fields)


def read_rollouts(path: Path) -> list[dict[str, Any]]:
    """A step's rows, with the `length` that was sampled in place of the arrays."""
    try:
        table = pq.read_table(path, columns=[name for name in pq.read_schema(path).names if name != "logprobs"])
        sizes, masks = table["completion_ids"].combine_chunks().value_lengths(), table["loss_mask"].to_pylist()
    except (OSError, KeyError, pa.ArrowException) as error:
        raise InputError(f"cannot read the rollouts in {path}: {error}") from None
    rows = table.select([name for name in table.column_names if name not in _ARRAYS]).to_pylist()
    return [
        row | {"length": sum(mask) if mask else size or 0}
        for row, size, mask in zip(rows, sizes.to_pylist(), masks, strict=True)
    ]
