"""A step's file in `rollouts/`, with a row for each rollout that ended in that step."""

import base64
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.buffer.groups import Group, State
from orchestrator.migrations import FORMAT, upgrade_step
from orchestrator.rollouts.records import ROLLOUT_FIELDS, SUMMARY_FIELDS, arrays_of, to_record
from orchestrator.rollouts.rollout import CALLS, PER_TOKEN, PROMPT_IMAGE, Rollout
from orchestrator.rollouts.turns import SPANS, turns_of
from shared.errors import InputError
from shared.runtime.files import publishing

_GROUP_FIELDS = {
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
}
EVALUATION_FIELDS = {
    **{name: _GROUP_FIELDS[name] for name in ("step", "env", "problem_id", "group_id", "outcome", "reason")},
    "answer": pa.large_string(),
}
READABLE_COLUMNS = [*_GROUP_FIELDS, *EVALUATION_FIELDS, *SUMMARY_FIELDS, "attachments"]  # all but the payload


@dataclass(frozen=True)
class Turn:
    """One message. Those that the model sampled are the ones that were trained."""

    role: str
    text: str
    is_sampled: bool


Conversations = list[tuple[str, list[Turn]]]


def _conversations_of(calls: list[dict[str, Any]]) -> Conversations:
    """An agent's calls, by title. A call that extends the one before it goes on in the same conversation."""
    conversations: Conversations = []
    for number, call in enumerate(calls, 1):
        if call["after"] != number - 1:
            origin = f"going on from reply {call['after']}" if call["after"] else "in a new conversation"
            conversations.append((f"From reply {number}, {origin}", []))
        *given, reply = call["messages"]
        conversations[-1][1].extend([*(_turn(each, False) for each in given), _turn(reply, True)])
    return conversations


def _turn(message: dict[str, Any], is_sampled: bool) -> Turn:
    calls = [call["function"] for call in message.get("tool_calls", [])]
    lines = [f"-> {call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
    return Turn(message["role"], "\n".join(filter(None, [message["content"], *lines])), is_sampled)


def write_rollouts(path: Path, step: int, groups: list[Group], *, max_staleness: int, first_draw: int) -> None:
    """The two settings that an audit holds this step to go into the file's metadata."""
    rows = [row for group in groups for row in _rows(step, group)]
    write_rows(path, rows, _GROUP_FIELDS | ROLLOUT_FIELDS, max_staleness=max_staleness, first_draw=first_draw)


def write_rows(path: Path, rows: list[dict[str, Any]], fields: dict[str, pa.DataType], **metadata: int) -> None:
    schema = pa.schema(fields, {name: str(value) for name, value in ({"format": FORMAT} | metadata).items()})
    table = pa.Table.from_pylist(rows, schema)
    # Each option saves time. The default batch has only 1,024 values, which is one rollout's tokens or fewer.
    options = {"use_dictionary": False, "compression": "zstd", "write_batch_size": 1 << 16}
    to_filter_by = [name for name, kind in fields.items() if pa.types.is_primitive(kind) or kind == pa.string()]
    with publishing(path) as partial:
        pq.write_table(table, partial, write_statistics=to_filter_by, **options)


def read_columns(path: Path, names: list[str]) -> pa.Table:
    """Those of these columns that a step's or an evaluation's file has, in any format."""
    try:
        with pq.ParquetFile(path) as file:
            return upgrade_step(file, names)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise InputError(f"cannot read the rollouts in {path}: {error}") from None


def read_rollouts(path: Path) -> list[dict[str, Any]]:
    """A step's rows, without their payloads but with `conversations` and base64 `prompt_images`."""
    return as_rows(read_columns(path, READABLE_COLUMNS))


def as_rows(table: pa.Table) -> list[dict[str, Any]]:
    """As `read_rollouts` gives them."""
    rows: list[dict[str, Any]] = table.to_pylist()
    conversations = conversations_in(table)
    for place, row in enumerate(rows):
        row["conversations"] = conversations.get(place, [])
        images = [each["data"] for each in row.pop("attachments", None) or () if each["name"].startswith(PROMPT_IMAGE)]
        row["prompt_images"] = [base64.b64encode(each).decode() for each in images]
    return rows


def conversations_in(table: pa.Table) -> dict[int, Conversations]:
    """By row, for the rows that are an agent's."""
    if "attachments" not in table.column_names or table["attachments"].null_count == len(table):
        return {}
    lists = table["attachments"].combine_chunks()
    if not len(attachments := lists.flatten()):
        return {}
    is_calls = pc.equal(attachments.field("name"), CALLS)
    places, calls = (
        each.filter(is_calls).to_pylist() for each in (lists.value_parent_indices(), attachments.field("data"))
    )
    return {place: _conversations_of(json.loads(each)) for place, each in zip(places, calls, strict=True)}


def read_turns(path: Path) -> list[list[tuple[float, float | None]]]:
    """For each row, the reward and the mean advantage of each of its turns, if it has several."""

    def of_row(row: dict[str, Any]) -> list[tuple[float, float | None]]:
        arrays = arrays_of(row["arrays"] or [])
        turns = turns_of(arrays, 0, row["reward"] or 0, has_failed=bool(row["failure"])) if SPANS in arrays else []
        own = arrays.get(PER_TOKEN)
        return [(turn.reward, None if own is None else float(own[turn.start : turn.end].mean())) for turn in turns]

    with pq.ParquetFile(path) as file:
        if "arrays" not in file.schema_arrow.names:
            return [[] for _ in range(file.metadata.num_rows)]
        return list(map(of_row, file.read(["arrays", "reward", "failure"]).to_pylist()))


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
    rows = [common | to_record(each, each.payload.for_log()) | _own_outcome(each, group) for each in group.rollouts]
    return rows or [common]


def _own_outcome(rollout: Rollout, group: Group) -> dict[str, str]:
    if rollout.failure and rollout.reward is None:
        return {"outcome": "failed", "reason": rollout.failure}
    if rollout.is_masked and group.state is State.TRAINED:
        return {"outcome": "filtered", "reason": _why_masked(rollout)}
    return {}


def _why_masked(rollout: Rollout) -> str:
    if rollout.role and rollout.advantage is None:
        return "no other episode has its role, to compare it with" if rollout.size else "the model had no turn"
    return "it is truncated"
