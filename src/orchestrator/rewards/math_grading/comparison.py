"""Whether two answers that math-verify has parsed are the same.

math-verify rounds numbers to six decimal places, which makes all small ones equal. So numbers are compared here, and
everything else goes to it with its decimals made exact.
"""

from decimal import Decimal
from typing import Any

import sympy
from math_verify import verify
from sympy.core.function import AppliedUndef

MIN_ROUNDED_DIGITS = 4  # 0.3333 is a third, and 0.333 is not
FLOAT_DIGITS = 15  # a decimal of this many digits was printed from a float, and stands for a number near it


def are_same(gold: Any, given: Any, tolerance: float) -> bool:
    if (wanted := _by_name(gold)) and (found := _by_name(given)):
        return wanted.keys() == found.keys() and all(are_same(wanted[name], found[name], tolerance) for name in wanted)
    if _in_order(gold) or _in_order(given):
        gold, given = _as_point(gold), _as_point(given)
    if isinstance(gold, sympy.Eq) and isinstance(given, sympy.Eq):
        given = _with_arguments_of(gold, given)
        if gold.lhs == given.lhs:
            return are_same(gold.rhs, given.rhs, tolerance)
    else:
        gold, given = _value_of(gold), _value_of(given)
    if _is_number(gold) and _is_number(given):
        return any(_are_same_numbers(a, b, tolerance) for a, b in _readings(gold, given))
    if isinstance(gold, sympy.FiniteSet) and isinstance(given, sympy.FiniteSet):
        unmatched = _members(given)
        for member in _members(gold):
            index = next((i for i, each in enumerate(unmatched) if are_same(member, each, tolerance)), None)
            if index is None:
                return False
            del unmatched[index]
        return not unmatched
    if (ours := _in_order(gold)) and (theirs := _in_order(given)) and ours[0] == theirs[0]:
        return all(are_same(a, b, tolerance) for a, b in zip(ours[1], theirs[1], strict=True))
    gold, given = _exact(gold), _exact(given)
    return bool(verify(gold, given)) and _agree_at_a_point(gold, given)


def num_values(answer: Any) -> int:
    return len(_members(answer)) if isinstance(answer, sympy.FiniteSet) else 1


def _members(values: Any) -> list[Any]:
    """As they were written, with any that is repeated."""
    return list(getattr(values, "_unsorted_args", values.args))


def _by_name(answer: Any) -> dict[str, Any] | None:
    """The values of several unknowns, from `x = 1, y = 2` or `(x, y) = (1, 2)`."""
    pairs = []
    if isinstance(answer, sympy.FiniteSet) and all(isinstance(each, sympy.Eq) for each in answer.args):
        pairs = [each.args for each in _members(answer)]
    elif isinstance(answer, sympy.Eq) and (names := _in_order(answer.lhs)) and (values := _in_order(answer.rhs)):
        pairs = list(zip(names[1], values[1], strict=True)) if names[0] == values[0] else []
    named = {str(name): value for name, value in pairs if name.is_Symbol}
    return named if len(named) == len(pairs) > 1 else None


def _as_point(answer: Any) -> Any:
    """Beside a tuple, `y = 2, x = 1` is (1, 2)."""
    if not (named := _by_name(answer)):
        return answer
    are_coordinates = isinstance(answer, sympy.FiniteSet) and named.keys() <= set("xyz")
    return sympy.Tuple(*(named[name] for name in (sorted(named) if are_coordinates else named)))


def _with_arguments_of(gold: Any, given: Any) -> Any:
    """`f(t) = 2t` defines the same function as `f(x) = 2x`."""
    ours, theirs = gold.lhs, given.lhs
    if not (isinstance(ours, AppliedUndef) and ours.func == theirs.func and len(ours.args) == len(theirs.args) == 1):
        return given
    [new], [old] = ours.args, theirs.args
    return given.xreplace({old: new}) if new.is_Symbol and old.is_Symbol and not given.has(new) else given


def _value_of(answer: Any) -> Any:
    """`x = 5`, `f(2) = 5` and `2 + 3 = 5` all give 5."""
    last = getattr(answer, "_unsorted_args", [answer])[-1] if isinstance(answer, sympy.And) else answer
    is_value = isinstance(last, sympy.Eq) and (
        last.lhs.is_Symbol or isinstance(last.lhs, AppliedUndef) or _is_number(last.lhs)
    )
    return last.rhs if is_value else answer


