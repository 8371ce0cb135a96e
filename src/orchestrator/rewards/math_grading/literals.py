"""Answers that are written with numerals but are no arithmetic: dates, times of day, ranges and version numbers."""

import math
import re

from orchestrator.rewards.math_grading.notation import CHANGES_THE_VALUE, without_markup, without_ordinals

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b\.?"
_DAY, _YEAR, _NUMBER = r"(?P<day>\d\d?)\b", r"(?P<year>\d{4})\b", r"\d+(?:\.\d+)?"
_HALF_DAY = r" ?(?P<half>[ap])\.? ?m\b\.?"
_FORMS = [
    re.compile(rf"(?<![\w.:/+^-]){form}(?![\w:/^]|[.+-]\d)", re.IGNORECASE)
    for form in (
        rf"{_MONTH} {_DAY}(?:,? {_YEAR})?",
        rf"{_DAY} (?:of )?{_MONTH}(?:,? {_YEAR})?",
        rf"{_MONTH},? {_YEAR}",
        rf"(?P<clock>(?:[01]?\d|2[0-4])(?: ?: ?[0-5]\d){{1,2}})(?:{_HALF_DAY})?",
        rf"(?P<clock>[01]?\d){_HALF_DAY}",
        r"(?P<numerals>\d+(?P<mark>[-/.])\d+(?:(?P=mark)\d+)+)",
        r"(?P<numerals>\(\d{3}\) ?\d{3}-\d{4})",
        rf"(?P<numerals>{_NUMBER}(?: ?--? ?| to ){_NUMBER})",
        rf"between (?P<numerals>{_NUMBER} and {_NUMBER})",
    )
]
_WORDS_ONLY = re.compile(r"(?:[a-z']{2,}\b|\b[ai]\b|[\s,.:%])*", re.IGNORECASE)


def are_same_literals(answer: str, stated: str) -> bool | None:
    """None if neither is one of these, so that arithmetic decides."""
    gold, given = _literal(answer), _literal(stated)
    if gold and given:
        return _agree(gold, given)
    if gold:
        has_its_numerals = re.findall(r"\d+", stated) == re.findall(r"\d+", answer)
        return None if has_its_numerals and _is_also_a_number(gold) else False
    return False if given and (given.get("numerals") or (given.get("half") and ":" in given["clock"])) else None


def _literal(text: str) -> dict[str, str] | None:
    """The parts of the one that the text consists of, but for the words around it."""
    text = without_markup(without_ordinals(text).replace(r"\!", "").replace(r"\%", "%").replace("~", " "))
    if (difference := re.search(rf"({_NUMBER}) - ({_NUMBER})", text)) and float(difference[1]) > float(difference[2]):
        return None  # a range rises
    for form in _FORMS:
        if match := form.search(text):
            around = f"{text[: match.start()]} {text[match.end() :]}"
            if _WORDS_ONLY.fullmatch(around) and not CHANGES_THE_VALUE.search(around):
                return {name: part.lower() for name, part in match.groupdict().items() if part}
    return None


def _agree(gold: dict[str, str], given: dict[str, str]) -> bool:
    if "clock" in gold and "clock" in given:
        ours, theirs = _readings(gold), _readings(given)
        return bool(ours & theirs) if "half" in gold or "half" in given else ours == theirs
    return "clock" not in gold and "clock" not in given and _numerals(gold) == _numerals(given)


def _readings(time: dict[str, str]) -> set[tuple[int, ...]]:
    """On the clock of 24 hours. 4:30 has two."""
    hour, minute, second = (*map(int, time["clock"].split(":")), 0, 0)[:3]
    if "half" in time:
        return {(hour % 12 + 12 * (time["half"] == "p"), minute, second)}
    return {(each, minute, second) for each in ([hour % 12, hour % 12 + 12] if 0 < hour <= 12 else [hour])}


def _numerals(literal: dict[str, str]) -> list[object]:
    """A date with its month's name gives them in the order of 2020-01-05."""
    if "month" in literal:
        return [int(literal.get("year", -1)), _MONTHS.index(literal["month"]) + 1, int(literal.get("day", -1))]
    if "mark" in literal:
        return list(map(int, literal["numerals"].split(literal["mark"])))
    return list(map(float, re.findall(_NUMBER, literal["numerals"])))


def _is_also_a_number(literal: dict[str, str]) -> bool:
    """3 pm is a 3 with a unit, and 9:16 may be a ratio. A ratio would not be written as 4:30, or as 7:05."""
    parts = [each.strip() for each in literal.get("clock", "").split(":")]
    if len(parts) != 2:
        return len(parts) == 1 and "half" in literal
    return "half" not in literal and not any(each[0] == "0" for each in parts) and math.gcd(*map(int, parts)) == 1
