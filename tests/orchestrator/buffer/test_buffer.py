import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.buffer.buffer import Buffer, BufferState, UndoLog
from orchestrator.buffer.groups import Draw, Group, State
from orchestrator.buffer.sampler import ProblemSampler
from orchestrator.rollouts.rollout import Rollout, TokenSequence
from orchestrator.rollouts.tokens import TokenPayload
from shared.config import Config


def make_config(bound=1, order="oldest", batch=2, weights=(1,), **fields):
    envs = [
        {"name": f"env{index}", "data": "-", "reward": "math", "weight": each} for index, each in enumerate(weights)
    ]
    buffer = {"max_staleness": bound, "order": order, "filter_equal_rewards": True}
    return Config(model={"name": "-"}, env=envs, buffer=buffer, groups_per_step=batch, **fields)


def make_buffer(config, size=7):
    return Buffer(
        config, BufferState({env.name: ProblemSampler.new(size, env.name, config.seed) for env in config.env})
    )


def rollouts(*rewards, length=1):
    sequence = TokenSequence.of_prompt([0]).with_sampled(np.zeros(length, np.int32), np.zeros(length, np.float32))
    payload = TokenPayload(sequences=(sequence,))
    return [Rollout(payload, "stop", each, failure="returned None" if each is None else None) for each in rewards]


def admit_all(buffer, version):
    return list(iter(lambda: buffer.admit(version), None))


def simulate(config, rng, drop_rate=0.0, sync_every=1, resume_as=None, size=7):
    """Take any enabled action at random until the run ends. Returns each step's groups and the last buffer."""
    buffer, running, steps, versions = make_buffer(config, size), [], [], [0, 0]
    admitted = set()
    while not buffer.is_finished:
        published = buffer.step - buffer.step % sync_every
        actions = [("finish", group) for group in running] + [("admit", 0), ("admit", 1), ("take", None)]
        actions += [("sync", index) for index, version in enumerate(versions) if version < published]
        actions += [("step", None)] * buffer.is_batch_sent
        rng.shuffle(actions)
        for action, subject in actions:
            if action == "admit":
                if not (group := buffer.admit(versions[subject])):
                    continue
                running.append(group)
                admitted.add(group.id)
            elif action == "take" and not buffer.take():
                continue
            elif action == "sync":
                versions[subject] = published
            elif action == "finish":
                running.remove(subject)
                fate = random.Random(subject.id).random()  # the same whatever the timing
                if rng.random() < 0.1:
                    buffer.release(subject)
                elif fate < drop_rate / 8:
                    buffer.fail(subject, "unlucky")
                else:
                    rewards = (0, 0) if fate < drop_rate else (0, 1, None)
                    buffer.finish(subject, rollouts(*rewards, length=rng.randint(1, 9)))
            elif action == "step":
                steps.append(buffer.commit_step())
                running = [group for group in running if group.state is State.RUNNING]
                trained = [group for group in steps[-1] if group.state is State.TRAINED]
                assert all(0 <= len(steps) - 1 - group.version <= config.buffer.max_staleness for group in trained)
                assert len(trained) == config.groups_per_step or (config.epochs and buffer.is_finished)
            break
        else:
            raise AssertionError("deadlock: the run is not finished and nothing can happen")
        if resume_as and rng.random() < 0.03:
            config = resume_as()
            buffer, running, versions = Buffer(config, buffer.snapshot()), [], [buffer.step] * 2
        contents = buffer.contents
        known = [*(group for step in steps for group in step), *contents.pending.values(), *contents.dropped]
        drawn = admitted | {group.id for group in known if group.state is State.WAITING}
        assert sorted(group.id for group in known) == sorted(drawn) == list(range(contents.next_group))
    return steps, buffer


bounds, orders, batches = st.integers(0, 4), st.sampled_from(["oldest", "freshest"]), st.integers(1, 4)
seeds, drop_rates = st.integers(0, 2**32), st.sampled_from([0, 0.3, 0.8])


@pytest.mark.slow
@settings(max_examples=300)
@given(bounds, orders, batches, drop_rates, seeds, st.data())
def test_the_bound_and_the_accounting_hold_and_nothing_deadlocks(bound, order, batch, drop_rate, seed, data):
    config = make_config(bound, order, batch, max_steps=8)
    steps, buffer = simulate(config, random.Random(seed), drop_rate, sync_every=data.draw(st.integers(1, bound + 1)))
    groups = [group for step in steps for group in step]
    assert len(steps) == 8 and not buffer.contents.pending
    assert max(Counter(group.draw.number for group in groups).values()) <= 2
    assert order == "freshest" or all(group.state is not State.EXPIRED for group in groups)


