import re

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def counted(completion: str, answer: int) -> float:
    """1 if the reply's first number, as a digit or a word, is the answer."""
    found = re.search(rf"\d+|\b(?:{'|'.join(WORDS)})\b", completion.lower())
    return float(bool(found) and found[0] in (str(answer), WORDS[answer]))
