"""Reading what earlier releases stored. Files are never rewritten: each is brought up to date as it is read.

Format 1 had sizes and no checksums in its manifest, and a rollout was one prompt and one completion.
Format 2 kept those columns beside `sequences`, and they are not read.
"""

from typing import Any

import pyarrow as pa

FORMAT = 3


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["format"] == 1:
        return manifest | {"checksums": {}, "config": None}
    return manifest


def upgrade_rollout(record: dict[str, Any]) -> dict[str, Any]:
    """A rollout of a saved buffer."""
    if "sequences" in record:
        return record
    start = len(record["prompt_ids"])
    sampled = [index for index, is_sampled in enumerate(record["loss_mask"] or []) if is_sampled]
    sampled = sampled or list(range(len(record["completion_ids"])))
    sequence = {
        "token_ids": record["prompt_ids"] + record["completion_ids"],
        "positions": [start + index for index in sampled],
        "logprobs": [record["logprobs"][index] for index in sampled],
    }
    return record | {"kind": "tokens", "sequences": [sequence], "arrays": [], "attachments": [], "metrics": []}


def upgrade_step(file: Any, summaries: pa.Table) -> pa.Table:
    """`summaries` has the columns of today's summary that this `ParquetFile` of `rollouts/` holds."""
    if b"format" in (file.schema_arrow.metadata or {}):
        return summaries
    tokens = file.read(["completion_ids", "loss_mask"])
    sizes, masks = (
        tokens["completion_ids"].combine_chunks().value_lengths().to_pylist(),
        tokens["loss_mask"].to_pylist(),
    )
    lengths = [sum(mask) if mask else size for size, mask in zip(sizes, masks, strict=True)]
    return summaries.append_column("length", pa.array(lengths, pa.int64())).append_column(
        "metrics", pa.nulls(len(lengths))
    )