@pytest.mark.slow
@settings(max_examples=300)
@given(orders, drop_rates, seeds)
def test_each_problem_ends_once_an_epoch_across_resumes_with_other_settings(order, drop_rate, seed):
    rng = random.Random(seed)

    def any_config():
        return make_config(rng.randint(0, 3), order, rng.randint(1, 4), weights=(1, 3), epochs=2)

    steps, buffer = simulate(any_config(), rng, drop_rate, resume_as=any_config)
    groups = [group for step in steps for group in step] + buffer.contents.dropped
    last = {group.draw.number: group for group in sorted(groups, key=lambda group: group.id)}
    visits = sorted((group.draw.env, group.draw.epoch, group.draw.problem_id) for group in last.values())
    assert visits == [(env, epoch, problem) for env in ("env0", "env1") for epoch in (0, 1) for problem in range(7)]
    assert all(group.state is State.EXPIRED for group in groups if group is not last[group.draw.number])
    given_up = [group for group in last.values() if group.state is State.EXPIRED]
    assert all(order == "freshest" and group.draw.is_repeat for group in given_up)


@pytest.mark.slow
@given(bounds, batches, drop_rates, seeds, seeds)
def test_oldest_first_batches_do_not_depend_on_timing(bound, batch, drop_rate, seed, other_seed):
    def batches_of(seed):
        steps, _ = simulate(make_config(bound, "oldest", batch, max_steps=6), random.Random(seed), drop_rate)
        return [[(group.id, group.draw) for group in step if group.state is State.TRAINED] for step in steps]

    assert batches_of(seed) == batches_of(other_seed)


def test_admission_stops_at_the_bound_and_at_the_last_step():
    assert len(admit_all(make_buffer(make_config(bound=2, max_steps=9)), 0)) == 6
    assert len(admit_all(make_buffer(make_config(bound=2, max_steps=2)), 0)) == 4


def test_within_each_batch_the_problems_that_ran_longest_start_first():
    buffer = make_buffer(make_config(batch=4, max_steps=4), size=8)
    first_epoch = admit_all(buffer, 0)
    assert [group.id for group in first_epoch] == list(range(8))
    for group in first_epoch:
        buffer.finish(group, rollouts(0, 1, length=1 + group.draw.problem_id))
    for _ in range(2):
        buffer.take()
        buffer.commit_step()
    again = admit_all(buffer, 2)
    assert [group.id // 4 for group in again] == [2] * 4 + [3] * 4
    assert again == sorted(again, key=lambda group: (group.id // 4, -group.draw.problem_id))
    assert [group.id for group in again] != list(range(8, 16))


def test_oldest_first_hands_over_a_ready_group_early_but_lets_none_overtake():
    buffer = make_buffer(make_config(max_steps=9))
    first, second, third, _ = admit_all(buffer, 0)
    for group in (second, third):
        buffer.finish(group, rollouts(0, 1))
    assert buffer.take() == [second] and not buffer.is_batch_sent
    buffer.fail(first, "unlucky")
    assert buffer.take() == [third] and buffer.is_batch_sent


def test_freshest_takes_the_newest_and_queues_an_expired_problem_once():
    buffer = make_buffer(make_config(order="freshest", batch=1, max_steps=9))

    def step_without(slow):
        for group in [*admit_all(buffer, buffer.step), *buffer.contents.pending.values()]:
            if group.state is State.RUNNING and group.draw.number != slow:
                buffer.finish(group, rollouts(0, 1))
        buffer.take()
        return [(group.draw.number, group.state) for group in buffer.commit_step()]

    ended = [entry for _ in range(7) for entry in step_without(slow=0)]
    assert ended[0] == (1, State.TRAINED)
    assert [state for draw, state in ended if draw == 0] == [State.EXPIRED] * 2


def test_environments_mix_by_weight():
    buffer = make_buffer(make_config(bound=0, batch=40, weights=(1, 3), max_steps=1))
    assert Counter(group.draw.env for group in admit_all(buffer, 0)) == {"env0": 10, "env1": 30}


def test_a_longer_checkpoint_interval_keeps_the_rollouts_that_the_checkpoint_on_its_way_allows():
    undo, group = UndoLog(0), Group(0, Draw(0, "env", 0, 0), State.TRAINED, rollouts=("any",), newest_version=2)
    undo.record(2, [], [], ckpt_interval=2)
    undo.record(3, [group], [], ckpt_interval=50)
    undo.mark_saved(2)
    assert undo.take_all() == [group]
