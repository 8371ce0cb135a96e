"""Grading one reply against one right answer, which is a choice, a word or mathematics."""

import functools
import logging
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import math_verify
from math_verify import LatexExtractionConfig

from orchestrator.envs.math_grading.comparison import are_same, num_values
from orchestrator.envs.math_grading.extraction import final_answer
from orchestrator.envs.math_grading.notation import WORD, as_latex, plain, with_cases_apart
from orchestrator.envs.math_grading.units import are_different_units, without_unit

SECONDS = 5  # an answer that takes longer to evaluate, such as a tower of powers, is wrong
# math-verify's own list of units would make 2ab the same as 2.
_WHOLE = LatexExtractionConfig(
    boxed_match_priority=0, normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)
_CHOICE = r"[A-J]"
_SHORT_WORDS = ("yes", "no", "odd")


def is_right(reply: str, answer: str, tolerance: float) -> bool:
    """Raises ValueError if the answer itself cannot be read."""
    reply, answer = plain(reply), plain(answer)
    answer = final_answer(answer) or answer
    words = _without_markup(answer)
    if choice := re.fullmatch(rf"\(({_CHOICE})\)|({_CHOICE})[).]?", words):
        return _choice_in(reply) == (choice[1] or choice[2])
    is_words = len(words) > 3 or words.casefold() in _SHORT_WORDS or r"\text" in answer
    if (
        is_words
        and re.fullmatch(r"[^\W\d_]+(?:[ '-][^\W\d_]{2,})*", words)
        and "\\" not in re.sub(r"\\text\w*", "", answer)
    ):
        is_symbol = len(words) < 4 and words.casefold() not in _SHORT_WORDS  # CO is not Co
        return _says(reply, words.casefold()) and (words in reply or not is_symbol)
    if (gold := _gold(answer)) is None:
        raise ValueError(f"math-verify finds no mathematics in the answer {answer[:80]!r}")
    marked = final_answer(reply, num_values(gold))
    if marked is not None and _spelling(marked) == _spelling(answer):
        return True
    if marked is not None and any(differ(marked, answer) for differ in _DIFFERENCES):
        return False
    try:
        with _cpu_limit():
            given = _unmarked(reply) if marked is None else _parsed(as_latex(marked))
            return given is not None and bool(are_same(gold, given, tolerance))
    except (_TooLong, Exception):  # sympy can raise anything on what a model writes
        return False


class _TooLong(BaseException):
    """No `except Exception` of a library's catches this."""


@contextmanager
def _cpu_limit() -> Iterator[None]:
    """By CPU time, where math-verify's own limits go by the clock, so that a busy machine changes no grade."""

    def interrupt(signum: int, frame: object) -> None:
        raise _TooLong

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


_parse = functools.partial(math_verify.parse, parsing_timeout=0)
logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its limit is off


@functools.lru_cache(1024)
def _gold(answer: str) -> Any:
    try:
        with _cpu_limit():
            return _unmarked(answer) if len(re.findall(WORD, answer)) > 5 else _parsed(as_latex(answer))
    except _TooLong:
        return None


def _parsed(latex: str | None) -> Any:
    """Whole or not at all: a part of an answer is another answer. What sympy cannot read stays text."""
    if latex is None:
        return None
    latex = without_unit(latex)
    if re.search(r"\\(?:text|mathrm)\b", latex):  # sympy would drop the words, or multiply their letters
        return "".join(_without_markup(latex).split())
    return next(iter(_parse(rf"\boxed{{{with_cases_apart(latex)}}}", [_WHOLE], extraction_mode="first_match")), None)


def _unmarked(text: str) -> Any:
    """A text that marks no answer is one as a whole, or else ends with it."""
    if not re.search(rf"{WORD}|\n", text):
        return _parsed(as_latex(text))
    last = re.search(r"-?(?:[\d.]+ \\times 10\^\{[-+]?\d+\}|[\d.]*\s*\\(?:sqrt|d?frac|pi)[^\s$]*)(?=\D*$)", text[-200:])
    if last and "$" not in text and r"\(" not in text:  # math-verify sees LaTeX only between delimiters
        return _parsed(as_latex(last[0]))
    return next(iter(_parse(re.sub("(?i)answer", "result", text))), None)  # it would prefer "the answer is not 3"


def _spelling(latex: str) -> str:
    return re.sub(r"\\text\{([^{}]*)\}", r"\1", latex).replace(" ", "")


def _are_different_bases(one: str, other: str) -> bool:
    bases = [re.findall(r"\d\}?_\{?(\d+)", each) for each in (one, other)]
    return all(bases) and bases[0] != bases[1]


def _are_different_cases(one: str, other: str) -> bool:
    letters = [set(re.findall(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])", without_unit(each))) for each in (one, other)]
    return letters[0] != letters[1] and {each.lower() for each in letters[0]} == {each.lower() for each in letters[1]}


_DIFFERENCES = (are_different_units, _are_different_bases, _are_different_cases)  # that parsing would lose


def _without_markup(text: str) -> str:
    return " ".join(re.sub(r"\\(?:text|math)[a-z]*|\\[ ,()\[\]]|[{}$*_`]", " ", text).split()).strip(" .!")


def _choice_in(reply: str) -> str | None:
    """None also if it names several."""
    marked = final_answer(reply)
    text = re.sub(r"\(\s+|\s+\)", lambda match: match[0].strip(), _without_markup(marked or reply))
    text = re.sub(r"^(?:option|choice)\s+", "", text, flags=re.IGNORECASE)
    if re.match(
        rf"\(?{_CHOICE}\)?\s*(?:[,/&]|or\b|and\b)\s*(?:(?:or|and|maybe|possibly|perhaps) )*\(?{_CHOICE}\b", text
    ):
        return None
    text = re.sub(rf"\bnot (?:option )?\(?{_CHOICE}\b\)?", "", text)
    first = re.match(rf"\(({_CHOICE}|[a-j])\)|({_CHOICE})(?:[).:,]|$| -| \()|([a-j])$", text)
    named = {
        a or b
        for a, b in re.findall(
            rf"(?<!\w)\(?({_CHOICE})\)|\b(?i:option|choice|correct one) (?:is )?\(?({_CHOICE})\b", text
        )
    }
    if first and (marked or len(named) <= 1):
        return next(filter(None, first.groups())).upper()
    if marked and (bare := re.match(r"([B-HJ]|[AI](?= because| since| as )) ", text)):  # A and I are words too
        return bare[1]
    return named.pop() if len(named) == 1 else None


def _says(reply: str, words: str) -> bool:
    marked = final_answer(reply)
    text = _without_markup(marked or reply).casefold()
    is_first = re.match(rf"{re.escape(words)}(?:$|[,.;:!] (?!or\b)\S+ \S)", text)  # with a reason, and not in a list
    before = r"(?:\bis|\bare|\ban?|\bthe) " if marked else r"(?<!not )(?<!n't )(?<!or )(?<![\w/-])"
    is_last = re.search(rf"{before}{re.escape(words)}\W*$", text) and " or " not in text[-len(words) - 9 :]
    opposite = {"yes": "no", "no": "yes", "true": "false", "false": "true"}.get(words)
    is_taken_back = opposite and re.search(rf"\b{opposite}\W*$", text)
    return bool(is_last or (is_first and not is_taken_back))
