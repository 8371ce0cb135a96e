"""The buffer on disk: one Hugging Face dataset with a row for each problem. See docs/checkpoint-format.md."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.buffer.buffer import BufferState
from orchestrator.buffer.groups import Draw, Group, State
from orchestrator.buffer.sampler import POOLS, ProblemSampler
from orchestrator.checkpoint.large_tables import as_python, binary_array, read_table, with_field, write_table
from orchestrator.migrations import FORMAT, upgrade_problems, upgrade_rollout
from orchestrator.rollouts.records import BUFFERED_FIELDS, elide_repeats, from_record, restore_repeats, to_record
from shared.runtime.spool import Bytes, Spool

_GROUP = pa.struct(
    {
        "group_id": pa.int64(),
        "draw": pa.int64(),
        "epoch": pa.int64(),
        "is_repeat": pa.bool_(),
        "pool": pa.string(),
        "state": pa.string(),
        "version": pa.int64(),
        "reason": pa.large_string(),
        "rollouts": pa.large_list(pa.struct(BUFFERED_FIELDS)),
    }
)
SCHEMA = pa.schema(
    {
        "env": pa.large_string(),
        "problem_id": pa.int64(),
        "problem": pa.large_string(),  # the row of the data as JSON, which keeps 7 and "007" apart
        "position": pa.int64(),
        "num_groups": pa.int64(),
        "mean_reward": pa.float64(),
        "pool": pa.string(),
        "ticket": pa.int64(),
        "num_equal": pa.int8(),
        "groups": pa.large_list(_GROUP),
    }
)
_COUNTERS = ("step", "next_group", "next_draw", "first_draw", "env_credit")
_STATISTICS = ("num_groups", "mean_reward", "ticket", "num_equal")
_SAMPLER_SCALARS = ("epoch", "cursor", "pool_credit")
_FILES = "data-*.arrow"  # the library leaves others there when a user filters the dataset
_LARGE = ("arrays", "attachments")  # the fields of a rollout whose `data` never is in memory all at once
_GROUPS_IN_A_PART = 32  # Arrow has a copy of each one's tokens while the part is written


def save(contents: BufferState, problems: dict[str, pa.ChunkedArray], path: Path, scratch: Path | None = None) -> None:
    """Built from whole arrays, so that a thread running this hardly ever holds the interpreter."""
    spool = Spool(scratch)
    groups = sorted([*contents.pending.values(), *contents.dropped], key=lambda group: group.draw.problem_id)
    parts = (
        part
        for env, sampler in contents.samplers.items()
        for part in _parts(env, problems[env], sampler, [group for group in groups if group.draw.env == env], spool)
    )
    scalars = {name: getattr(contents, name) for name in _COUNTERS} | {
        "format": FORMAT,
        "repeats": [asdict(draw) for draw in contents.repeats],
        "decks": {
            env: {name: getattr(sampler, name) for name in _SAMPLER_SCALARS}
            for env, sampler in contents.samplers.items()
        },
    }
    info = datasets.DatasetInfo(description=json.dumps(scalars), features=datasets.Features.from_arrow_schema(SCHEMA))
    # The library would copy the rows in memory as it writes them, so it writes only the files around them.
    empty = datasets.Dataset(SCHEMA.empty_table(), info, fingerprint=uuid.uuid4().hex)
    empty.save_to_disk(str(path), num_shards=1)
    [file] = path.glob(_FILES)
    write_table(parts, SCHEMA.with_metadata(info.features.arrow_schema.metadata), file)


def load(path: Path, scratch: Path | None = None) -> BufferState:
    """Large values are spooled in `scratch`, so the checkpoint may be deleted afterwards."""
    scalars = json.loads(datasets.DatasetInfo.from_directory(str(path)).description)
    whole, spool = upgrade_problems(read_table(sorted(path.glob(_FILES)))), Spool(scratch)
    table = whole.drop_columns(["problem", "groups"])
    samplers, groups = {}, []
    for env, sampler_scalars in scalars["decks"].items():
        own = table.filter(pc.equal(table["env"], env))
        order = np.empty(len(own), np.int64)
        order[own["position"].to_numpy()] = own["problem_id"].to_numpy()
        statistics = {name: own[name].to_numpy().copy() for name in _STATISTICS}
        pool = pc.index_in(own["pool"], pa.array(POOLS)).to_numpy().astype(np.int8)
        samplers[env] = ProblemSampler(order, pool=pool, **statistics, **sampler_scalars)
    for row in np.flatnonzero(pc.list_value_length(whole["groups"])):
        env, problem_id = whole["env"][row].as_py(), whole["problem_id"][row].as_py()
        groups += [_group(env, problem_id, record) for record in as_python(whole["groups"][row].values, spool)]
    groups.sort(key=lambda group: group.id)
    return BufferState(
        samplers,
        **{name: scalars[name] for name in _COUNTERS},
        repeats=[Draw(**draw) for draw in scalars["repeats"]],
        pending={group.id: group for group in groups if group.state in (State.WAITING, State.READY)},
        dropped=[group for group in groups if group.state not in (State.WAITING, State.READY)],
    )


def _parts(
    env: str, problems: pa.ChunkedArray, sampler: ProblemSampler, groups: list[Group], spool: Spool
) -> Iterator[pa.Table]:
    """An environment's rows, with a few of its groups at a time. `groups` are in the order of their problems."""
    ids = np.arange(len(sampler.order))
    positions = np.empty_like(ids)
    positions[sampler.order] = ids
    columns = [
        pa.repeat(pa.scalar(env, pa.large_string()), len(ids)),
        ids,
        problems,
        positions,
        sampler.num_groups,
        pa.array(sampler.mean_reward, from_pandas=True),
        pa.array(POOLS).take(sampler.pool),
        sampler.ticket,
        sampler.num_equal,
    ]
    last = SCHEMA.get_field_index("groups")
    table = pa.table(columns, schema=SCHEMA.remove(last))
    problem_ids = [group.draw.problem_id for group in groups]
    offsets = np.searchsorted(problem_ids, np.arange(len(ids) + 1))
    for start, end in pairwise(sorted({0, *problem_ids[::_GROUPS_IN_A_PART], len(ids)})):
        own = _groups_column(groups[offsets[start] : offsets[end]], offsets[start : end + 1] - offsets[start], spool)
        yield table[start:end].append_column(SCHEMA.field(last), own)


