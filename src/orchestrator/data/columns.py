"""A row's values by name, and the arguments that the user's code takes from them."""

from collections.abc import Collection, Mapping
from typing import Any

from orchestrator.workers.results import Signature
from shared.config import EnvConfig

Row = dict[str, Any]


class BadRow(ValueError):
    """A row that cannot be used. Its message follows "row 7" in a sentence."""


def key_of(row: Mapping[str, Any], name: str) -> str | None:
    """A column is found whatever its case, unless two differ in nothing else."""
    keys = [name] if name in row else [key for key in row if key.casefold() == name.casefold()]
    return keys[0] if len(keys) == 1 else None


def arguments_for(signature: Signature, row: Row, env: EnvConfig, supplied: Mapping[str, Any]) -> dict[str, Any]:
    """What Tandem supplies comes before a column of the same name."""
    return columns_for(signature, row, env) | {
        name: value for name, value in supplied.items() if signature.takes_all or name in signature.names
    }


def columns_for(signature: Signature, row: Row, env: EnvConfig) -> Row:
    names = [*signature.names, *(["answer", *row] if signature.takes_all else [])]
    keys = {name: key_of(row, env.answer_column if name == "answer" else name) for name in names}
    return {name: row[key] for name, key in keys.items() if key is not None}


def require_columns(who: str, signature: Signature, row: Row, env: EnvConfig, supplied: Collection[str]) -> None:
    for name in signature.required:
        column = env.answer_column if name == "answer" else name
        if name not in supplied and key_of(row, column) is None:
            raise BadRow(
                f"has no column {column!r}, which {who} takes. Its columns are {list(row)}; "
                f"answer_column chooses the answer, and {who} can also take {', '.join(supplied)}"
            )
