"""An environment's problems, from a file, a folder or the hub."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.data.binary import pack_bytes, pack_image
from orchestrator.data.columns import Row
from orchestrator.data.files import BATCH_ROWS, MAX_BYTES, MAX_ROW_BYTES, format_of, parse_json, read_file, too_large
from orchestrator.data.harbor import harbor_rows
from orchestrator.data.hub import has_dataset_card, load_split
from orchestrator.data.prompt_images import ImageFiles
from orchestrator.data.prompts import Prompts
from orchestrator.data.public_rows import public_rows
from orchestrator.data.splits import files_of_split
from shared.config import EnvConfig
from shared.config.env import public_source
from shared.errors import InputError
from shared.runtime.logs import log

Tidy = Callable[[Row], Row]  # it changes only a row that has a null, or a value that JSON lacks
Rows = Iterator[tuple[Row, Row | Tidy]]  # each as it was read, and as it is used or what makes it so

_ROWS_AT_ONCE = 32  # few, since each may have MAX_ROW_BYTES
_BETWEEN_ROWS = "tandemRow7f3a"


@dataclass(frozen=True)
class Problems:
    """An environment's rows. They are kept as JSON text, so that each value has the type that it had in the file."""

    rows: pa.ChunkedArray
    fingerprint: str
    statistics: pa.Table | None = None  # from a saved buffer

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, problem_id: int) -> Row:
        row: Row = parse_json(self.rows[problem_id].as_py())
        return row

    def __iter__(self) -> Iterator[Row]:
        return map(parse_json, chain.from_iterable(chunk.to_pylist() for chunk in self.rows.chunks))


def read_problems(env: EnvConfig, default_split: str = "train") -> Problems:
    path, split, statistics = Path(env.data), env.split or default_split, None
    if (path / "dataset_dict.json").exists():
        if not (path / split).is_dir():
            found = sorted(each.name for each in path.iterdir() if each.is_dir())
            raise InputError(f"env {env.name}: {path} has no split {split!r}. It has {found}: choose with `split`.")
        path /= split
    elif (path.is_file() or (path / "state.json").exists()) and (env.subset or env.split):
        raise InputError(f"env {env.name}: {path} has no subsets or splits, so remove `subset` and `split`")

    prompts = Prompts(env)
    rows: Rows
    if env.has_harbor_tasks:
        rows = iter(harbor_rows(env))
    elif public_source(env.data):
        rows = ((row, row) for row in public_rows(env, split))
    elif path.is_file():
        rows = _file_rows(path, prompts)
    elif (path / "state.json").exists():
        rows, statistics = _saved_rows(path, env.name, prompts)
    elif path.is_dir() and not has_dataset_card(path):
        rows = _folder_rows(path, split, env, prompts)
    elif path.is_dir() or not path.is_absolute():
        rows = _dataset_rows(load_split(env, split), prompts)
    else:
        raise InputError(f"env {env.name}: its data, {path}, does not exist")

    digest, chunks = hashlib.sha256(), []
    texts = chain.from_iterable(_as_json(rows, path, digest))
    while chunk := list(islice(texts, 1000)):
        chunks.append(pa.array(chunk, pa.large_string()))
    if not chunks:
        raise InputError(f"{path} holds no problems")
    return Problems(pa.chunked_array(chunks), digest.hexdigest(), statistics)


def _as_json(rows: Rows, path: Path, digest: Any) -> Iterator[list[str]]:
    """The fingerprint is of the rows as they were read, so that no change to the tidying can refuse a resume."""
    size = num_before = 0
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        as_read = [row for row, _ in batch]
        try:
            texts, is_json = _dump_each(as_read), True
        except TypeError:
            texts, is_json = _dump_each(as_read, default=str), False
        digest.update("".join(texts).encode())
        for index, (row, used) in enumerate(batch):
            if used is row or (callable(used) and is_json and "null" not in texts[index]):
                continue
            try:
                texts[index] = json.dumps(used(row) if callable(used) else used, default=_with_json_form)
            except (OSError, ValueError) as error:
                number = num_before + index + 1
                raise InputError(f"row {number}: an image of the data cannot be read: {error}") from None
        sizes = list(map(len, texts))
        if max(sizes) > MAX_ROW_BYTES:
            raise too_large(f"{path}: row {num_before + sizes.index(max(sizes)) + 1}", MAX_ROW_BYTES)
        size, num_before = size + sum(sizes), num_before + len(batch)
        if size > MAX_BYTES:
            raise too_large(path, MAX_BYTES)
        yield texts