def _is_number(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix and not value.free_symbols


def _in_order(answer: Any) -> tuple[object, list[Any]] | None:
    """The shape and the members of a tuple, an interval or a matrix."""
    if isinstance(answer, sympy.Interval):
        is_pair = answer.left_open and answer.right_open  # (1, 2) is parsed as an interval
        return 2 if is_pair else ("interval", answer.left_open, answer.right_open), [answer.start, answer.end]
    if isinstance(answer, sympy.Tuple):
        return len(answer), list(answer)
    return (answer.shape, list(answer)) if isinstance(answer, sympy.MatrixBase) else None


def _readings(gold: Any, given: Any) -> list[tuple[Any, Any]]:
    """Where only one has a percent sign, 25% is both 0.25 and 25. But 0.5 is a share itself, so 0.5% is only 0.005."""
    percent = sympy.UnevaluatedExpr(sympy.Rational(1, 100))
    if gold.has(percent) == given.has(percent):
        return [(gold, given)]
    unsigned = gold.xreplace({percent: 1}), given.xreplace({percent: 1})
    return [(gold, given)] if 0 < abs(unsigned[0].doit()) <= 1 else [(gold, given), unsigned]


def _are_same_numbers(gold: Any, given: Any, tolerance: float) -> bool:
    a, b = _exact(gold).doit(), _exact(given).doit()
    if a == b or not (a.is_finite and b.is_finite):
        return bool(a == b and a is not sympy.nan and a is not sympy.zoo)
    error = abs(a - b) if a.is_Rational and b.is_Rational else abs(sympy.N(a, 60) - sympy.N(b, 60))
    if error <= abs(sympy.N(a, 60)) * (tolerance or (0 if a.is_Rational and b.is_Rational else 1e-50)):
        return True
    if not (a.is_Rational and b.is_Rational) and 0 in (a, b):  # no error is small beside 0
        return bool(sympy.simplify(a - b) == 0)
    digits = [_digits_of(value) if written.has(sympy.Float) else None for written, value in ((gold, a), (given, b))]
    for own, other, other_digits in ((digits[0], b, digits[1]), (digits[1], a, digits[0])):
        if own and len(own.digits) >= MIN_ROUNDED_DIGITS and _is_endless(other, other_digits, own):
            return bool(error <= sympy.Rational(10) ** int(own.exponent) / 2)
    is_printed = [each is not None and len(each.digits) >= FLOAT_DIGITS for each in digits]
    return is_printed.count(True) == 1 and bool(error <= abs(a) * 1e-15)  # 0.30000000000000004 is 0.3


def _digits_of(value: Any) -> Any:
    """The digits and the last place of a number that is a decimal with a fraction."""
    if not value.is_Rational or value.is_Integer or not _terminates(value):
        return None
    return Decimal(str(sympy.N(value, 60))).normalize().as_tuple()


def _is_endless(value: Any, digits: Any, shorter: Any) -> bool:
    """Whether no decimal gives this number exactly, so that a rounded one has to do."""
    if digits is not None:
        return len(shorter.digits) < FLOAT_DIGITS <= len(digits.digits)
    return not (value.is_Rational and _terminates(value))


def _terminates(fraction: Any) -> bool:
    return bool(pow(10, fraction.q.bit_length(), fraction.q) == 0)


def _exact(answer: Any) -> Any:
    decimals = answer.atoms(sympy.Float) if hasattr(answer, "atoms") else ()
    return answer.xreplace({each: sympy.Rational(str(each)) for each in decimals}) if decimals else answer


def _agree_at_a_point(gold: Any, given: Any) -> bool:
    """A second opinion on two formulas, which holds however small their coefficients are."""
    if not all(isinstance(each, sympy.Expr) and not each.is_Matrix for each in (gold, given)):
        return True
    symbols = sorted(gold.free_symbols | given.free_symbols, key=str)
    if gold.is_Symbol or given.is_Symbol or gold.free_symbols != given.free_symbols:
        return True
    point = {symbol: sympy.Rational(13 + 4 * index, 7) for index, symbol in enumerate(symbols)}
    a, b = (sympy.N(each.subs(point).doit(), 30) for each in (gold, given))
    return not (a.is_finite and b.is_finite) or bool(abs(a - b) <= 1e-20 * abs(a))
