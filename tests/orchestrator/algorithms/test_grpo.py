import asyncio
from dataclasses import replace
from unittest import mock

import pytest

from orchestrator.algorithms.loading import open_algorithm
from orchestrator.workers.pool import WorkerPools
from shared.runtime.teardown import Teardown
from tests.orchestrator.buffer.test_buffer import make_config, rollouts


def assign(tmp_path, group, **advantage):
    async def main():
        async with Teardown() as teardown:
            config = make_config(advantage=advantage)
            with mock.patch("orchestrator.algorithms.base.open_environments", return_value=[{}, {}]):
                algorithm = await open_algorithm(config, config.env, WorkerPools(tmp_path / "log", teardown))
            return await algorithm.assign_advantages(group)

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("rewards", "normalize", "expected"),
    [
        ((1, None, 0), False, [0.5, None, -0.5]),
        ((0, 2, 4), True, [-1, 0, 1]),
        ((0.1, 0.1, 0.1), False, [0, 0, 0]),
        ((0.1, 0.1, 0.1), True, [0, 0, 0]),
    ],
)
def test_worked_examples(tmp_path, rewards, normalize, expected):
    found = [each.advantage for each in assign(tmp_path, rollouts(*rewards), normalize=normalize)]
    assert found == pytest.approx(expected, abs=1e-5 * any(expected))


def test_a_function_of_ones_own_sees_only_scored_rollouts(tmp_path):
    (tmp_path / "own.py").write_text("def f(rewards, lengths): return [r - max(rewards) - lengths[0] for r in rewards]")
    group = assign(tmp_path, rollouts(1, None, 3), function=f"{tmp_path}/own.py:f")
    assert [each.advantage for each in group] == [-3, None, -1]


def test_a_masked_rollout_stays_in_the_baseline(tmp_path):
    whole, cut = rollouts(1, 0)
    group = assign(tmp_path, [whole, replace(cut, finish_reason="length")], mask_truncated=True)
    assert [(each.advantage, each.is_masked) for each in group] == [(0.5, False), (-0.5, True)]


@pytest.mark.parametrize(("value", "said"), [("[1, 2]", "not a list of 1 numbers"), ("[None]", "returned None")])
def test_advantages_by_token_that_do_not_fit_fail_their_rollout(tmp_path, value, said):
    (tmp_path / "own.py").write_text(f"def f(rewards): return [[0.5], {value}, 2]")
    first, second, third = assign(tmp_path, rollouts(1, 2, 3), function=f"{tmp_path}/own.py:f")
    assert (first.advantage, second.reward, third.advantage) == (0.5, None, 2) and second.failure.endswith(said)
