"""A row's values by name."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Row = dict[str, Any]

MISSING: Any = object()


class BadRow(ValueError):
    """A row that cannot be used. Its message follows "row 7" in a sentence."""


def value_of(row: Mapping[str, Any], name: str) -> Any:
    """A column, or by a dotted name a field or a list's item inside one. MISSING if there is none.

    A name is found whatever its case, unless two differ in nothing else.
    """
    if name in row:
        return row[name]
    if len(keys := [key for key in row if key.casefold() == name.casefold()]) == 1:
        return row[keys[0]]
    outer, _, field = name.rpartition(".")
    container = unquoted(value_of(row, outer)) if outer else None
    if isinstance(container, list) and re.fullmatch(r"-?\d+", field) and -len(container) <= int(field) < len(container):
        return container[int(field)]
    return value_of(container, field) if isinstance(container, dict) else MISSING


def is_scalar(value: object) -> bool:
    """Whether it is a text or a number, and not the NaN of an empty cell."""
    return isinstance(value, str | int | float) and value == value


def names_in(row: Row) -> list[str]:
    """The columns, for a message. One that has fields is listed by their dotted names."""
    fields = {name: [f"{name}.{key}" for key in value] for name, value in row.items() if isinstance(value, dict)}
    return [each for name in row for each in fields.get(name) or [name]][:50]


def unquoted(value: Any) -> Any:
    """A table's cell holds a list or an object as text: as JSON, or as pandas writes it. All else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (
            json.loads,
            lambda text: ast.literal_eval(text.strip().replace("}\n {", "}, {")),
        ):  # numpy has no commas
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def shown(value: Any) -> str:
    """The start of a value, for a message about it."""
    return json.dumps(value, default=repr)[:80]
