"""What comes back from the user's code: a signature when it loads, and a result for each call."""

from dataclasses import dataclass
from typing import Any

LATE, LOST, NO_WORKER = "took more than", "lost its worker", "got no new worker"  # how such failures begin


@dataclass(frozen=True)
class Result:
    """A call's value, or why it has none."""

    value: Any = None
    failure: str | None = None  # such as "raised KeyError: 'a'"
    seconds: float = 0.0  # that plain code took

    @property
    def is_late(self) -> bool:
        return (self.failure or "").startswith(LATE)

    @property
    def is_mishap(self) -> bool:
        """The same call might succeed another time."""
        return self.is_late or (self.failure or "").startswith((LOST, NO_WORKER, "was killed"))


def as_number(result: Result) -> Result:
    if result.failure:
        return result
    if not isinstance(result.value, int | float):
        return Result(failure="returned None" if result.value is None else f"returned {result.value!r:.60}, no number")
    is_finite = abs(result.value) < 1e30  # false for NaN too; the trainer computes in float32
    return Result(float(result.value)) if is_finite else Result(failure=f"returned {result.value!r:.60}")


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

    @property
    def names(self) -> list[str]:
        return self.required + self.optional
