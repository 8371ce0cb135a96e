"""Tools with state: the methods of a class that is made for each episode."""

import json

import pytest

from shared.errors import InputError
from tests.orchestrator.envs.test_episodes import call
from tests.support.scripted import play

COUNTER = """
from pathlib import Path
class Counter:
    def __init__(self, answer):
        self._goal, self._total = int(answer), 0
    {kind} add(self, amount: int) -> int:
        "Add to the total."
        self._total += amount
        return self._total
    def reward(self):
        return self._total == self._goal
    {kind} close(self):
        with Path(__file__).with_name("closed").open("a") as file:
            print(self._total, file=file)
"""
ENV = {"tools": ["code.py:Counter"], "max_open_episodes": 1}


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_each_episode_has_an_instance_of_its_own_which_is_closed(tmp_path, kind):
    replies = [call("add", amount=3), call("add", amount="4"), "done", call("add", amount=5), call("close"), "done"]
    first, second = play(tmp_path, ENV, replies, code=COUNTER.format(kind=kind), n=2)
    [schema] = json.loads(first.payload.prompt.removeprefix("<s>tools: ").partition("</s>")[0])
    assert schema["function"]["name"] == "add" and list(schema["function"]["parameters"]["properties"]) == ["amount"]
    assert "tool: 7</s>" in first.payload.completion and "there is no tool 'close'" in second.payload.completion
    assert (first.reward_parts, second.reward) == ({"Counter": 1}, 0)
    assert (tmp_path / "closed").read_text().split() == ["7", "5"]
    assert [each.metrics for each in (first, second)] == [{"tools/calls": 2, "tools/errors": n} for n in (0, 1)]


def test_an_instance_is_closed_even_if_its_episode_is_cut_short(tmp_path):
    with pytest.raises(RuntimeError, match="StopIteration"):
        play(tmp_path, ENV, [call("add", amount=3)], code=COUNTER.format(kind="def"))
    assert (tmp_path / "closed").read_text() == "3\n"


@pytest.mark.parametrize(
    ("fault", "said"), [("time.sleep(9)", "took more than 1 s"), ("os._exit(1)", "lost its worker")]
)
def test_a_method_that_hangs_or_dies_fails_the_episode(tmp_path, fault, said):
    code = "import os, time" + COUNTER.format(kind="def").replace("self._total += amount", fault)
    [rollout] = play(tmp_path, ENV | {"turn_timeout": 1}, [call("add", amount=7), "done"], code=code, once=True)
    assert rollout.reward == 0 and rollout.failure.startswith(f"the tool `add` {said}")


def test_an_instance_that_cannot_be_made_fails_its_episode(tmp_path):
    [rollout] = play(tmp_path, ENV, [], code=COUNTER.format(kind="def"), row={"prompt": "hi", "answer": "x"}, once=True)
    assert rollout.reward is None and rollout.failure.startswith("`Counter` raised ValueError")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("def reward", "def _reward", "needs a `reward`"), ("self, answer", "self, goal", "has no column 'goal'")],
)
def test_a_mistake_is_named_at_the_start(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        play(tmp_path, ENV, [], code=COUNTER.format(kind="def").replace(old, new))
