import asyncio

import pytest

from orchestrator.environment import with_advantages
from orchestrator.rewards import Reward, Score
from shared.errors import InputError
from shared.teardown import Teardown
from tests.orchestrator.test_buffer import rollouts


def score_all(tmp_path, source, completions, timeout=30):
    (tmp_path / "reward.py").write_text(source)

    async def main():
        async with Teardown() as teardown:
            reward = Reward(f"{tmp_path}/reward.py:f", timeout, tmp_path / "log", teardown)
            await reward.start()
            return await asyncio.gather(*(reward({"completion": each, "unused": 1}) for each in completions))

    return asyncio.run(main())


def test_a_reward_may_use_signals_print_and_import_its_neighbours(tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 2")
    (tmp_path / "shared.py").write_text("raise SystemExit('a neighbour must not shadow a package')")
    source = """
import signal, neighbour, shared.errors
def f(completion, scale=3):
    signal.signal(signal.SIGALRM, print); signal.alarm(5); signal.alarm(0)
    print("noise")
    return len(completion) * neighbour.VALUE * scale
"""
    assert score_all(tmp_path, source, ["a", "bb"]) == [Score(6), Score(12)]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_what_is_no_number_is_a_failure_and_never_zero(tmp_path, kind):
    values = ["None", "float('nan')", "1 / 0", "'1'", "True"]
    scores = score_all(tmp_path, f"{kind} f(completion): return eval(completion)", values)
    assert [score.value for score in scores] == [None, None, None, None, 1.0]
    assert scores[2].failure == "the reward raised ZeroDivisionError: division by zero"


def test_a_reward_that_spins_or_dies_fails_alone(tmp_path):
    calls = ["1", "re.match('(a+)+b', 'a' * 99)", "2", "os._exit(3)", "3", "os.kill(os.getpid(), 9)", "4"]
    scores = score_all(tmp_path, "import os, re\ndef f(completion): return eval(completion)", calls, timeout=1)
    assert [score.value for score in scores] == [1, None, 2, None, 3, None, 4]
    assert [score.failure for score in scores[1::2]] == [
        "the reward took more than 1 s",
        "the reward lost its worker, which exited with code 3",
        "the reward lost its worker, which was killed by SIGKILL",
    ]


def test_async_calls_are_open_together_and_time_out_alone(tmp_path):
    source = """
import asyncio
barrier = asyncio.Barrier(20)
async def f(completion):
    await (asyncio.sleep(99) if completion == "slow" else barrier.wait())
    return 1
"""
    scores = score_all(tmp_path, source, ["slow", *"x" * 20], timeout=1)
    assert scores == [Score(failure="the reward took more than 1 s"), *[Score(1)] * 20]


@pytest.mark.parametrize(
    ("source", "message"), [("def g(): ...", "no function 'f'. It defines: g"), ("import absent", "No module named")]
)
def test_a_reward_that_does_not_load_is_named(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        score_all(tmp_path, source, [])


def test_an_unscored_rollout_is_outside_the_baseline_and_equal_rewards_give_exactly_zero():
    assert [each.advantage for each in with_advantages(rollouts(1, None, 0))] == [0.5, None, -0.5]
    assert [each.advantage for each in with_advantages(rollouts(0.1, 0.1, 0.1))] == [0, 0, 0]
