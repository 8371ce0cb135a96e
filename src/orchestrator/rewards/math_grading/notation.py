"""Writing an answer so that math-verify reads it as a person would."""

import re
from collections.abc import Callable

DELIMITED = re.compile(r"\$\$?([^$]+)\$\$?(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
# English, and not a command, a function or a product such as mgh or abc.
WORD = (
    r"(?<![\\\w])(?!(?:sqrt|sin|cos|tan|log|exp|abcd?)\b)"
    r"(?:[A-Za-z][a-z]*[aeiou][a-z]+|[A-Za-z][a-z]+[aeiou]|[aeiouAEIOU][a-z]{3,}|and|all|is|of|to|[Ii]n|[Ii]t|[Ss]o|[Ww]e)\b"
)

_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": r" \times ", "\u00b7": r" \cdot ", "\u03c0": r" \pi ", "\u00b1": r" \pm "}
    | {"\u221e": r" \infty ", "\u2264": r" \le ", "\u2265": r" \ge ", "\u00b0": r"^\circ ", "\u2248": r" \approx "}
    | {"\u2260": r" \ne ", "\u2208": r" \in ", "\u222a": r" \cup ", "\u2200": r" \forall ", "\u211d": r"\mathbb{R}"}
    | {"\u2103": r"^\circ C", "\u2109": r"^\circ F"}
    | {"\u00a0": " ", "\u202f": " "}
)
_SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079\u207b"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_WORDS = re.compile(rf"{WORD}(?![^{{}}]*\}})")  # outside braces
_VERB = re.compile(r"\b(?:is|are|was|were|has|have|had|equals|be|gets?|gives?)\b(?=.*[\d\\])")
_REASON = re.compile(r"[,;]?\s+(?:because|since|which|as|when|where|given)\s|(?<=[\d}]) *, (?:and )?not\s")
_REMARK = re.compile(
    r"(?:[,;\s]|\\[ ,;]|\\q?quad)*+\(?(?:\\text\{[ ,(]*)?(?:\b(?:for|where|with)\b|\\forall)|,(?=[^,=]*\\in\b)"
)
_LETTERS = r"[a-zA-Z](?: ?(?:,|and) ?[a-zA-Z])*"
_SORT = r"(?:(?:an?|any|some|arbitrary|positive|real|natural|numbers?|reals|integers?|constants?|values?|of)\b ?)"
_SAYS_WHAT_LETTERS_ARE = re.compile(
    rf"(?:(?:for (?:all|any|every|each)|\\forall|,|for|where|with) ?(?!some [a-z]$){_SORT}*(?:{_LETTERS})?"
    rf"(?: ?\\in [RZQNC](?: ?\^ ?[+*])?| ?(?:>|\\geq?) ?[01]| (?:is|are) {_SORT}+)?)"
)
_COUNTS = [
    *("zero", "one first", "two second", "three third", "four fourth", "five fifth", "six sixth", "seven seventh"),
    *("eight eighth", "nine ninth", "ten tenth", "eleven eleventh", "twelve twelfth"),
    *(f"{stem}teen {stem}teenth" for stem in ("thir", "four", "fif", "six", "seven", "eigh", "nine")),
    "twenty twentieth",
]
NUMBER_WORDS = {word: str(number) for number, words in enumerate(_COUNTS) for word in words.split()}
_ORDINAL = re.compile(
    r"(?<![\d./{^])(\d+)(?P<raised>\^\{)?\^?(?P<set>\s?\\(?:text|math)[a-z]*\{\s*)?-?(?P<ending>st|nd|rd|th)\b"
    r"(?(set)\})(?(raised)\})"
)
CHANGES_THE_VALUE = re.compile(
    r"\b(?:root|squared|cubed|half|twice|times|plus|minus|divided|power|not|or|than|least|most|below|above"
    r"|never|except|anything but|wrong|incorrect"
    r"|out of|dozens?|halves|thirds?|quarters?|(?:four|fif|six|eigh|ten|hundred|thousand)ths?)\b"
)


