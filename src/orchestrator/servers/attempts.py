"""Whose fault it is when a group does not get through, and whether it gets another attempt."""

from dataclasses import dataclass, field

from orchestrator.servers.engine import RequestFailed, RequestRefused
from orchestrator.servers.server import Server
from shared.errors import TandemError
from shared.runtime.logs import log

LOSSES_BEFORE_ALONE = 2
MAX_CHARGES, MAX_CHARGES_IF_DETERMINISTIC = 2, 5
MAX_SERVERS_TRIED = 4


@dataclass
class Attempts:
    """One group's attempts so far.

    A server that fails under many groups is no evidence against any of them. But one of them may be what brings servers
    down, so a group that keeps meeting such failures runs alone. Only what it then causes by itself is charged to it.
    A group that a server fails on goes to another next, since a server can be broken for all but tiny requests.
    """

    name: str  # of its problem
    is_deterministic: bool
    failed_on: list[Server] = field(default_factory=list)  # servers that stayed in service
    _num_losses: int = 0
    _num_charges: int = 0

    @property
    def must_run_alone(self) -> bool:
        return self._num_losses >= LOSSES_BEFORE_ALONE

    def choices(self, servers: list[Server]) -> list[Server]:
        """Those in service that it has not failed on, or else all in service."""
        in_service = [server for server in servers if server.weights]
        return [server for server in in_service if server not in self.failed_on] or in_service

    def note_failed_request(self, server: Server, error: RequestFailed, servers: list[Server]) -> None:
        self.failed_on += [server] * (server not in self.failed_on)
        has_untried = any(each not in self.failed_on for each in self.choices(servers))
        if error.is_turned_away:
            log.warning(f"A server keeps turning {self.name} away, which is sent again: {error}")
        elif has_untried and len(self.failed_on) < MAX_SERVERS_TRIED:
            self._num_charges = max(self._num_charges, 1)
        else:
            self.charge(str(error))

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
