"""Reading rows from JSON Lines, JSON, CSV, TSV, Parquet and plain text. No value changes its type on the way."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.data.columns import Row
from shared.errors import InputError

MAX_ROW_BYTES = 16 << 20
MAX_BYTES = 4 << 30  # all rows are held in memory
MAX_JSON_BYTES = 512 << 20  # such a file is parsed whole
MAX_TITLE_LINES = 20
BATCH_ROWS = 256

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
_FORMATS[".txt"] = "text"
_NO_PROMPT = re.compile(
    r'"?prompt"?([,;\t]\w+)*|\{.*"prompt"\s*:.*', re.IGNORECASE
)  # a table's header, or a row as JSON
_decode = msgspec.json.Decoder().decode


def format_of(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def parse_json(text: str) -> Any:
    """What `json.loads` gives or raises, in a third of the time."""
    try:
        return _decode(text)
    except ValueError:  # also for NaN, and for half of a surrogate pair
        return json.loads(text)


def too_large(what: object, limit: int) -> InputError:
    return InputError(f"{what} is over the limit of {limit >> 20} MiB")


def read_file(path: Path, prompt_columns: list[str]) -> Iterator[Row]:
    """`prompt_columns` tell a table's header from a title above it."""
    if not (kind := format_of(path)):
        raise InputError(f"{path}: data must be a file that ends in {', '.join(_FORMATS)}. Save it as one of them.")
    try:
        if path.stat().st_size > (limit := MAX_JSON_BYTES if kind == "json" else MAX_BYTES):
            raise too_large(path, limit)
        if kind == "parquet":
            yield from chain.from_iterable(batch.to_pylist() for batch in pq.ParquetFile(path).iter_batches(BATCH_ROWS))
            return
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding="utf-8-sig") as file:
            if kind == "json":
                yield from _json(path, file)
            elif kind == "jsonl":
                yield from _json_lines(path, _lines(path, file))
            elif kind == "text":
                yield from _prompt_lines(path, _lines(path, file))
            else:
                yield from _table(path, _lines(path, file), "\t" if kind == "tsv" else ",", prompt_columns)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (OSError, EOFError, zlib.error, pa.ArrowException, RecursionError) as error:
        raise InputError(f"{path} cannot be read as {kind}: {error}") from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise too_large(f"{path}, line {number},", MAX_ROW_BYTES)
        if "\0" in line:
            raise InputError(f"{path} is not UTF-8 text, since line {number} has a NUL: save it as UTF-8")
        yield line


def _prompt_lines(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    """Each line that is not blank is a prompt, with any quotes and commas that it has."""
    prompts = filter(None, (line.removeprefix("\ufeff").strip() for line in lines))
    for index, prompt in enumerate(prompts):
        if index == 0 and _NO_PROMPT.fullmatch(prompt):
            raise InputError(
                f"{path} should have a prompt on each line, but begins with {prompt[:80]!r}. If it is a table or "
                "JSON Lines, name it .csv, .tsv or .jsonl."
            )
        yield {"prompt": prompt}


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line and not line.isspace():
            try:
                yield _row(parse_json(line.removeprefix("\ufeff")), path, "line", number)
            except json.JSONDecodeError as error:
                hint = " If the file is one JSON list, name it .json." if line.strip() == "[" else ""
                raise InputError(f"{path}, line {number}: not valid JSON: {error.msg}.{hint}") from None


def _json(path: Path, file: TextIO) -> Iterator[Row]:
    """A list of rows, alone or under one key; columns as lists, or as pandas writes them; or JSON Lines."""
    if len(text := file.read(MAX_JSON_BYTES + 1)) > MAX_JSON_BYTES:
        raise too_large(path, MAX_JSON_BYTES)
    try:
        rows = parse_json(text) if text.strip() else []
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        yield from _json_lines(path, text.split("\n"))
        return
    if isinstance(rows, dict):
        rows = _rows_in(path, rows)
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield _row(row, path, "row", number)


def _rows_in(path: Path, tree: dict[str, Any]) -> list[Any]:
    if {"columns", "data"} <= set(tree) <= {"columns", "data", "index"}:
        return [dict(zip(tree["columns"], cells, strict=False)) for cells in tree["data"]]
    values = list(tree.values())
    if all(isinstance(each, dict) and list(each) == list(values[0]) for each in values):
        if all(key.isdecimal() for each in values[:1] for key in each):
            values = [list(each.values()) for each in values]
        else:
            return values  # rows by their id
    tables = [each for each in values if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(tables) == 1 and "role" not in tables[0][0]:
        return tables[0]
    if len(tables) > 1:
        raise InputError(f"{path} holds several lists of rows, under {list(tree)}. Save each as a file of its own.")
    if all(isinstance(each, list) and len(each) == len(values[0]) for each in values) and not tables:
        return [dict(zip(tree, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [tree]


def _row(value: object, path: Path, unit: str, number: int) -> Row:
    if not isinstance(value, dict):
        raise InputError(f'{path}, {unit} {number}: should be an object, such as {{"prompt": "..."}}')
    return value


def _table(path: Path, lines: Iterator[str], usual: str, prompt_columns: list[str]) -> Iterator[Row]:
    """Every cell is text."""
    csv.field_size_limit(MAX_ROW_BYTES)
    top = list(islice(lines, MAX_TITLE_LINES))
    start, delimiter = _find_header(top, usual, {name.partition(".")[0].casefold() for name in prompt_columns})
    is_spaced = any(f"{delimiter} " in line for line in top[start : start + 1])
    reader = csv.reader(chain(top[start:], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = start + 1
    try:
        header = [name.strip() for name in next(reader, [])]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{path}, line {line}: two columns are named {repeated[0]!r}")
        while (line := start + reader.line_num + 1) and (cells := next(reader, None)) is not None:
            stripped = [cell.strip() for cell in cells]
            if not any(stripped) or stripped == header:
                continue
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quote seems to swallow the rows after it")
            names = [*header, *[""] * (len(cells) - len(header))]
            # A first column with no name is an index.
            is_stray = any(cell and not name for name, cell in zip(names[1:], stripped[1:], strict=False))
            if is_stray or any(names[len(cells) :]):
                raise InputError(
                    f"{path}, line {line}: its {len(cells)} cells do not fit the columns {header}. Either line "
                    f"{start + 1} is not the header, or a cell is missing, or one with {delimiter!r} needs quotes."
                )
            yield {name: cell for name, cell in zip(names, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. A cell that starts with a quote must end with one, and double those inside."
        ) from None


def _find_header(top: list[str], usual: str, wanted: set[str]) -> tuple[int, str]:
    """The first line that names the prompt's columns, or else the first with text, and the delimiter that splits it."""
    found = []
    for index, line in enumerate(top):
        splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in usual + ",;\t|"}
        delimiter = max(splits, key=lambda each: len(splits[each]))
        names = {name.strip().partition(".")[0].casefold() for name in splits[delimiter]} - {""}
        if names and not line.startswith("sep="):
            found.append((not wanted <= names, index, delimiter))
    return min(found, default=(True, 0, usual))[1:]
