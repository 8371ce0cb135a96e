"""The unit after a number. It is no part of the value, but two different ones make two different answers."""

import re

_SPELLINGS = [
    *("m meter metre", "cm centimeter centimetre", "mm millimeter millimetre", "km kilometer kilometre"),
    *("nm nanometer nanometre", "ft foot feet", "inch inches", "yd yard", "mi mile", "g gram", "kg kilogram"),
    *("mg milligram", "lb pound", "oz ounce", "s sec second", "ms millisecond", "min minute", "h hr hour", "day"),
    *("week", "month", "year", "L liter litre", "mL ml milliliter millilitre", "dollar", "cent", "J joule", "kJ"),
    *("eV", "keV", "MeV", "N newton", "kN", "W watt", "kW", "V volt", "mV", "A", "mA", "K kelvin", "Hz", "kHz"),
    *("MHz", "Pa", "kPa", "atm", "mol mole", "mph"),
]
_UNITS = {
    each: line.split()[0]
    for line in _SPELLINGS
    for word in line.split()
    for each in {word, word + "s" * (len(word) > 1)}
}
_SPACE = r"(?:\s|~|\\[ ,;!])"
_POWER = r"(?:\^\{?-?\d\}?)?"
_TYPESET = rf"\\(?:text|mathrm|mbox|textrm|operatorname)\s*\{{(?![ ]*[ei]\}})(?:[^{{}}\d]|\^\{{?-?\d\}}?)*\}}{_POWER}"
_LONG, _SHORT = "|".join(each for each in _UNITS if len(each) > 1), "".join(each for each in _UNITS if len(each) == 1)
_TYPED = rf"(?:{_LONG}|(?<![\d}}])[{_SHORT}])\b{_POWER}"  # one letter is a unit only after a space: 3m is a product
_AT_THE_END = re.compile(rf"(?:(?<=[\d}}])|(?<=\\pi))(?:(?:{_SPACE}|/|\\cdot)*(?:{_TYPESET}|{_TYPED}))+\s*$")


def without_unit(latex: str) -> str:
    return _AT_THE_END.sub("", latex)


def unit_of(answer: str) -> str | None:
    """The first word after the last number, if it is a known unit."""
    words = re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]+", re.split(r"(?<![\^{-])\d", answer)[-1])
    return _UNITS.get(words[0]) if words else None
