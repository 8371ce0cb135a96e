"""An agent's calls as conversations, for `tandem rollouts` and the report."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Turn:
    """One message. Those that the model sampled are the ones that were trained."""

    role: str
    text: str
    is_sampled: bool


def conversations_of(calls: list[dict[str, Any]]) -> list[tuple[str, list[Turn]]]:
    """Each with its title. A call that extends the one before it goes on in the same conversation."""
    conversations: list[tuple[str, list[Turn]]] = []
    for number, call in enumerate(calls, 1):
        if call["after"] != number - 1:
            origin = f"going on from reply {call['after']}" if call["after"] else "in a new conversation"
            conversations.append((f"From reply {number}, {origin}", []))
        *given, reply = call["messages"]
        conversations[-1][1].extend([*(_turn(each, False) for each in given), _turn(reply, True)])
    return conversations


def _turn(message: dict[str, Any], is_sampled: bool) -> Turn:
    calls = [call["function"] for call in message.get("tool_calls", [])]
    lines = [f"-> {call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
    return Turn(message["role"], "\n".join(filter(None, [message["content"], *lines])), is_sampled)