def _groups_column(groups: list[Group], offsets: Any, spool: Spool) -> pa.Array:
    """The column is built without its large values, which then join it from the spool."""
    large: dict[str, list[Bytes | None]] = {field: [] for field in _LARGE}
    arrays = [pa.array([], _GROUP)]
    for record in map(_record, groups):
        for field, values in large.items():
            values += [each.pop("data") for rollout in record["rollouts"] for each in rollout[field]]
        time.sleep(1e-4)  # Arrow lets go of the interpreter too briefly for the event loop's thread to take it
        arrays.append(pa.array([record], _GROUP))
    column = pa.LargeListArray.from_arrays(offsets, pa.concat_arrays(arrays))
    for field, values in large.items():
        column = with_field(column, ("rollouts", field, "data"), binary_array(values, spool))
    return column


def _record(group: Group) -> dict[str, Any]:
    return {
        "group_id": group.id,
        "draw": group.draw.number,
        "epoch": group.draw.epoch,
        "is_repeat": group.draw.is_repeat,
        "pool": group.draw.pool,
        "state": group.state.value,
        "version": group.version,
        "reason": group.reason,
        "rollouts": elide_repeats(list(map(to_record, group.rollouts))),
    }


def _group(env: str, problem_id: int, record: dict[str, Any]) -> Group:
    rollouts = tuple(map(from_record, restore_repeats([upgrade_rollout(each) for each in record["rollouts"]])))
    draw = Draw(record["draw"], env, problem_id, record["epoch"], record["is_repeat"], record["pool"])
    return Group(record["group_id"], draw, State(record["state"]), record["version"], rollouts, record["reason"])
