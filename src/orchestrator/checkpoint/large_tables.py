"""Writing and reading an Arrow table whose binary values are too large to hold in memory all at once."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shared.runtime.spool import PIECE, Bytes, Spool, forget_pages, mapped

_ROWS_IN_A_BATCH = 1000


def binary_array(values: Sequence[Bytes | None], spool: Spool) -> pa.Array:
    offsets = np.cumsum([0, *(len(value or b"") for value in values)], dtype=np.int64)
    is_valid = np.packbits(np.array([value is not None for value in values], bool), bitorder="little")
    buffers = [is_valid, offsets, spool.join([value for value in values if value])]
    return pa.Array.from_buffers(pa.large_binary(), len(values), list(map(pa.py_buffer, buffers)))


def with_field(lists: pa.Array, path: Sequence[str], values: pa.Array) -> pa.Array:
    """Lists of structs, with `values` for the field that these names lead to. Nothing is copied."""
    structs = lists.values
    own = with_field(structs.field(path[0]), path[1:], values) if path[1:] else values
    children = [own if field.name == path[0] else structs.field(field.name) for field in structs.type]
    return pa.LargeListArray.from_arrays(lists.offsets, pa.StructArray.from_arrays(children, fields=list(structs.type)))


def write_table(parts: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    with _InPieces(io.FileIO(path, "w")) as file, pa.ipc.new_stream(file, schema) as writer:
        for part in parts:
            writer.write_table(part, _ROWS_IN_A_BATCH)


class _InPieces(io.BufferedWriter):
    """Arrow hands over each buffer of a column whole."""

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for start in range(0, len(view), PIECE):
            if super().write(view[start : start + PIECE]) == PIECE:
                forget_pages()
        return len(view)


def read_table(paths: Sequence[Path]) -> pa.Table:
    def read(path: Path) -> pa.Table:
        with path.open("rb") as file:
            return pa.ipc.open_stream(pa.py_buffer(mapped(file.fileno()))).read_all()

    return pa.concat_tables(map(read, paths))


def as_python(array: pa.Array, spool: Spool) -> list[Any]:
    """As `to_pylist` gives it, but with large binary values in the spool. No list or struct around those is null."""
    if not _has_binary(array.type):
        return list(array.to_pylist())
    if pa.types.is_struct(array.type):
        columns = [as_python(child, spool) for child in array.flatten()]
        return [dict(zip(array.type.names, row, strict=True)) for row in zip(*columns, strict=True)]
    if pa.types.is_large_list(array.type):
        return [as_python(each.values, spool) for each in array]
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets or b"", np.int64)[array.offset :]
    return [
        spool.join([memoryview(data or b"")[bounds[index] : bounds[index + 1]]]) if is_valid else None
        for index, is_valid in enumerate(array.is_valid().to_pylist())
    ]


def _has_binary(kind: pa.DataType) -> bool:
    return kind == pa.large_binary() or any(_has_binary(kind.field(index).type) for index in range(kind.num_fields))
