import re


def correct(completion: str, answer: str, finish_reason: str) -> float:
    """A reward takes what it names: these, `prompt`, `messages`, or any column of the data.

    It returns a number, or None if the reply cannot be scored.
    """
    last_number = re.findall(r"-?\d+", completion)[-1:]
    return float(finish_reason == "stop" and last_number == [answer])
