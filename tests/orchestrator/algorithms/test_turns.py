"""Rewards that stay with their turns, from the environment and the reward to each token's advantage."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.algorithms.grpo import GRPO
from orchestrator.buffer.groups import Group, State
from orchestrator.rollouts.records import from_record, to_record
from orchestrator.rollouts.rollout import Rollout, TokenSequence
from orchestrator.rollouts.tokens import TokenPayload
from orchestrator.rollouts.turns import discounted_sums, turn_arrays
from shared.errors import InputError
from tests.orchestrator.algorithms.test_grpo import assign
from tests.orchestrator.buffer.test_buffer import make_config
from tests.orchestrator.envs.agents.test_roles import AGENT, ASK
from tests.support.scripted import ScriptedServer, play, text_of

CODE = """
class Game:
    def reset(self):
        return "go"
    def step(self, reply):
        return (None if reply == "end" else "on"), len(reply)

def each(messages):
    return [10 * message["content"].count("a") for message in messages if message["role"] == "assistant"]
def in_a_dict(messages):
    return {"reward": each(messages), "other": 1}
def for_the_group(completions):
    return [each(own) for own in completions]
def whole(completion):
    return 100
def too_few(completion):
    return [1, 2]
def declines(completion):
    return [1, None, 2]
"""


def play_game(tmp_path, *rewards):
    tables = [{"function": f"code.py:{name}", "weight": weight} for name, weight in rewards]
    env = {"environment": "code.py:Game", "reward": tables, "system_prompt": "Play."}
    [rollout] = play(tmp_path, env, ["a", "baab", "end"], code=CODE, once=True)
    return rollout


@pytest.mark.parametrize("name", ["each", "in_a_dict", "for_the_group"])
def test_a_turn_has_its_tokens_and_its_rewards_and_the_last_has_those_of_the_episode(tmp_path, name):
    rollout = from_record(to_record(play_game(tmp_path, (name, 0.5), ("whole", 1))))
    assert turns_in(rollout) == [("a", 1 + 5), ("baab", 4 + 10), ("end", 3 + 100)]
    assert (rollout.reward, rollout.reward_parts) == (123, {"environment": 8, name: 30, "whole": 100})


def test_a_list_that_does_not_fit_the_turns_fails_and_earlier_turns_then_earn_nothing(tmp_path):
    rollout = play_game(tmp_path, ("too_few", 1))
    assert rollout.failure == "the reward returned [1, 2], not one number, or one for each of 3 turns"
    assert [turn.reward for turn in rollout.turns] == [0, 0, 0]


def test_none_for_one_turn_declines_the_rollout(tmp_path):
    assert play_game(tmp_path, ("declines", 1)).reward is None


def turns_in(rollout):
    sampled = np.concatenate([each.token_ids[each.positions] for each in rollout.payload.sequences])
    return [(text_of(sampled[turn.start : turn.end]).removesuffix("</s>"), turn.reward) for turn in rollout.turns]


CALLS = f"""{ASK}
def run(result):
    first = ask("one", "z")
    ask("two", "y")
    ask("one", "z", first, "x")
    ask("two", "w")
    ask("one", "v")
    return result
def each(num_turns):
    return [100 * (turn + 1) for turn in range(num_turns)]
"""
REPLIES = ["a", "bb", "ccc", "dd", "e"]


def test_an_agents_rewards_follow_the_order_of_its_calls_and_not_of_its_sequences(tmp_path):
    env = AGENT | {"reward": "code.py:each"}
    [rollout] = play(tmp_path, env, REPLIES, code=CALLS, row={"result": [1, 2, 3, 4, 5]})
    assert turns_in(rollout) == [("a", 101), ("bb", 202), ("ccc", 303), ("dd", 404), ("e", 505)]
    assert len(rollout.payload.sequences) == 4


def test_a_role_has_its_own_turns_and_the_shared_rewards_go_to_its_latest(tmp_path):
    result = {"roles": {"one": [1, 2, 3], "two": 7}, "reward": [10, 20, 30, 40, 50]}
    one, two = play(tmp_path, AGENT, REPLIES, code=CALLS, row={"result": result})
    assert turns_in(one) == [("a", 1 + 10 + 20), ("ccc", 2 + 30 + 40), ("e", 3 + 50)]
    assert turns_in(two) == [("bb", 10 + 20 + 30), ("dd", 7 + 40 + 50)]


def test_an_agents_list_that_does_not_fit_its_calls_fails(tmp_path):
    [rollout] = play(tmp_path, AGENT, REPLIES, code=CALLS, row={"result": [1, 2]}, once=True)
    assert rollout.failure == "the agent returned [1, 2], not one number, or one for each of 5 turns"


OVERLAPPING = f"""{ASK}
from concurrent.futures import ThreadPoolExecutor
def run(result):
    ask("one", "first")
    list(ThreadPoolExecutor().map(ask, ["one", "two"], ["long question", "short"]))
    ask("one", "last")
    return result
