"""The unit after a number. It is no part of the value, but two different ones make two different answers."""

import re
from collections import Counter

from orchestrator.envs.math_grading.notation import CHANGES_THE_VALUE

_SPELLINGS = [
    *("m meter metre", "cm centimeter centimetre", "mm millimeter millimetre", "km kilometer kilometre"),
    *("nm nanometer nanometre", "ft foot feet", "inch inches", "yd yard", "mi mile", "g gram", "kg kilogram"),
    *("mg milligram", "lb pound", "oz ounce", "s sec second", "ms millisecond", "min minute", "h hr hour", "day"),
    *("week", "month", "year", "L liter litre", "mL ml milliliter millilitre", "dollar", "cent", "J joule", "kJ"),
    *("cal", "kcal", "eV", "keV", "MeV", "GeV", "N newton", "kN", "W watt", "kW", "V volt", "mV", "A", "mA"),
    *("K kelvin", "Hz", "kHz", "MHz", "GHz", "Pa", "kPa", "atm", "mol mole", "mph", "am AM", "pm PM"),
]
_UNITS = {
    spelling: line.split()[0]
    for line in _SPELLINGS
    for word in line.split()
    for spelling in (word, word + "s" * (len(word) > 2))
}
_NEVER_A_PRODUCT = "cm|mm|km|kg|ml|mL|ft|lbs?|Hz|eV|mph"  # 5cm has a unit, and 2mg is a product

_SPACE = r"(?:\s|~|\\[ ,;!])"
_POWER = r"\^\{?-?\d\}?"
_SYMBOL = rf"\\(?:text|mathrm|mbox|textrm)\s*\{{(?! *[eixyz]\}})(?:[^{{}}\d]|{_POWER})*\}}(?:{_POWER})?"
_TYPESET = rf"(?:{_SYMBOL}|\\mu(?={_SPACE}*\\)|(?<=[ ,;~])\\Omega|\\frac\{{{_SYMBOL}\}}\{{{_SYMBOL}\}})"
_NAME = rf"(?:{'|'.join(_UNITS)})\b"
_TYPED = (
    rf"(?:{_SPACE}+{_NAME}|(?:{_NEVER_A_PRODUCT})\b)(?:{_POWER})?(?:(?:/| per ){_NAME}(?:{_POWER})?| {_NAME}{_POWER})*"
)
_AFTER_A_FORMULA = re.compile(
    rf"([^_]*?(?:[\d}}]|\\pi|\\circ))((?:(?:{_SPACE}|/|\\cdot)*{_TYPESET})+| +(?:{_NEVER_A_PRODUCT})(?:{_POWER})?)\s*"
)
_AFTER_A_NUMBER = re.compile(rf"((?:\w\s*=\s*)?-?[\d.,]*\d(?:\s*\\(?:times|cdot)\s*10\^\{{?-?\d+\}}?)?)({_TYPED})\s*")


def without_unit(latex: str) -> str:
    match = len(latex) < 300 and (_AFTER_A_NUMBER.fullmatch(latex) or _AFTER_A_FORMULA.fullmatch(latex))
    return match[1] if match and not CHANGES_THE_VALUE.search(match[2]) else latex


def are_different_units(one: str, other: str) -> bool:
    units = [_unit_of(answer) for answer in (one, other)]
    return all(units) and units[0] != units[1]


def _unit_of(answer: str) -> Counter[str] | None:
    """Each unit's power, if all the words after the last number are known units."""
    tail = re.sub(r"\\[a-zA-Z]+|\.", "", re.split(r"(?<![\^{-])\d", answer)[-1])
    powers, sign = Counter[str](), 1
    for name, power in re.findall(r"(/|[a-zA-Z]+)\}?(?:\^\{?(-?\d))?", tail):
        if name in ("/", "per"):
            sign = -1
        elif name in _UNITS and r"\frac{\text" not in answer:
            powers[_UNITS[name]] += sign * int(power or 1)
        else:
            return None
    return powers
