"""The arguments that the user's code takes from a row."""

from collections.abc import Collection, Mapping
from typing import Any

from orchestrator.data.columns import MISSING, BadRow, Row, names_in, value_of
from orchestrator.workers.results import Signature
from shared.config import EnvConfig

VERL_ANSWER = "reward_model.ground_truth"


def answer_of(row: Row, env: EnvConfig) -> Any:
    """Unless `answer_column` is set, data in verl's layout has its answer where verl looks for it."""
    answer = value_of(row, env.answer_column)
    return value_of(row, VERL_ANSWER) if answer is MISSING and not env.first_changed("answer_column") else answer


def columns_for(signature: Signature, row: Row, env: EnvConfig) -> Row:
    names = [*signature.names, *(["answer", *row] if signature.takes_all else [])]
    values = {name: answer_of(row, env) if name == "answer" else value_of(row, name) for name in names}
    return {name: value for name, value in values.items() if value is not MISSING}


def taken_by(signature: Signature, supplied: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in supplied.items() if signature.takes_all or name in signature.names}


def arguments_for(signature: Signature, row: Row, env: EnvConfig, supplied: Mapping[str, Any]) -> dict[str, Any]:
    """What Tandem supplies comes before a column of the same name."""
    return columns_for(signature, row, env) | taken_by(signature, supplied)


def require_columns(who: str, signature: Signature, row: Row, env: EnvConfig, supplied: Collection[str]) -> None:
    found = columns_for(signature, row, env)
    if name := next((name for name in signature.required if name not in supplied and name not in found), None):
        raise BadRow(
            f"has no column {env.answer_column if name == 'answer' else name!r}, which {who} takes. Its columns are "
            f"{names_in(row)}; answer_column chooses the answer, and {who} can also take {', '.join(supplied)}"
        )
