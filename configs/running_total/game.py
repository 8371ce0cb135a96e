import re


class RunningTotal:
    """Each right total earns an equal part of 1. A wrong one ends the episode."""

    def reset(self, numbers: list[int]) -> str:
        self.numbers, self.num_added = numbers, 2
        return f"What is {numbers[0]} + {numbers[1]}?"

    def step(self, reply: str, finish_reason: str) -> tuple[str | None, float]:
        total = sum(self.numbers[: self.num_added])
        if finish_reason != "stop" or re.findall(r"\d+", reply)[-1:] != [str(total)]:
            return None, 0.0
        reward = 1 / (len(self.numbers) - 1)
        if self.num_added == len(self.numbers):
            return None, reward
        self.num_added += 1
        return f"And what is that + {self.numbers[self.num_added - 1]}?", reward
