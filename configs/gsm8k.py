import re


def last_number(text: str) -> float | None:
    numbers = re.findall(r"(?:(?<![\d)])-)?\d+(?:\.\d+)?", re.sub(r"(?<=\d)(,|\{,\}|,\\!)(?=\d{3})", "", text))
    return float(numbers[-1]) if numbers else None


def correct(completion: str, answer: str, finish_reason: str) -> float:
    """1 if the reply ended by itself, and its boxed or else its last number is the one that ends the solution."""
    boxed = re.findall(r"\\boxed\{(.*)\}", completion)
    return float(finish_reason == "stop" and last_number(boxed[-1] if boxed else completion) == last_number(answer))