def plain(text: str) -> str:
    """With Unicode's mathematics as LaTeX, and 2.5e7 as a product."""
    digits = str.maketrans(_SUPERSCRIPTS, "0123456789-")
    text = re.sub(f"[{_SUPERSCRIPTS}]+", lambda match: f"^{{{match[0].translate(digits)}}}", text.translate(_SYMBOLS))
    text = re.sub("\u221a\\s*(?:\\(([^()]*)\\)|([\\d.]*\\d|[a-z]))", r"\\sqrt{\1\2}", text)
    text = re.sub(r"(?<=\d)\s*[x*]\s*10\^\(?([-+]?\d+)\)?", r" \\times 10^{\1}", text)
    text = re.sub(r"(?<=\d)\s*x\s*10\^", r" \\times 10^", text)
    text = re.sub(r"\^([-+]\d+|\d{2,})", r"^{\1}", text)
    return re.sub(r"(?<![\w.])(\d+(?:\.\d*)?|\.\d+)[eE]([-+]?)0*(\d+)(?![\w^])", r"\1 \\times 10^{\2\3}", text)


def without_markup(text: str) -> str:
    return " ".join(re.sub(r"\\(?:text|math)[a-z]*|\\[ ,()\[\]]|[{}$*_`]", " ", text).split()).strip(" .!")


def without_ordinals(text: str) -> str:
    """9th is 9, but 9st is a product."""

    def number(match: re.Match[str]) -> str:
        ending = "th" if match[1][-2:-1] == "1" else {"1": "st", "2": "nd", "3": "rd"}.get(match[1][-1], "th")
        return match[1] if match["ending"] == ending else match[0]

    return _ORDINAL.sub(number, text)


def statement(answer: str) -> str:
    """A short answer without its delimiters, and without a reason or a remark after it."""
    for word, power in _SCALES.items():
        scale = rf"(?<=\d)\$?[\s\\]*(?:text\{{\s*{word}\b[^}}]*\}}|{word}\b)"
        answer = re.sub(scale, rf" \\times 10^{{{power}}}", answer)
    answer = DELIMITED.sub(lambda match: f" {next(filter(None, match.groups()))} ", answer.replace(r"\$", ""))
    answer = _without_quantifier(re.sub(r"\*\*|__|`|\$|\\displaystyle", " ", answer))
    return _REASON.split(answer)[0].strip().rstrip(".")


def as_latex(answer: str) -> str | None:
    """The mathematics of a short answer, without the words around it. None if those words change its value."""
    answer = _with_braces(without_ordinals(statement(answer)))
    answer = NUMBER_WORDS.get(without_markup(answer).lower(), answer)
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    if re.search(rf"\d-{WORD}", answer):  # a name such as 2-butanol
        return rf"\text{{{answer}}}"
    if _WORDS.search(answer):
        answer = answer.rpartition("=")[2]
        if CHANGES_THE_VALUE.search(answer):
            return None
        starts_with_words = _WORDS.match(answer.lstrip())  # then the value follows a verb: "all 6 have 42 in 3 days"
        clause = _VERB.split(answer)[-1] if starts_with_words else answer
        values = [piece.strip(" ,:;").rstrip(".") for piece in _WORDS.split(clause) if re.search(r"\d|\\", piece)]
        if len(values) > 1 and starts_with_words and clause == answer:
            return None
        answer = values[0] if values else answer
    return answer.strip()


def with_cases_apart(latex: str) -> str:
    """math-verify reads M as m. Where both occur, M gets a name of its own."""

    def renamed(match: re.Match[str]) -> str:
        has_both_cases = match[0].lower() in letters and match[0].isupper()
        return f"{{{match[0].lower()}_{{0{ord(match[0])}}}}}" if has_both_cases else match[0]

    token = r"\\(?:text|math|begin|end)[a-z]*\{[^{}]*\}|\\[a-zA-Z]+|[a-zA-Z]"
    letters = set(re.findall(token, latex))
    return re.sub(token, renamed, latex)


def _without_quantifier(answer: str) -> str:
    """An equation says as much without "for all x" or "where c is a constant", but not without "for all x > 7"."""
    head = answer[:300].partition("=")[0]
    for match in _REMARK.finditer(answer[:300], len(head)) if not re.search(r"[<>]|\\[lgn]e", head) else ():
        remark = without_markup(re.sub(r"\\q?quad|\\;|[()]", " ", answer[match.start() :]))
        if _SAYS_WHAT_LETTERS_ARE.fullmatch(re.sub(r"^[,; ]+(?=for|wh|wi|\\for)", "", remark)):
            return answer[: match.start()]
    return answer


