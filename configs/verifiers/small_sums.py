"""A taskset for `verifiers`, small enough for a laptop."""

import re

import verifiers.v1 as vf

__all__ = ["SumsTaskset"]


class SumData(vf.TaskData):
    answer: str


class SumTask(vf.Task[SumData]):
    @vf.reward(weight=1.0)
    async def is_right(self, trace: vf.Trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply)[-1:] == [self.data.answer])


class SumsTaskset(vf.Taskset[SumTask, vf.TasksetConfig]):
    def load(self) -> list[SumTask]:
        pairs = [(a, b) for a in range(1, 7) for b in range(1, 7)]
        return [SumTask(SumData(prompt=f"What is {a} + {b}?", answer=str(a + b)), self.config.task) for a, b in pairs]
