"""A row without its free text and its numbers. Most data has only a few such outlines, however many rows it has.

The readers of a row decide by its names, its types and its keywords, and by whether a text is blank or may hold JSON.
The outline keeps all of that. So rows of one outline become the same conversation, but for the words in it.
"""

import json
import re
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Any

from orchestrator.data.columns import Row

_KEYWORD_FIELDS = frozenset({"role", "from", "type", "channel"})
_NO_FREE_TEXT = ("", "[", "{")  # as the first character
_WORD = "tandemText7f3a"
_MARK = _WORD + '"{}x'  # with a quote, which shows if the text is escaped on its way
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_LONGEST_NUMBERS = {int: -(2**63), float: -1.2345678901234567e-100}

# Patterns for what `json.dumps` writes. They need not match all of a kind, but must match nothing else.
_CHARACTER = r"[ !#-\[\]-~]|\\[^u]|\\u(?:[^d]...|d[0-7]..|d[89ab]..\\ud[c-f]..)"  # no half of a surrogate pair
_FIRST_CHARACTER = r'[!#-Z\]-z]|\\["\\]|\\u(?:0[1-9a-f]|[4-9a-c].)..'  # no white space, and no opening bracket
_PATTERNS = {
    str: f'"(?:{_FIRST_CHARACTER})(?:{_CHARACTER})*"',
    int: r"-?\d{1,19}",
    float: r"-?\d+[.e][-+e\d]+",
}


def outline_of(value: Any, texts: list[str]) -> Hashable:
    """Of a row, or of a list or an object in it. Its free texts are appended to `texts`."""
    parts: list[Any] = [is_object := type(value) is dict]
    name = None
    for each in value:  # this runs for every value of the data, so it calls itself only for a container
        if is_object:
            parts.append(name := each)
            each = value[name]
        kind = type(each)
        if kind is str:
            if name not in _KEYWORD_FIELDS and each.lstrip()[:1] not in _NO_FREE_TEXT:
                texts.append(each)
                each = str
        elif kind is dict or kind is list:
            each = outline_of(each, texts)
        elif kind in _LONGEST_NUMBERS and each == each:
            each = kind
        parts.append(each)
    return tuple(parts)


def stand_in_for(outline: Hashable) -> Row:
    """A row of that outline, with a numbered mark for each free text."""
    row: Row = _filled(outline, count())
    return row


def _filled(part: Any, numbers: Iterator[int]) -> Any:
    if not isinstance(part, tuple):
        return _MARK.format(next(numbers)) if part is str else _LONGEST_NUMBERS.get(part, part)
    is_object, *values = (_filled(each, numbers) for each in part)
    return dict(zip(values[::2], values[1::2], strict=True)) if is_object else values


def pattern_of(part: Hashable) -> str:
    """A regular expression for the JSON of an outline's rows. Most of them match it, and no other row does."""
    if not isinstance(part, tuple):
        return _PATTERNS[part] if isinstance(part, type) else re.escape(json.dumps(part))
    is_object, values = part[0], list(map(pattern_of, part[1:]))
    if is_object:
        return r"\{" + ", ".join(map("{}: {}".format, values[::2], values[1::2])) + r"\}"
    return r"\[" + ", ".join(values) + r"\]"


def as_format(text: str) -> str:
    """For text that was made from a stand-in. `.format(*texts)` then gives that of any row of its outline.

    Raises ValueError if a text did not go into it as it stands.
    """
    if _WORD in (result := _MARKS.sub(r"{\1}", text.replace("{", "{{").replace("}", "}}"))):
        raise ValueError("a text was changed")
    return result
