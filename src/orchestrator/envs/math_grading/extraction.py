"""Finding the final answer in a text, and writing it so that math-verify reads it as a person would."""

import re

_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": r" \times ", "\u00b7": r" \cdot ", "\u03c0": r" \pi ", "\u00b1": r" \pm "}
    | {"\u221e": r" \infty ", "\u2264": r" \le ", "\u2265": r" \ge ", "\u00b0": r"^\circ", "\u00a0": " ", "\u202f": " "}
)
_SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079\u207b"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$&]|\\[ ,;()\[\]]|\\q?quad|\\text\{|\}|and|or|[a-z](?:_\{?\d\}?)?\s*=)*")
_FINAL_MARKER = re.compile(r"(?<!#)####(?!#)|final answer\b[*_ ]*(?:is\b)?[*_ ]*:?", re.IGNORECASE)
_MARKER = re.compile(r"\banswer\b[*_ ]*(?:is\b[*_ ]*:?|:|=)|^A:", re.IGNORECASE | re.MULTILINE)
_DELIMITED = re.compile(r"\$\$?([^$]+)\$\$?(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_WORD = r"(?<![\\a-zA-Z])(?!sqrt|sin|cos|tan|log|exp|ln|pi\b)[a-zA-Z]{2,}\b(?![^{}]*\})"


def plain(text: str) -> str:
    """With Unicode's mathematics as LaTeX, and 2.5e7 as a product."""
    digits = str.maketrans(_SUPERSCRIPTS, "0123456789-")
    text = re.sub(f"[{_SUPERSCRIPTS}]+", lambda match: f"^{{{match[0].translate(digits)}}}", text.translate(_SYMBOLS))
    text = re.sub("\u221a\\s*(?:\\(([^()]*)\\)|([\\d.]*\\d|[a-z]))", r"\\sqrt{\1\2}", text)
    text = re.sub(r"(?<=\d)\s*[x*]\s*10\^\(?([-+]?\d+)\)?", r" \\times 10^{\1}", text)
    text = re.sub(r"(?<=\d)\s*x\s*10\^", r" \\times 10^", text)
    text = re.sub(r"\^([-+]\d+|\d{2,})", r"^{\1}", text)
    return re.sub(r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]([-+]?)0*(\d+)(?![\w^])", r"\1 \\times 10^{\2\3}", text)


def final_answer(text: str, num_values: int = 1) -> str | None:
    """What the text marks as its answer, if it does: in answer tags, in boxes, or after a phrase, in that order.

    `num_values` is how many the right answer has, each of which may have a box of its own.
    """
    if "</answer>" in text or "<answer>" in text:
        inside = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
        return final_answer(inside, num_values) or inside
    boxes = _boxes(text)
    after_boxes = text[boxes[-1][1] :] if boxes else text
    for marker in (_FINAL_MARKER,) if boxes else (_FINAL_MARKER, _MARKER):
        for match in reversed(list(marker.finditer(after_boxes))):
            if _looks_like_an_answer(clause := _first_clause(after_boxes[match.end() :]), is_after_a_box=bool(boxes)):
                return clause
    if not boxes:
        return None
    first = max(0, len(boxes) - num_values)
    while first and _BETWEEN_BOXES.fullmatch(text[boxes[first - 1][1] : boxes[first][0]]):
        first -= 1  # "\boxed{2} or \boxed{5}" is one answer with two values
    return ", ".join(dict.fromkeys(content for _, _, content in boxes[first:]))


def as_latex(answer: str) -> str:
    """The mathematics of a short answer, without the words before it and the unit after it."""
    for word, power in _SCALES.items():
        answer = re.sub(
            rf"(?<=\d)\$?[\s\\]*(?:text\{{\s*{word}\b[^}}]*\}}|{word}\b)", rf" \\times 10^{{{power}}}", answer
        )
    answer = _DELIMITED.sub(lambda match: f" {next(filter(None, match.groups()))} ", answer.replace(r"\$", ""))
    answer = re.sub(r"\*\*|__|`|\$", " ", answer).strip().rstrip(".")
    answer = re.sub(r"(?<=[\d}])\s+\([^()\\]*[a-zA-Z]{2}[^()]*\)", "", answer)  # a remark
    answer = re.sub(r"(?<=\d)(?:\\[,; ]| )(?=\d{3}(?!\d))", "", answer)  # between thousands
    answer = re.sub(r",?\s*(?:\\text\{\s*(?:and|or)\s*\}|\b(?:and|or)\b)\s*(?=[-\d\\]|[a-z]\s*=)", ", ", answer)
    answer = re.sub(r"\s*\bpercent\b|(?<!\\)%", r"\\%", answer)
    if not re.search(r"\d|\\", answer) or (
        re.match(r"[-\w]*\(|.*[=^].*[a-z]{2}(?![a-z ])", answer) and " " not in answer
    ):
        return answer
    pieces = re.split(rf"(?:^|(?<=[\s(])){_WORD}", answer)
    found = next((piece for piece in pieces if re.search(r"\d|\\", piece)), answer)
    return found.strip(" ,:;(" if found.rstrip().endswith("(") else " ,:;").rstrip(".")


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
    if (block := _DELIMITED.match(text)) and "\n" in block[0]:
        return block[0]
    return re.split(r"\n|(?<=[.!])(?<!\\right\.)\s+(?=[A-Z])", text)[0].strip()


def _looks_like_an_answer(clause: str, *, is_after_a_box: bool) -> bool:
    """Not so a heading after ####, or "the answer is correct"."""
    if is_after_a_box:
        return re.fullmatch(r"[*$\s]*-?[\d.,/]+[*$\s.]*", clause) is not None
    is_remark = re.match(r"(?:not|correct|right|wrong|consistent|reasonable|verified|step)\b", clause, re.IGNORECASE)
    return bool(clause) and not is_remark