"""


class Overlapping(ScriptedServer):
    """Answers the second and third call only once it has both."""

    async def generate(self, prompt, sampling):
        self.both = getattr(self, "both", None) or asyncio.Barrier(2)
        if "first" not in text_of(prompt) and "last" not in text_of(prompt):
            await self.both.wait()
        self.replies = iter([text_of(prompt).split()[1][:2]])
        return await super().generate(prompt, sampling)


def test_calls_that_overlap_get_no_list_of_rewards_and_an_order_by_their_content(tmp_path):
    def result(value):
        return play(tmp_path, AGENT, [], code=OVERLAPPING, row={"result": value}, server=Overlapping(), once=True)

    assert "needs calls that came one after the other" in result([1, 2, 3, 4])[0].failure
    assert turns_in(result(5)[0]) == [("fi", 0), ("sh", 0), ("lo", 0), ("la", 5)]
    one, _ = result({"roles": {"one": [1, 2, 3], "two": [4]}})
    assert turns_in(one) == [("fi", 1), ("lo", 2), ("la", 3)]


def test_where_each_turn_is_one_token_a_function_that_takes_turns_still_answers_for_those(tmp_path):
    (tmp_path / "own.py").write_text("def f(turns): return [[turn['reward'] for turn in own] for own in turns]")
    three = replace(episode(0, 0).payload, arrays=turn_arrays([(2, 3), (0, 1), (1, 2)], [1, 2, 3]))
    rollout = replace(episode(0), payload=three, reward=6.0)
    first, _ = assign(tmp_path, [rollout, episode(0)], function=f"{tmp_path}/own.py:f")
    assert first.payload.arrays["advantages"].tolist() == [2, 3, 1]


def episode(*rewards):
    """Turn n has n + 1 tokens."""
    ends = np.cumsum(range(len(rewards) + 1)).tolist()
    sequence = TokenSequence.of_prompt([0]).with_sampled(np.ones(ends[-1], np.int32), np.zeros(ends[-1], np.float32))
    arrays = turn_arrays([(ends[n], ends[n + 1]) for n in range(len(rewards))], rewards)
    return Rollout(TokenPayload("", "", (sequence,), arrays), "stop", float(sum(rewards)), num_turns=len(rewards))


def advantages(group, **keys):
    return [np.asarray(each).tolist() for each in GRPO(make_config(advantage=keys)).advantages(group)]


def by_token(*of_turns):
    return pytest.approx(np.repeat(of_turns, range(1, len(of_turns) + 1)).tolist(), abs=1e-5)


def test_a_worked_example():
    # The returns are [3, 4, 8], [2, 0] and [1]. With the last ones kept, the turns' means are 2, 5/3 and 3.
    found = advantages([episode(1, 0, 8), episode(2, 0), episode(1)], discount=0.5)
    assert found == [by_token(1, 7 / 3, 5), by_token(0, -5 / 3), by_token(-1)]


def test_equal_sums_differ_by_turn_and_equal_returns_give_exactly_0():
    assert advantages([episode(1, 0), episode(0, 1)], discount=1) == [by_token(0, -0.5), by_token(0, 0.5)]
    first, second = advantages([episode(0.1, 0.2, 0.3), episode(0.3, 0.2, 0.1)], discount=1, normalize=True)
    assert first[0] == second[0] == 0


def test_no_discount_lifts_a_failure_above_another_rollout():
    failed = replace(episode(5, 5, 5), reward=-4.0, failure="it broke the reward")
    other, own = advantages([episode(-4, 0, 0), failed], discount=0.5)
    assert all(np.array(own) <= other) and own[-1] < 0


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(-9, 9)), min_size=2, max_size=6), st.booleans())
def test_with_a_reward_only_at_the_end_and_no_discount_it_is_grpo(episodes, normalize):
    group = [episode(*[0] * (length - 1), reward) for length, reward in episodes]
    by_turn, plain = advantages(group, discount=1, normalize=normalize), advantages(group, normalize=normalize)
    assert by_turn == [pytest.approx([each] * rollout.size) for each, rollout in zip(plain, group, strict=True)]


@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(0, 1)), max_size=40))
def test_discounted_sums_follow_their_recurrence(steps):
    expected = [0.0]
    for value, discount in reversed(steps):
        expected.insert(0, value + discount * expected[0])
    found = discounted_sums([value for value, _ in steps], [discount for _, discount in steps])
    assert found.tolist() == pytest.approx(expected[:-1], abs=1e-9)


def test_a_function_of_ones_own_sees_the_turns_and_may_answer_for_each(tmp_path):
    code = "def f(turns): return [[t['reward'] + 10 * t['start'] + 100 * t['end'] for t in own] for own in turns]"
    (tmp_path / "own.py").write_text(code)
    group = assign(tmp_path, [episode(1, 2, 3), episode(4)], function=f"{tmp_path}/own.py:f")
    assert [each.payload.arrays["advantages"].tolist() for each in group] == [by_token(101, 312, 633), by_token(104)]


def test_a_batch_is_normalised_role_by_role():
    roles = zip("abab", (1, 10, 3, 90), strict=True)
    rollouts = [replace(episode(0), role=role, advantage=advantage) for role, advantage in roles]
    algorithm, group = GRPO(make_config(advantage={"normalize_batch": True})), Group(0, None, State.SENT, 0, rollouts)
    found = [each.advantages[0] for each in asyncio.run(algorithm.to_samples([group], None))]
    assert found == pytest.approx(np.array([-1, -1, 1, 1]) / 2**0.5)


@pytest.mark.parametrize("role", ["", "rare"])
def test_an_episode_that_named_no_role_and_a_role_that_is_alone_are_normalised_with_all(role):
    pairs = zip(["a", "a", role], (1, 3, -1), strict=True)
    rollouts = [replace(episode(0), role=role, advantage=advantage) for role, advantage in pairs]
    algorithm, group = GRPO(make_config(advantage={"normalize_batch": True})), Group(0, None, State.SENT, 0, rollouts)
    assert asyncio.run(algorithm.to_samples([group], None))[2].advantages[0] == pytest.approx(-1)


def test_a_discount_that_a_function_would_ignore_is_refused(project):
    with pytest.raises(InputError, match="discount has no effect"):
        project.config("--advantage.discount 0.9 --advantage.function rewards.py:many_a")
