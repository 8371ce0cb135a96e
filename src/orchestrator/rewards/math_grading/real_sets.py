"""Sets of real numbers, which an inequality, set-builder notation and a union of intervals all describe."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy

from orchestrator.rewards.math_grading.comparison import are_same

Parse = Callable[[str], Any]

_VARIABLE = r"(?:[a-zA-Z]|\\(?:alpha|beta|theta|lambda|mu|omega|varphi|phi))(?:_\{?\w\}?|\([a-z]\))?"
_BUILDER = re.compile(rf"\\\{{\s*({_VARIABLE})\s*(?:\\in\s*\\mathbb\s*\{{?R\}}?\s*)?(?:\||:)(.*)\\\}}")
_OR, _AND, _COMMA = r",?\s*\bor\b", r",?\s*\band\b", "[,;]"
_SIGNS = [
    (r"\\(?:left|right|middle|big|Big|q?quad)(?![a-zA-Z])|\\[ ,;:!]|~", " "),
    (r"\\text\w*\{\s*(and|or|all)\s*\}", r" \1 "),
    (r"^[A-Za-z ,]*\b(?:is|are|all)\b:?", ""),  # "the solution is"
    (r"\\(?:mid|vert)(?![a-zA-Z])", "|"),
    (r"\\le(?:q|qslant)?(?![a-zA-Z])|<=", "\u2264"),
    (r"\\ge(?:q|qslant)?(?![a-zA-Z])|>=", "\u2265"),
    (r"\\neq?(?![a-zA-Z])|!=", "\u2260"),
    (r"\\lt(?![a-zA-Z])", "<"),
    (r"\\gt(?![a-zA-Z])", ">"),
]
_RELATION = re.compile("([<>=\u2264\u2265\u2260])")
_MIRRORED = str.maketrans("<>\u2264\u2265", "><\u2265\u2264")
_SOLUTIONS: dict[str, Callable[[Any], Any]] = {  # of `x SIGN bound`
    "<": lambda bound: sympy.Interval.open(-sympy.oo, bound),
    ">": lambda bound: sympy.Interval.open(bound, sympy.oo),
    "\u2264": lambda bound: sympy.Interval(-sympy.oo, bound),
    "\u2265": lambda bound: sympy.Interval(bound, sympy.oo),
    "\u2260": lambda bound: sympy.Reals - sympy.FiniteSet(bound),
    "=": sympy.FiniteSet,
}


@dataclass(frozen=True)
class _RealSet:
    members: Any
    variables: frozenset[str] = frozenset()  # that it is a condition on


class _Unreadable(Exception):
    """The text is no set of reals in a form that is known here."""


def are_same_sets(answer: str, stated: str, parse: Parse, tolerance: float) -> bool | None:
    """None unless both are such sets, and one of them is written as a condition."""
    texts = [answer, stated]
    for pattern, replacement in _SIGNS:
        texts = [re.sub(pattern, replacement, text).strip() for text in texts]
    if not any(re.search("[<>\u2264\u2265\u2260]", text) or _BUILDER.fullmatch(text) for text in texts):
        return None
    try:
        gold, given = (_read(text, parse) for text in texts)
    except _Unreadable:
        return None
    ours, theirs = (each.members.args if each.members.is_Union else [each.members] for each in (gold, given))
    return (
        len(gold.variables | given.variables) <= 1
        and len(ours) == len(theirs)
        and all(any(type(a) is type(b) and are_same(a, b, tolerance) for b in theirs) for a in ours)
    )


def _read(text: str, parse: Parse) -> _RealSet:
    """A comma stands for "and", unless no number is in all parts."""
    if builder := _BUILDER.fullmatch(text):
        inner = _read(builder[2].strip(), parse)
        if inner.variables != {builder[1]}:
            raise _Unreadable
        return _RealSet(inner.members)
    for connective in (_OR, _AND, _COMMA):
        if len(texts := _split_outside_brackets(connective, text)) > 1:
            parts = [_read(each.strip(), parse) for each in texts]
            if len(variables := frozenset().union(*(part.variables for part in parts))) > 1:
                raise _Unreadable
            members = sympy.Intersection(*(part.members for part in parts))
            if connective == _OR or (connective == _COMMA and members.is_empty):
                members = sympy.Union(*(part.members for part in parts))
            return _RealSet(members, variables)
    if _RELATION.search(text):
        return _solutions(text, parse)
    named = re.fullmatch(rf"({_VARIABLE})\s*\\in(?![a-zA-Z])(.*)", text)
    return _RealSet(_evaluated(parse(named[2] if named else text)), frozenset(named.groups()[:1] if named else ()))


def _split_outside_brackets(separator: str, text: str) -> list[str]:
    pieces, depth, start = [], 0, 0
    for match in re.finditer(rf"([(\[{{])|([)\]}}])|{separator}", text):
        depth += bool(match[1]) - bool(match[2])
        if not (depth or match[2]):
            pieces.append(text[start : match.start()])
            start = match.end()
    return [*pieces, text[start:]]


def _solutions(chain: str, parse: Parse) -> _RealSet:
    """Of `x < b`, `a < x` or `a < x < b`."""
    pieces = [piece.strip() for piece in _RELATION.split(chain)]
    places = [place for place in {3: (0, 2), 5: (2,)}.get(len(pieces), ()) if re.fullmatch(_VARIABLE, pieces[place])]
    if len(places) == 2:  # as in x < a, or in x < e
        places = [place for place in places if pieces[place] in ("x", "y", "z", "t")]
    if len(places) != 1:
        raise _Unreadable
    [place] = places
    sides = [(pieces[place - 1].translate(_MIRRORED), pieces[place - 2])] if place else []
    sides += [(pieces[place + 1], pieces[place + 2])] if place + 1 < len(pieces) else []
    bounds = {sign: parse(bound) for sign, bound in sides}
    for bound in bounds.values():
        if not isinstance(bound, sympy.Expr) or pieces[place].lower() in map(str, bound.free_symbols):
            raise _Unreadable
    if len(bounds) < len(sides):
        raise _Unreadable
    sets = [_SOLUTIONS[sign](bound.doit()) for sign, bound in bounds.items()]
    if len(sets) == 2 and all(each.is_Interval for each in sets):  # sympy cannot intersect them if a bound is a letter
        lower, upper = sorted(sets, key=lambda each: each.end != sympy.oo)
        if lower.end == sympy.oo and upper.start == -sympy.oo:
            sets = [sympy.Interval(lower.start, upper.end, lower.left_open, upper.right_open)]
    return _RealSet(sympy.Intersection(*sets), frozenset([pieces[place]]))


def _evaluated(members: Any) -> Any:
    """With touching intervals joined, and complements taken."""
    if isinstance(members, sympy.Interval):
        return sympy.Interval(members.start.doit(), members.end.doit(), members.left_open, members.right_open)
    if isinstance(members, sympy.Union | sympy.Intersection | sympy.Complement):
        return members.func(*map(_evaluated, members.args))
    if isinstance(members, sympy.FiniteSet) and all(isinstance(each, sympy.Expr) for each in members.args):
        return sympy.FiniteSet(*(each.doit() for each in members.args))
    raise _Unreadable
