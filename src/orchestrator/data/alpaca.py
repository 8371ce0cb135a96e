"""Rows whose prompt is spread over several columns, as in Alpaca and Dolly: an instruction, and what it is about."""

from orchestrator.data.columns import MISSING, BadRow, Row, is_scalar, shown, unquoted, value_of
from orchestrator.data.messages import Messages, Prompt

INSTRUCTION = "instruction"
MATERIAL = ("input", "context")


def alpaca_prompt(instruction: str, row: Row, answer_column: str) -> Prompt:
    """The material follows the instruction after a blank line. `system` and `history` come before the two."""
    material = [_text_in(row, name) for name in MATERIAL if name != answer_column.casefold()]
    text = "\n\n".join([instruction, *(each for each in material if each and not _ends_with(instruction, each))])
    system = _text_in(row, "system")
    before = ([{"role": "system", "content": system}] if system else []) + _history(row)
    return [*before, {"role": "user", "content": text}] if before else text


def columns_read(row: Row) -> set[str]:
    return {"history", *(name for name in (*MATERIAL, "system") if is_scalar(value_of(row, name)))}


def _ends_with(instruction: str, material: str) -> bool:
    """Some files have joined the two already."""
    return instruction.rstrip().endswith(f"\n{material.strip()}")


def _text_in(row: Row, name: str) -> str:
    """A list or an object under these names is for a reward, as a test's input is."""
    value = value_of(row, name)
    return str(value) if is_scalar(value) and str(value).strip() not in ("", "<noinput>") else ""


def _history(row: Row) -> Messages:
    pairs = unquoted(value_of(row, "history"))
    if pairs is MISSING or not pairs or pairs != pairs:
        return []
    if not (isinstance(pairs, list) and all(map(_is_pair_of_texts, pairs))):
        raise BadRow(f"has {shown(pairs)} in the column 'history', where each item is a question and its answer")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_pair_of_texts(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(each, str) for each in value)
