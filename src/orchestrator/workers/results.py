"""What comes back from the user's code: a signature when it loads, and a result for each call."""

import sys
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from shared.errors import SandboxError
from shared.runtime.logs import encodable
from shared.runtime.redaction import hide

LATE, LOST, NO_WORKER = "took more than", "lost its worker", "got no new worker"  # how such failures begin


@dataclass(frozen=True)
class Result:
    """A call's value, or why it has none."""

    value: Any = None
    failure: str | None = None  # such as "raised KeyError: 'a'"
    seconds: float = field(default=0.0, compare=False)  # that the call took in its worker
    traceback: str = field(default="", compare=False)  # of what it raised
    is_lost: bool = field(default=False, compare=False)  # with its sandbox, or a worker that others may have shared

    def __post_init__(self) -> None:
        if self.failure:  # it may quote a key, and is stored, or shown to the model
            object.__setattr__(self, "failure", hide(self.failure))

    @property
    def is_late(self) -> bool:
        return LATE in (self.failure or "").partition(": ")[0]

    def said_of(self, subject: str) -> Self:
        """With the subject of the sentence before its failure."""
        return replace(self, failure=f"{subject} {self.failure}") if self.failure else self

    @property
    def was_cut_short(self) -> bool:
        """The code was cut short, and did not raise."""
        return self.is_late or self.is_lost


def describe_error(error: BaseException) -> dict[str, Any]:
    """The fields of its Result. The traceback begins in the user's code."""
    said = str(error)
    if (pydantic := sys.modules.get("pydantic")) and isinstance(error, pydantic.ValidationError):  # slow to import
        said = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    fields = {
        "failure": f"raised {type(error).__name__}: {said}"[:1000],
        "traceback": "".join(traceback.format_exception(type(error), error, frames)).rstrip()[-4000:],
    }
    return {name: encodable(text) for name, text in fields.items()} | {"is_lost": isinstance(error, SandboxError)}


def as_number(result: Result) -> Result:
    if result.failure:
        return result
    if not isinstance(result.value, int | float):
        return Result(failure="returned None" if result.value is None else f"returned {result.value!r:.60}, no number")
    is_finite = abs(result.value) < 1e30  # false for NaN too; the trainer computes in float32
    return Result(float(result.value)) if is_finite else Result(failure=f"returned {result.value!r:.60}")


def as_reward(result: Result, num_turns: int) -> tuple[Result, tuple[float, ...]]:
    """A number, or the sum of a list with one for each turn, and then also those."""
    if not isinstance(result.value, list):
        return as_number(result), ()
    if result.value and not num_turns:
        said = f"returned {result.value!r:.60}, but a number for each turn needs calls that came one after the other"
        return Result(failure=said), ()
    if len(result.value) != num_turns:
        return Result(
            failure=f"returned {result.value!r:.60}, not one number, or one for each of {num_turns} turns"
        ), ()
    numbers = [as_number(Result(each)) for each in result.value]
    if failed := next((each for each in numbers if each.failure), None):
        return failed, ()
    return Result(sum(each.value for each in numbers)), tuple(each.value for each in numbers)


def as_list(result: Result, size: int) -> list[Result]:
    if isinstance(result.value, list) and len(result.value) == size:
        return [Result(value) for value in result.value]
    return [Result(failure=result.failure or f"returned {result.value!r:.60}, not a list of {size} numbers")] * size


@dataclass(frozen=True)
class Signature:
    """The names of a function's parameters."""

    required: list[str]
    optional: list[str]
    takes_all: bool
    factory_args: list[str] | None = None  # if a factory has made the function: those of a reward's `args` that it got

    @property
    def names(self) -> list[str]:
        return self.required + self.optional
