import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.buffer.buffer import Buffer
from orchestrator.buffer.groups import State
from orchestrator.checkpoint import buffer_dataset
from shared.config import PoolsConfig
from tests.orchestrator.buffer.test_buffer import make_buffer, make_config, rollouts, simulate
from tests.orchestrator.checkpoint.test_buffer_dataset import ANSWERS, problems_for


def with_pools(**pools):
    config = make_config(bound=10_000, max_steps=10_000)
    config.buffer.pools = PoolsConfig(**pools)
    return config


def draw_and_score(buffer, count, mean_of):
    draws = []
    for _ in range(count):
        draws.append((group := buffer.admit(0)).draw)
        buffer.finish(group, rollouts(*[mean_of(group.draw.problem_id)] * 2))
    return draws


def test_pools_are_drawn_by_their_shares_and_each_problem_in_turn():
    buffer = make_buffer(with_pools(easy=1, normal=6, hard=3), size=30)

    def mean_of(problem_id):
        return [1.0, 0.5, 0.0][problem_id % 3]

    draw_and_score(buffer, 60, mean_of)
    assert buffer.pools["env0"].sizes == {"easy": 10, "normal": 10, "hard": 10}
    counts = Counter(draw.problem_id for draw in draw_and_score(buffer, 300, mean_of))
    assert counts == {problem_id: [3, 18, 9][problem_id % 3] for problem_id in range(30)}


@pytest.mark.parametrize("easy", [0, 0.1])
def test_an_empty_pool_is_no_error_even_if_only_one_with_no_share_is_left(easy):
    draws = draw_and_score(make_buffer(with_pools(easy=easy), size=5), 20, lambda problem_id: 1.0)
    assert {draw.problem_id for draw in draws[-5:]} == set(range(5)) and draws[-1].pool == "easy"


@pytest.mark.parametrize("before", [0, 3, 17])
def test_a_saved_buffer_draws_what_the_unbroken_one_would(tmp_path, before):
    config, means = with_pools(easy=0.3), random.Random(0)
    buffer = make_buffer(config, len(ANSWERS))
    draw_and_score(buffer, before, lambda problem_id: means.choice([0, 0.5, 1]))
    buffer_dataset.save(buffer.snapshot(), problems_for(buffer), tmp_path / "buffer")
    resumed = Buffer(config, buffer_dataset.load(tmp_path / "buffer"))
    assert draw_and_score(resumed, 30, lambda each: each / 4) == draw_and_score(buffer, 30, lambda each: each / 4)


@given(st.integers(0, 2**32), st.sampled_from([0, 0.8]))
def test_a_run_with_pools_keeps_the_bound_and_ends_after_its_epochs(seed, drop_rate):
    config = make_config(epochs=2)
    config.buffer.pools = PoolsConfig()
    _, buffer = simulate(config, random.Random(seed), drop_rate, resume_as=lambda: config)
    assert buffer.contents.next_draw == 14


def test_a_group_outside_the_band_is_replaced():
    config = make_config(bound=0, batch=1, max_steps=1)
    config.buffer.reward_band = (0.25, 0.75)
    buffer, states = make_buffer(config), []
    for rewards in ((0, 0.4), (1, 0.6), (0, 0.5)):
        buffer.finish(group := buffer.admit(0), rollouts(*rewards))
        states.append(group.state)
    assert states == [State.FILTERED, State.FILTERED, State.READY]
