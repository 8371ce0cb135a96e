import re


def correct(completion: str, answer: str, finish_reason: str) -> float:
    """1 if the reply ended by itself and its last number is the answer."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", completion)
    return float(finish_reason == "stop" and bool(numbers) and float(numbers[-1]) == float(answer))