def _dump_each(rows: list[Row], default: Callable[[Any], Any] | None = None) -> list[str]:
    """What `json.dumps` gives for each. Half of a call's time goes to setting it up, so one call does them all."""
    spaced: list[Any] = [_BETWEEN_ROWS] * (2 * len(rows) - 1)
    spaced[::2] = rows
    texts = json.dumps(spaced, default=default, check_circular=False)[1:-1].split(f', "{_BETWEEN_ROWS}", ')
    has_mark_inside = len(texts) != len(rows)
    return [json.dumps(row, default=default) for row in rows] if has_mark_inside else texts


def _with_json_form(value: object) -> Any:
    return pack_bytes(value) if isinstance(value, bytes) else str(value)


def _file_rows(path: Path, prompts: Prompts) -> Rows:
    rows = read_file(path, prompts.columns)
    if format_of(path) != "parquet":
        return ((row, row) for row in rows)
    first = list(islice(rows, 1))  # this reports a file that cannot be read
    schema = pq.read_schema(path)
    features = datasets.Features.from_arrow_schema(schema) if b"huggingface" in (schema.metadata or {}) else {}
    return _tidied(chain(first, rows), features, prompts)


def _dataset_rows(dataset: Any, prompts: Prompts) -> Rows:
    batches = _undecoded(dataset).iter(BATCH_ROWS)  # each is a list for each column
    rows = (dict(zip(batch, cells, strict=True)) for batch in batches for cells in zip(*batch.values(), strict=True))
    return _tidied(rows, dataset.features, prompts)


def _tidied(rows: Iterable[Row], features: Any, prompts: Prompts) -> Rows:
    """Rows from Parquet and `datasets`, made like those from JSON Lines.

    Arrow gives each object every field that any object of its column has, so the template gets no null fields.
    """
    images = [name for name, each in features.items() if isinstance(getattr(each, "feature", each), datasets.Image)]

    def tidy(row: Row) -> Row:
        changed = {name: _without_nulls(row[name]) for name in prompts.source_columns(row)}
        return row | changed | {name: _packed(row[name], prompts.image_files) for name in images}

    return ((row, tidy) for row in rows)


def _folder_rows(folder: Path, split: str, env: EnvConfig, prompts: Prompts) -> Rows:
    files = files_of_split(folder, split, is_chosen=bool(env.split))
    names = ", ".join(path.name for path in files[:5]) + ", ..." * (len(files) > 5)
    log.info(f"env {env.name} reads {names} in {folder}")
    return chain.from_iterable(_file_rows(file, prompts) for file in files)


def _saved_rows(path: Path, env: str, prompts: Prompts) -> tuple[Rows, pa.Table | None]:
    """Of a saved buffer, the problems of the environment with this name or of the only one, with their statistics."""
    try:
        dataset: Any = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"env {env}: {path} does not load as a saved dataset: {error}") from None
    if not {"env", "problem", "num_groups", "mean_reward", "groups"} <= set(dataset.column_names):
        return _dataset_rows(dataset.with_format(None), prompts), None
    table = dataset.with_format("arrow")[:]
    names = table["env"].unique().to_pylist()
    if len(names) > 1:
        if env not in names:
            raise InputError(f"env {env}: {path} holds the environments {names}. Name this one after one of them.")
        table = table.filter(pc.equal(table["env"], env))
    rows = (parse_json(text.as_py()) for text in table["problem"])
    return ((row, row) for row in rows), table.select(["num_groups", "mean_reward"])


def _undecoded(dataset: Any) -> Any:
    """With images and other media as their files' bytes. The decoded objects have no JSON form."""
    for name, feature in dataset.features.items():
        if getattr(inner := getattr(feature, "feature", feature), "decode", False) and _is_file(inner):
            raw = type(inner)(decode=False)
            dataset = dataset.cast_column(name, raw if inner is feature else datasets.List(raw))
    return dataset


def _is_file(feature: Any) -> bool:
    return "bytes" in getattr(getattr(feature, "pa_type", None), "names", ())


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _packed(image: Any, files: ImageFiles) -> Any:
    """A path is from the working directory, as `datasets` takes it, or else from the data's folder."""
    if isinstance(image, list):
        return [_packed(each, files) for each in image]
    if not image or image["bytes"]:
        return image and pack_image(image["bytes"])
    name = image["path"] or ""
    with files.open(str(Path(name).absolute()) if Path(name).is_file() else name) as file:
        return pack_image(file.read(MAX_ROW_BYTES))  # packed, that much is over the limit
