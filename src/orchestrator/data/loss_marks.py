"""The marks with which supervised data says that a reply is not to be learnt. Each trainer has its own."""

import re
from typing import Any

from orchestrator.data.columns import BadRow, Row, shown

_MEANS_LEARN = (
    *("weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "compute_loss", "label"),
    *("train", "training", "trainable", "train_on", "should_train", "learn"),
)
_MEANS_SKIP = ("masked", "ignore", "skip", "no_loss", "skip_loss", "ignore_loss")
_SUSPECT = re.compile(r"loss|train|learn|mask|weight|ignore|skip|exclude|supervis", re.IGNORECASE)
_SPELLINGS = {"0": False, "0.0": False, "false": False, "no": False, "1": True, "1.0": True, "true": True, "yes": True}


def is_loss_mark(name: str) -> bool:
    return name.casefold() == "label" or _SUSPECT.search(name) is not None


def is_learnt(message: dict[str, Any], number: int) -> bool:
    """Raises BadRow for a mark that could mean either, or that asks for more than yes or no."""
    verdicts = []
    for name, value in message.items():
        known, truth = name.casefold(), _truth_of(value)
        if not is_loss_mark(name) or value in ("", []) or (known == "label" and truth is None):
            continue
        if truth is None or known not in (*_MEANS_LEARN, *_MEANS_SKIP):
            raise BadRow(
                f"has {name!r}: {shown(value)} in message {number}, and Tandem cannot tell from that whether to teach "
                'it. A reply is taught whole, or not at all if it has "weight": 0'
            )
        verdicts.append(truth == (known in _MEANS_LEARN))
    return all(verdicts)


def refuse_marked_row(row: Row, read: set[str]) -> None:
    """For marks that stand beside the conversation. `read` are the columns that the conversation is made from."""
    for name, value in row.items():
        known, values = name.casefold(), value if isinstance(value, list) else [value]
        if known in read or known not in (*_MEANS_LEARN, *_MEANS_SKIP, "mask"):
            continue
        if known == "label" and not isinstance(value, bool):  # a class, unless it is KTO's verdict on the reply
            continue
        if any(_truth_of(each) is (known in _MEANS_SKIP) for each in values):
            raise BadRow(
                f"has {shown(value)} in the column {name!r}, which may say that something is not to be learnt. "
                'Leave such rows out, or give such a message "weight": 0 and remove the column'
            )


def _truth_of(value: Any) -> bool | None:
    return _SPELLINGS.get(str(value).strip().casefold()) if isinstance(value, str | int | float) else None
