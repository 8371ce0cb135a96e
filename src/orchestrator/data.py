"""Reading an environment's problems."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator import saved_buffer
from orchestrator.decks import Deck
from shared.config import EnvConfig
from shared.errors import InputError

Row = dict[str, Any]


@dataclass(frozen=True)
class Problems:
    """Rows as JSON text, so that each value keeps the type that it had in the file."""

    rows: pa.ChunkedArray
    fingerprint: str
    statistics: pa.Table | None = None  # from a saved buffer

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, problem_id: int) -> Row:
        row: Row = json.loads(self.rows[problem_id].as_py())
        return row

    def __iter__(self) -> Iterator[Row]:
        return (json.loads(text) for chunk in self.rows.chunks for text in chunk.to_pylist())

    def new_deck(self, env: str, seed: int) -> Deck:
        deck = Deck.new(len(self), env, seed)
        if self.statistics:
            deck.num_groups, deck.mean_reward = (column.to_numpy().copy() for column in self.statistics.columns)
        return deck


def read_problems(env: EnvConfig) -> Problems:
    path = Path(env.data)
    statistics = None
    if (path / "state.json").exists():
        table = _saved_buffer_rows(path, env.name)
        rows: Iterator[Row] = (json.loads(text.as_py()) for text in table["problem"])
        statistics = table.select(["num_groups", "mean_reward"])
    elif path.is_file():
        rows = _json_lines(path)
    elif path.is_dir() or not path.is_absolute():
        rows = _hub_rows(env)
    else:
        raise InputError(f"env {env.name}: its data, {path}, does not exist")
    digest, chunks = hashlib.sha256(), []
    while texts := [json.dumps(row, default=str) for row in islice(rows, 10_000)]:
        digest.update("".join(texts).encode())
        chunks.append(pa.array(texts, pa.large_string()))
    if not chunks:
        raise InputError(f"{path} holds no problems")
    return Problems(pa.chunked_array(chunks), digest.hexdigest(), statistics)


def _json_lines(path: Path) -> Iterator[Row]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    row = json.loads(line)
                except json.JSONDecodeError as error:
                    raise InputError(f"{path}, line {number}: not valid JSON: {error.msg}") from None
                if not isinstance(row, dict):
                    raise InputError(f'{path}, line {number}: should be an object, such as {{"prompt": "..."}}')
                yield row
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def _hub_rows(env: EnvConfig) -> Iterator[Row]:
    """Also for a folder that is laid out like a dataset's repository."""
    try:
        yield from datasets.load_dataset(env.data, env.subset, split=env.split)
    except Exception as error:
        raise InputError(f"env {env.name}: {env.data} is no file, and does not load as a dataset: {error}") from None


def _saved_buffer_rows(path: Path, env: str) -> pa.Table:
    """The problems of the environment with this name, or of the only one."""
    table = datasets.load_from_disk(str(path)).with_format("arrow")[:]
    if not set(saved_buffer.SCHEMA.names) <= set(table.column_names):
        raise InputError(f"{path} is a dataset, but no saved buffer")
    names = table["env"].unique().to_pylist()
    if len(names) > 1 and env not in names:
        raise InputError(f"env {env}: {path} holds the environments {names}. Name this one after one of them.")
    return table.filter(pc.equal(table["env"], env)) if len(names) > 1 else table