def _with_braces(latex: str) -> str:
    """TeX needs none around an argument of one token, as in \\frac{a+b}c. math-verify does."""
    for command in reversed(list(re.finditer(r"\\[dtc]?(?:frac|binom)(?![a-zA-Z])|\\sqrt\[\w+\]", latex))):
        place = command.end()
        for _ in range(1 if "sqrt" in command[0] else 2):
            if not (token := re.compile(r"\s*(\\[a-zA-Z]+|\w|\{)").match(latex, place)):
                break
            if token[1] != "{":
                latex = f"{latex[:place]}{{{token[1]}}}{latex[token.end() :]}"
            place = group_end(latex, latex.index("{", place)) or len(latex)
    return latex


def group_end(latex: str, start: int) -> int | None:
    """Just past the brace that closes the one at `start`."""
    depth = 0
    for brace in re.compile(r"\\.|[{}]").finditer(latex, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.end()
    return None


def _repeating_decimal(match: re.Match[str]) -> str:
    whole, fixed, repeated = match.groups()
    numerator = int(whole + fixed + repeated) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(repeated) + '0' * len(fixed)}}}"


_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"(?<=[\d}])\s+\((?=[^()\\]*\b[a-zA-Z]{3,}\b)(?![^()]*[-+^])[^()]*\)", ""),  # a remark
    (r"(?<=\d)(?:\\[,; ]| )(?=\d{3}(?!\d))", ""),  # between thousands
    (r"\\q?quad(?![a-zA-Z])", " "),
    (r"\\text\{\s*for all\s*\}\s*[a-z](?:\s*\\in\s*\\mathbb\{R\})?(?=[ ,]*\\text\{\s*(?:and|or)\b)", ""),
    (r",?\s*(?:\\text\{[ ,]*(?:and|or)\s*\}|\b(?:and|or)\b)\s*(?=[-\d\\(]|[a-zA-Z](?![a-z])[^=,]*(?:=|\\equiv))", ", "),
    (r"^(\w\(\w\)\s*=[^,=]*?)\\pm(?![a-zA-Z]|.*\\pm)([^,=]*)$", r"\1 + \2, \1 - \2"),  # two functions
    (r"\s*(?:\\text\{\s*(?:percent|\\?%)\s*\}|\bpercent\b|(?<!\\)%)", r"\\%"),
    (r"^([^,=]*\})\s*\\%$", r"(\1) \\cdot 1\\%"),  # math-verify takes the sign only after a numeral
    (r"(?<=\d)\s*(?:\^\{?\\circ\}?|\\degree)(?:\s|\\[ ,])*([CF])\b", r"^\\circ\\text{\1}"),
    (r"_\{\s*(?:\\(?:text|mathrm)\{\s*([a-zA-Z]+)\s*\}|\\(min|max))\s*\}(?=[^=]*=)", r"_{\1\2}"),  # part of a name
    (r"^\s*\\(?:min|max)(?![a-zA-Z])[^=]*=(?=[^=]*$)", ""),
    (r"^\s*(?:\\text\{\s*)?[Aa]ll real(?:s| numbers)\s*\}?$", r"\\mathbb{R}"),
    (r"\b(?:negative|(?<![\d}] )minus)\s+(?=[\d\\])", "-"),
    (r"^\s*\\text(?:bf)?\{\s*(-?[\d.,]+)\s*\}\s*$", r"\1"),
    (r"^\s*\\text(?:bf)?\{\s*(?:\([A-J]\)\s*\}(?:\s|\\ )*|[A-Za-z ]+\}\s*=)", ""),  # a choice's letter, or a name
    (r"\\varnothing", r"\\emptyset"),
    (r"^(.*(?:\d\}?|\\pi))\s*\\approx.*", r"\1"),
    (r"^\s*\\approx", ""),
    (r"\\approx", "="),
    (r"^\s*(?:m?\\angle\s*[A-Z]+|\\overline\{[A-Z]+\}|[A-Z]{2,3})\s*=(?=[^=]*$)", ""),  # a name from geometry
    (r"(?<![\d.])(\d{0,30})\.(\d{0,30})\\overline\{(\d{1,30})\}", _repeating_decimal),
    (r"^\d+(?:\s*:\s*\d+){2,}$", lambda match: f"({match[0].replace(':', ',')})"),  # not a chain of divisions
]
