import pytest

from orchestrator.servers.state import ServerEvent, ServerState, transition
from orchestrator.servers.weights import WeightsId, WeightsKind, has_published_weights


def after(*events):
    state = ServerState.UNREACHABLE
    for event in events:
        state = transition(state, ServerEvent[event])
    return state


@pytest.mark.parametrize("state", ServerState)
@pytest.mark.parametrize("fault", [ServerEvent.FAILED, ServerEvent.WENT_SILENT])
def test_after_any_fault_a_server_comes_back_only_by_joining(state, fault):
    state = transition(transition(state, fault), ServerEvent.ANSWERED)
    assert state is ServerState.WAITING and transition(state, ServerEvent.UPDATE_BEGAN) is ServerState.JOINING
    with pytest.raises(AssertionError):
        transition(state, ServerEvent.UPDATE_ENDED)


def test_a_server_takes_requests_during_an_update_but_not_while_it_joins():
    events = ["ANSWERED", "UPDATE_BEGAN", "UPDATE_ENDED", "UPDATE_BEGAN", "ANSWERED", "UPDATE_ENDED"]
    assert [after(*events[:end]).is_in_service for end in range(7)] == [False] * 3 + [True] * 4


def test_a_label_tells_the_history_and_whether_the_published_weights_are_in_place():
    ours = WeightsId("ab12", 2, 7)
    others = [WeightsId("cd34", 2, 7), WeightsId("ab12", 3, 7), WeightsId("ab12", 2, 7, num_loads=1)]
    assert ours.label not in ("default", *(each.label for each in others))
    adapter = WeightsId("ab12", 2, 7, kind=WeightsKind.ADAPTER)
    assert list(map(has_published_weights, ("default", adapter.label, ours.label))) == [True, True, False]
