"""A server's state, and every way in which it changes.

              ANSWERED          UPDATE_BEGAN         UPDATE_ENDED         UPDATE_BEGAN
UNREACHABLE -----------> WAITING -----------> JOINING -----------> SERVING -----------> UPDATING
                                                                      ^                    |
FAILED leads back to WAITING, and WENT_SILENT to UNREACHABLE.         `--- UPDATE_ENDED ---'
"""

from enum import Enum, auto


class ServerState(Enum):
    """Whether a server answers, and whether it may be given work."""

    UNREACHABLE = auto()  # it did not answer its last health check, or has had none
    WAITING = auto()  # it answers, but what it holds is not known
    JOINING = auto()  # it is being checked, and given the current weights
    SERVING = auto()
    UPDATING = auto()  # it is taking newer weights, and still takes requests

    @property
    def is_reachable(self) -> bool:
        return self is not ServerState.UNREACHABLE

    @property
    def is_in_service(self) -> bool:
        return self in (ServerState.SERVING, ServerState.UPDATING)

    @property
    def is_loading(self) -> bool:
        return self in (ServerState.JOINING, ServerState.UPDATING)


class Restart(Enum):
    """How far the restart of a server's process has come."""

    PENDING = auto()  # the old one is gone
    STARTING = auto()  # the new one loads its model


class ServerEvent(Enum):
    """What the orchestrator can learn about a server."""

    ANSWERED = auto()
    WENT_SILENT = auto()
    FAILED = auto()
    UPDATE_BEGAN = auto()
    UPDATE_ENDED = auto()


def transition(state: ServerState, event: ServerEvent) -> ServerState:
    match state, event:
        case ServerState.UNREACHABLE, ServerEvent.ANSWERED:
            return ServerState.WAITING
        case (_, ServerEvent.ANSWERED) | (ServerState.UNREACHABLE, ServerEvent.FAILED):
            return state
        case _, ServerEvent.WENT_SILENT:
            return ServerState.UNREACHABLE
        case _, ServerEvent.FAILED:
            return ServerState.WAITING
        case ServerState.WAITING, ServerEvent.UPDATE_BEGAN:
            return ServerState.JOINING
        case ServerState.SERVING, ServerEvent.UPDATE_BEGAN:
            return ServerState.UPDATING
        case ((ServerState.JOINING | ServerState.UPDATING), ServerEvent.UPDATE_ENDED):
            return ServerState.SERVING
    raise AssertionError(f"{event} cannot happen in {state}")
