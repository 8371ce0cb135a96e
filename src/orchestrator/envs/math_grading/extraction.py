"""Finding the final answer in a text."""

import re

from orchestrator.envs.math_grading.notation import DELIMITED, WORD

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$&]|\\[ ,;()\[\]]|\\q?quad|\\text\{|\}|and|or|[a-z](?:_\{?\d\}?)?\s*=)*")
_MARKER = re.compile(
    r"final answer\b[*_ ]*(?:is\b)?[*_ ]*:?|\banswer\b[*_ ]*(?:is\b[*_ ]*:?|:|=)"
    rf"|(?<!#)####(?!#)(?:(?=.*\s*\Z)|(?!.*{WORD}))"  # on the last line or with no words, since it is also a heading
    r"|^A:(?=.*\s*\Z)",
    re.IGNORECASE | re.MULTILINE,
)


def final_answer(text: str, num_values: int = 1) -> str | None:
    """What the text marks as its answer, if it does: in answer tags, in boxes, or after a phrase, in that order.

    `num_values` is how many the right answer has, each of which may have a box of its own.
    """
    if "</answer>" in text or "<answer>" in text:
        inside = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
        return final_answer(inside, num_values) or inside
    boxes = _boxes(text)
    after_boxes = text[boxes[-1][1] :] if boxes else text
    for match in reversed(list(_MARKER.finditer(after_boxes))):
        if _looks_like_an_answer(clause := _first_clause(after_boxes[match.end() :]), is_after_a_box=bool(boxes)):
            return clause
    if not boxes:
        return None
    first = max(0, len(boxes) - num_values)
    while first and _BETWEEN_BOXES.fullmatch(text[boxes[first - 1][1] : boxes[first][0]]):
        first -= 1  # "\boxed{2} or \boxed{5}" is one answer with two values
    contents = [content for _, _, content in boxes[first:]]
    return ", ".join(contents if len(contents) == num_values else dict.fromkeys(contents))


def _boxes(text: str) -> list[tuple[int, int, str]]:
    """The start, end and content of each box that has any."""
    found: list[tuple[int, int, str]] = []
    for match in _BOX.finditer(text):
        if found and match.start() < found[-1][1]:
            continue
        if not text.startswith("{", match.end()):
            if bare := re.match(r"[^\s$]+", text[match.end() :]):
                found.append((match.start(), match.end() + bare.end(), bare[0]))
            continue
        depth = 0
        for brace in re.compile(r"\\.|[{}]").finditer(text, match.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                content = text[match.end() + 1 : brace.start()].strip()
                found += [(match.start(), brace.end(), content)] * bool(content)
                break
        else:
            break  # it never closes
    return found


def _first_clause(text: str) -> str:
    text = re.sub(r"^(?:[\s:]|\*\*)*", "", text[:2000])
    if (block := DELIMITED.match(text)) and "\n" in block[0]:
        return block[0]
    return re.split(r"\n|(?<=[.!])(?<!\\right\.)\s+(?=[A-Z])", text)[0].strip()


def _looks_like_an_answer(clause: str, *, is_after_a_box: bool) -> bool:
    """Not so "the answer is correct". Only a bare number takes a box back."""
    if is_after_a_box:
        return re.fullmatch(r"[*$\s]*-?[\d.,/]+[*$\s.]*", clause) is not None
    is_remark = re.match(r"(?:not|correct|right|wrong|consistent|reasonable|verified|step)\b", clause, re.IGNORECASE)
    return bool(clause) and not is_remark
