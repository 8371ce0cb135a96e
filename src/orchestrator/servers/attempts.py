"""Whose fault it is when a group does not get through, and whether it gets another attempt."""

from dataclasses import dataclass

from orchestrator.servers.engine import RequestRefused
from shared.errors import TandemError

LOSSES_BEFORE_ALONE = 2
MAX_CHARGES, MAX_CHARGES_IF_DETERMINISTIC = 2, 5


@dataclass
class Attempts:
    """One group's attempts so far.

    A server that fails under many groups is no evidence against any of them. But one of them may be what brings servers
    down, so a group that keeps meeting such failures runs alone. Only what it then causes by itself is charged to it.
    """

    name: str  # of its problem
    is_deterministic: bool
    _num_losses: int = 0
    _num_charges: int = 0

    @property
    def must_run_alone(self) -> bool:
        return self._num_losses >= LOSSES_BEFORE_ALONE

    def note_lost_server(self, error: Exception) -> None:
        if self.must_run_alone:
            self.charge(f"servers fail on it even when it runs alone: {error}")
        self._num_losses += 1

    def charge(self, reason: str, *, is_worth_another: bool = True) -> None:
        """Raises RequestRefused if that was its last attempt. A deterministic run stops, since luck may be at play."""
        self._num_charges += 1
        if self.is_deterministic:
            if self._num_charges >= MAX_CHARGES_IF_DETERMINISTIC:
                raise TandemError(
                    f"{self.name} failed {self._num_charges} times, and a deterministic run may not leave out what "
                    f"could succeed another time. The last cause: {reason}"
                )
        elif self._num_charges >= MAX_CHARGES or not is_worth_another:
            raise RequestRefused(reason)
