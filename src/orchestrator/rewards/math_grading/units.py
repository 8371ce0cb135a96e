"""The unit after a number. It is no part of the value, but two different ones make two different answers."""

import re
from collections import Counter

from orchestrator.rewards.math_grading.notation import CHANGES_THE_VALUE

_SPELLINGS = [
    *("m meter metre", "cm centimeter centimetre", "mm millimeter millimetre", "km kilometer kilometre"),
    *("nm nanometer nanometre", "ft foot feet", "inch inches", "yd yard", "mi mile", "g gram", "kg kilogram"),
    *("mg milligram", "lb pound", "oz ounce", "s sec second", "ms millisecond", "min minute", "h hr hour", "day"),
    *("week", "month", "year", "L liter litre", "mL ml milliliter millilitre", "dollar", "cent", "J joule", "kJ"),
    *("cal", "kcal", "eV", "keV", "MeV", "GeV", "N newton", "kN", "W watt", "kW", "V volt", "mV", "A", "mA"),
    *("K kelvin", "Hz", "kHz", "MHz", "GHz", "Pa", "kPa", "atm", "mol mole", "mph", "am AM", "pm PM"),
    *("ton tonne", "gal gallon", "quart", "pint", "cup", "acre", "hectare", "decade", "century centuries", "ns", "kWh"),
    *("bit", "byte", "kB KB kilobyte", "MB megabyte", "GB gigabyte", "TB terabyte", "euro", "yen", "MJ", "MW", "MPa"),
    *("deg degree", "rad radian", "Celsius celsius", "Fahrenheit fahrenheit", "percent", "ohm", "psi"),
]
_UNITS = {
    spelling: line.split()[0]
    for line in _SPELLINGS
    for word in line.split()
    for spelling in (word, word + "s" * (len(word) > 2))
}
_NEVER_A_PRODUCT = "cm|mm|km|kg|ml|mL|ft|lbs?|Hz|eV|mph"  # 5cm has a unit, and 2mg is a product
_CURRENCIES, _TEMPERATURES = {"dollar", "cent", "euro", "yen", "lb"}, {"Celsius", "Fahrenheit"}
_POWERS = {"square": 2, "sq": 2, "cubic": 3}
_DEGREES = r"(?:\^\{?\\circ\}?|\\degree|\bdeg(?:rees?)?\b)"
_TO_THE_SCALE = r"(?:[\s{}]|\\[ ,]|\\text|\\mathrm)*"
_AS_WORDS = [
    (rf"{_DEGREES}{_TO_THE_SCALE}(?:C|[Cc]elsius|[Cc]entigrade)\b", " Celsius"),
    (rf"{_DEGREES}{_TO_THE_SCALE}(?:F|[Ff]ahrenheit)\b", " Fahrenheit"),
    (rf"{_DEGREES}(?={_TO_THE_SCALE}(?:K|[Kk]elvin)\b)", " "),
    (_DEGREES, " deg "),
    (r"\\?%", " percent "),
    (r"\\Omega", " ohm "),
    (r"\\mu(?![a-z])|[\u00b5\u03bc]|\bmicro", " micro "),
    (r"\bmph\b", "mi/h"),
    (r"\b([a-z]+) squared\b", r"\1^2"),
    *(
        (rf"{sign}\s*([\d.,]*\d)", rf"\1 {name} ")
        for sign, name in ((r"\$", "dollar"), ("\u20ac", "euro"), ("\u00a3", "pound"))
    ),
]

_SPACE = r"(?:\s|~|\\[ ,;!])"
_POWER = r"\^\{?-?\d\}?"
_SYMBOL = rf"\\(?:text|mathrm|mbox|textrm)\s*\{{(?! *[eixyz]\}})(?:[^{{}}\d]|{_POWER})*\}}(?:{_POWER})?"
_TYPESET = rf"(?:{_SYMBOL}|\\mu(?={_SPACE}*\\)|(?<=[ ,;~])\\Omega|\\frac\{{{_SYMBOL}\}}\{{{_SYMBOL}\}})"
_NAME = rf"(?:{'|'.join(_UNITS)})\b"
_TYPED = (
    rf"(?:{_SPACE}+{_NAME}|(?:{_NEVER_A_PRODUCT})\b)(?:{_POWER})?(?:(?:/| per ){_NAME}(?:{_POWER})?| {_NAME}{_POWER})*"
)
_AMOUNT = re.compile(rf"(?<![\d.])(\d+(?:\.\d+)?)(?:{_SPACE}|\\text\{{)+({_NAME})")
_AFTER_A_FORMULA = re.compile(
    rf"([^_]*?(?:[\d}}]|\\pi|\\circ))((?:(?:{_SPACE}|/|\\cdot)*{_TYPESET})+| +(?:{_NEVER_A_PRODUCT})(?:{_POWER})?)\s*"
)
_AFTER_A_NUMBER = re.compile(rf"((?:\w\s*=\s*)?-?[\d.,]*\d(?:\s*\\(?:times|cdot)\s*10\^\{{?-?\d+\}}?)?)({_TYPED})\s*")


def without_unit(latex: str) -> str:
    match = len(latex) < 300 and (_AFTER_A_NUMBER.fullmatch(latex) or _AFTER_A_FORMULA.fullmatch(latex))
    return match[1] if match and not CHANGES_THE_VALUE.search(match[2]) else latex


def are_different_units(stated: str, answer: str) -> bool:
    """A bare degree may be one of temperature, and a price may leave out what it is per."""
    amounts = [[(float(number), _UNITS[name]) for number, name in _AMOUNT.findall(each)] for each in (stated, answer)]
    if len({unit for _, unit in amounts[1]}) > 1 and sorted(amounts[0]) != sorted(amounts[1]):  # 2 hours 30 minutes
        return True
    units = [_unit_of(each) for each in (stated, answer)]
    for short, long in (units, units[::-1]):
        is_price = len(short) == 1 and short.keys() <= _CURRENCIES and short == +long
        if not short or is_price or (short == {"deg": 1} and long.keys() <= _TEMPERATURES):
            return False
    return units[0] != units[1]


def _unit_of(answer: str) -> Counter[str]:
    """Each unit's power, from the known units that follow the last number and a currency's sign before it."""
    text = answer.replace(r"\$", "$") if r"\$" in answer or answer.count("$") % 2 else answer.replace("$", " ")
    for pattern, replacement in _AS_WORDS:
        text = re.sub(pattern, replacement, text)
    tail = re.sub(r"\\[a-zA-Z]+|\.", "", re.split(r"(?<![\^{-])\d", text)[-1])
    powers, sign, factor, prefix = Counter[str](), 1, 1, ""
    for name, power in re.findall(r"(/|[a-zA-Z]+)\}?(?:\^\{?(-?\d))?", tail):
        if name in ("/", "per"):
            sign = -1
        elif name in _POWERS:
            factor = _POWERS[name]
        elif name == "micro":
            prefix = name
        elif name in _UNITS and r"\frac{\text" not in answer:
            powers[prefix + _UNITS[name]] += sign * factor * int(power or 1)
            factor, prefix = 1, ""
        else:
            return powers if sign > 0 or min(powers.values(), default=0) < 0 else Counter()
    return powers
