"""Supervised training reads a row's conversation and nothing else. This names the text that it would leave behind."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.data.columns import Row
from orchestrator.data.messages import REASONING
from orchestrator.data.prompts import Conversation
from shared.runtime.logs import log

# Even one word under these names is likely to be part of the problem or its solution.
_TELLING_NAMES = (
    *("instruction", "input", "context", "system", "question", "passage", "document", "history"),
    *("choices", "options", "reasoning", "reasoning_content", "thinking", "rationale", "cot"),
)
_WORDS_IN_PROSE = 5  # fewer are rather a label, a source or an id


@dataclass
class UnreadColumns:
    """The columns with text that is in no message of their row."""

    env_name: str
    _names: dict[str, None] = field(default_factory=dict)

    def note(self, row: Row, conversation: Conversation, read: set[str]) -> None:
        others = {name: cell for name, cell in row.items() if name not in self._names and name.casefold() not in read}
        said = "\n".join(f"{each.get(REASONING, '')}\n{each['content']}" for each in conversation.messages)
        for name, cell in others.items():
            lost = [text for text in _texts_in(cell) if text.strip() not in said]
            is_prose = any(len(text.split(maxsplit=_WORDS_IN_PROSE)) >= _WORDS_IN_PROSE for text in lost)
            if is_prose or (lost and name.casefold() in _TELLING_NAMES):
                self._names[name] = None

    def warn(self) -> None:
        if self._names:
            log.warning(
                f"env {self.env_name}: the model never sees the text in {', '.join(map(repr, self._names))}. If its "
                "answers depend on that, put it in the prompt with prompt_template."
            )


def _texts_in(cell: Any) -> list[str]:
    if isinstance(cell, dict):
        return [text for key, each in cell.items() if key not in ("role", "from") for text in _texts_in(each)]
    return (
        [text for each in cell for text in _texts_in(each)]
        if isinstance(cell, list)
        else [cell] * isinstance(cell, str)
    )
