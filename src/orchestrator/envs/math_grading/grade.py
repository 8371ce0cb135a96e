"""Grading one reply against one right answer, which is a choice, a word or mathematics."""

import functools
import re
from dataclasses import replace
from typing import Any

from math_verify import LatexExtractionConfig, parse
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from orchestrator.envs.math_grading.comparison import are_same, num_values
from orchestrator.envs.math_grading.extraction import as_latex, final_answer, plain
from orchestrator.envs.math_grading.units import unit_of, without_unit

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
        return _says(reply, words.casefold())
    if (gold := _gold(answer)) is None:
        raise ValueError(f"math-verify finds no mathematics in the answer {answer[:80]!r}")
    marked = final_answer(reply, num_values(gold))
    if marked is not None and "".join(marked.split()) == "".join(answer.split()):
        return True
    if marked is not None and len({unit_of(marked), unit_of(answer)} - {None}) > 1:
        return False
    given = _unmarked(reply) if marked is None else _parsed(as_latex(marked))
    try:
        return given is not None and bool(timeout(SECONDS)(are_same)(gold, given, tolerance))
    except (TimeoutException, Exception):  # sympy can raise anything on what a model writes
        return False


@functools.lru_cache(1024)
def _gold(answer: str) -> Any:
    return _unmarked(answer) if len(re.findall(r"(?<![\\{])\b[A-Za-z]{2,} ", answer)) > 3 else _parsed(as_latex(answer))


def _parsed(latex: str) -> Any:
    """Whole or not at all: a part of an answer is another answer. What sympy cannot read stays text."""
    return next(iter(parse(rf"\boxed{{{without_unit(latex)}}}", [_WHOLE], extraction_mode="first_match")), None)


def _unmarked(text: str) -> Any:
    """A text that marks no answer is one as a whole, or else ends with it."""
    if not re.search(r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}|\n", text):
        return _parsed(as_latex(text))
    last = re.search(r"-?(?:[\d.]+ \\times 10\^\{[-+]?\d+\}|[\d.]*\s*\\(?:sqrt|d?frac|pi)[^\s$]*)(?=\D*$)", text)
    if last and "$" not in text and r"\(" not in text:  # math-verify sees LaTeX only between delimiters
        return _parsed(as_latex(last[0]))
    return next(iter(parse(re.sub("(?i)answer", "result", text))), None)  # it would prefer "the answer is not 3"


def _without_markup(text: str) -> str:
    return " ".join(re.sub(r"\\(?:text|math)[a-z]*|\\[ ,()\[\]]|[{}$*_`]", " ", text).split()).strip(" .!")


def _choice_in(reply: str) -> str | None:
    """None also if it names several."""
    marked = final_answer(reply)
    text = re.sub(r"\(\s+|\s+\)", lambda match: match[0].strip(), _without_markup(marked or reply))
    text = re.sub(r"^(?:option|choice)\s+", "", text, flags=re.IGNORECASE)
    if re.match(rf"\(?{_CHOICE}\)?\s*(?:[,/&]|or\b|and\b)\s*(?:or |and )?\(?{_CHOICE}\b", text):
        return None
    first = re.match(rf"\(({_CHOICE}|[a-j])\)|({_CHOICE})(?:[).:,]|$| -| \()|([a-j])$", text)
    named = {
        a or b for a, b in re.findall(rf"(?<!\w)\(?({_CHOICE})\)|\b(?i:option|choice) (?:is )?\(?({_CHOICE})\b", text)
    }
    if first and (marked or len(named) <= 1):
        return next(filter(None, first.groups())).upper()
    if marked and (bare := re.match(r"([B-HJ]) ", text)):  # A and I are words too
        return bare[1]
    return named.pop() if len(named) == 1 else None


def _says(reply: str, words: str) -> bool:
    marked = final_answer(reply)
    text = _without_markup(marked or reply).casefold()
    is_first = re.match(rf"{re.escape(words)}(?:$|[,.;:!] (?!or\b))", text)
    is_last = re.search(rf"(?<!not )(?<!n't )(?<! or )(?<![\w/-]){re.escape(words)}\W*$", text)
    opposite = {"yes": "no", "no": "yes", "true": "false", "false": "true"}.get(words)
    is_taken_back = opposite and re.search(rf"\b{opposite}\W*$", text)
    return bool(is_last or (is_first and not is_taken_back))
