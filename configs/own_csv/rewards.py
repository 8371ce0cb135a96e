import re


def correct(completion: str, answer: str, finish_reason: str) -> float:
    """1 if the reply ended by itself and the first number in it is the answer. A CSV's cells are text."""
    return float(finish_reason == "stop" and re.findall(r"\d+", completion)[:1] == [answer])


def brief(completions: list[str], **kwargs) -> list[float]:
    """Written as for TRL: it names `completions`, so it gets the whole group."""
    return [max(0.0, 1 - len(completion) / 60) for completion in completions]
