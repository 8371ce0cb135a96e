"""What the rewards that hold a model have in common: batching their calls, and finding a label."""

import asyncio
import difflib
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from shared.errors import InputError
from shared.runtime.cores import num_cores

T = TypeVar("T")


class Batcher(Generic[T]):
    """Calls that arrive while the model is busy make up its next batch, whichever groups they belong to."""

    def __init__(self, score: Callable[[list[T]], list[Any]], batch_size: int) -> None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"batch_size should be a positive whole number, not {batch_size!r}")
        if "OMP_NUM_THREADS" not in os.environ:  # trainer and server have claimed the cores
            torch.set_num_threads(max(1, num_cores() // 4))
        self._score, self.batch_size = score, batch_size
        self._waiting: list[tuple[T, asyncio.Future[Any]]] = []
        self._scoring: asyncio.Task[None] | None = None

    async def __call__(self, item: T) -> Any:
        self._waiting.append((item, score := asyncio.Future[Any]()))
        if not self._scoring or self._scoring.done():
            self._scoring = asyncio.create_task(self._score_waiting())
        return await score

    async def _score_waiting(self) -> None:
        await asyncio.sleep(0.02)  # for the rest of the group
        while waiting := [call for call in self._waiting if not call[1].done()]:  # some may have run out of time
            items, futures = zip(*waiting[: self.batch_size], strict=True)
            self._waiting = waiting[self.batch_size :]
            batch = asyncio.create_task(asyncio.to_thread(self._score, list(items)))
            await asyncio.wait([batch])
            for index, future in enumerate(futures):
                if not future.done():
                    error = batch.exception()
                    future.set_exception(error) if error else future.set_result(batch.result()[index])


def label_index(label: str | None, labels: dict[int, str]) -> int | None:
    """None for a model with one output. ImageNet's labels list several names, as "tabby, tabby cat": any will do."""
    if label is None and len(labels) == 1:
        return None
    found = [index for index, names in labels.items() if label == names]
    found = found or [index for index, names in labels.items() if label in names.split(", ")]
    if len(found) != 1:
        near = [labels[index] for index in found] or difflib.get_close_matches(str(label), labels.values(), 3, 0)
        raise InputError(f"args.label should name one of the model's {len(labels)} labels, such as {near}")
    return found[0]


def scores_of(logits: torch.Tensor, label: int | None, problem_type: str | None) -> list[float]:
    """The label's score, as transformers' pipelines give it. A reward model's one output, with no label, is raw."""
    scores = logits.float()
    if problem_type == "multi_label_classification":
        scores = scores.sigmoid()
    elif problem_type != "regression" and label is not None:
        scores = scores.sigmoid() if scores.shape[1] == 1 else scores.softmax(-1)
    return list(scores[:, label or 0].tolist())
