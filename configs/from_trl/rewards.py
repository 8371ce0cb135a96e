import re
from statistics import fmean


def accuracy(completions: list[list[dict]], solution: list[str], **kwargs) -> list[float]:
    """1 if the first number after the prefill is the solution."""
    numbers = [re.findall(r"-?\d+", messages[0]["content"])[:1] for messages in completions]
    return [float(found == [right]) for found, right in zip(numbers, solution, strict=True)]


def one_sentence(completions: list[list[dict]], log_metric, **kwargs) -> list[float]:
    texts = [messages[0]["content"].strip() for messages in completions]
    log_metric("characters", fmean(map(len, texts)))
    return [float(text.endswith(".") and text.count(".") == 1) for text in texts]
