"""A demonstration is a row's conversation and nothing else. This names what it would leave behind."""

import re
from dataclasses import dataclass, field
from typing import Any

from orchestrator.data.columns import Row, unquoted
from orchestrator.data.loss_marks import doubtful_marks_beside
from orchestrator.data.messages import REASONING
from orchestrator.data.prompts import Conversation
from shared.runtime.logs import log

# Even a word or a number under these names is likely to be part of the problem or its solution.
_TELLING_NAME = re.compile(
    r"instruction|input|context|system|question|passage|document|history|reasoning(_content)?|thinking|rationale|cot"
    r"|choices|options|((choice|option)_?)?[a-e]|(choice|option)_?\d",
    re.IGNORECASE,
)
_PROSE = re.compile(r"(\S+\s+){4}\S|[^\x00-\x7f]{8}")  # less is rather a label, a source or an id


@dataclass
class UnreadColumns:
    """The columns with text that is in no message of their row, and those that look like marks for the loss."""

    env_name: str
    _texts: dict[str, None] = field(default_factory=dict)
    _marks: dict[str, None] = field(default_factory=dict)

    def note(self, row: Row, conversation: Conversation, read: set[str]) -> None:
        """Raises BadRow if a column says that some of the row is not to be learnt."""
        others = {name: cell for name, cell in row.items() if name.casefold() not in read}
        self._marks |= dict.fromkeys(doubtful_marks_beside(others))
        said = "\n".join(f"{each.get(REASONING, '')}\n{each['content']}" for each in conversation.messages)
        for name in (name for name in others if name not in self._texts):
            texts = _texts_in(unquoted(others[name]))
            is_prose_lost = any(_PROSE.search(text[:200]) and text not in said for text in texts)
            # A short one may be in a message by chance.
            is_told = all(text in said for text in texts) and len("".join(texts)) > 20
            if is_prose_lost or (texts and _TELLING_NAME.fullmatch(name) and not is_told):
                self._texts[name] = None

    def warn(self) -> None:
        if self._texts:
            log.warning(
                f"env {self.env_name}: the model never sees the text in {', '.join(map(repr, self._texts))}. If its "
                "answers depend on that, put it in the prompt with prompt_template."
            )
        if self._marks:
            log.warning(
                f"env {self.env_name}: every reply is taught alike, whatever {', '.join(map(repr, self._marks))} says. "
                'To leave one out, give its message "weight": 0.'
            )


def _texts_in(cell: Any) -> list[str]:
    if isinstance(cell, dict):
        return _texts_in([each for key, each in cell.items() if key not in ("role", "from")])
    if isinstance(cell, list):
        return [text for each in cell for text in _texts_in(each)]
    text = str(cell).strip() if isinstance(cell, str | int | float) and cell == cell else ""
    return [text] if text else []
