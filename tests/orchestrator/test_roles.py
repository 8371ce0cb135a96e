"""Each role is compared with itself: in the algorithm, the buffer, the metrics and the diagnosis, and in whole runs."""

import asyncio
import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from orchestrator.buffer.groups import State
from orchestrator.monitor.diagnosis import diagnose
from orchestrator.monitor.report import write_report
from orchestrator.rewards.opposition import opposition
from orchestrator.rewards.summary import summarise
from orchestrator.rollouts.rollout import Rollout
from orchestrator.rollouts.tokens import TokenPayload
from shared.config import EnvConfig, EvalConfig
from shared.errors import TandemError
from tandem.audit import audit
from tandem.check.text import TextCheck
from tandem.plan.calibration import workload_of
from tandem.rollouts import Filters, show_rollouts
from tests.orchestrator.algorithms.test_grpo import assign
from tests.orchestrator.buffer.test_buffer import make_buffer, make_config, rollouts
from tests.orchestrator.envs.agents.test_roles import ASK
from tests.orchestrator.monitor.test_report import Page
from tests.orchestrator.test_deterministic import run, unsteady


def group_of(*episodes):
    return [
        replace(rollouts(reward)[0], role=role, episode=number, reward_parts={"agent": reward})
        for number, episode in enumerate(episodes)
        for role, reward in episode.items()
    ]


@pytest.mark.parametrize("seed", range(10))
def test_an_advantage_is_the_reward_less_the_mean_of_its_role(tmp_path, seed):
    table = np.random.default_rng(seed).normal([0, 10, -5], size=(4, 3))
    table[np.random.default_rng(seed).random((4, 3)) < 0.35] = np.nan  # that role made no call
    group = group_of(*({"abc"[n]: each for n, each in enumerate(row) if each == each} for row in table.tolist()))
    for each in assign(tmp_path, group):
        column = table[:, "abc".index(each.role)]
        assert each.is_masked == ((~np.isnan(column)).sum() == 1) and each.reward == column[each.episode]
        assert each.is_masked or each.advantage == pytest.approx(column[each.episode] - np.nanmean(column))


def test_a_function_of_ones_own_gets_one_role_at_a_time(tmp_path):
    (tmp_path / "own.py").write_text("def f(rewards, role): return [r - max(rewards) + len(role) for r in rewards]")
    group = assign(tmp_path, group_of({"a": 1, "bb": 50}, {"a": 3, "bb": 40}), function=f"{tmp_path}/own.py:f")
    assert [each.advantage for each in group] == [-1, 2, 1, -8]


@pytest.mark.parametrize(
    ("episodes", "band", "state"),
    [
        ([{"a": 1, "b": -1}, {"a": -1, "b": 1}], None, State.READY),
        ([{"a": 1, "b": -1}, {"a": 1, "b": -1}], None, State.FILTERED),
        ([{"a": 1, "b": 0}, {"a": 1, "b": 1}], None, State.READY),
        ([{"a": 1}, {"b": 0}], None, State.FAILED),
        ([{"a": 1, "b": -1}, {"a": 0.8, "b": -0.8}], (-0.5, 0.5), State.FILTERED),
        ([{"a": 1, "b": -1}, {"a": 0.8, "b": -0.8}], (0.5, 1), State.READY),
    ],
)
def test_the_buffer_filters_by_the_rewards_of_each_role(episodes, band, state):
    config = make_config()
    config.buffer.reward_band = band
    (buffer := make_buffer(config)).finish(group := buffer.admit(0), group_of(*episodes))
    assert group.state is state


def test_opposition_is_minus_the_correlation_of_two_roles_with_equal_spread():
    a, noise = np.random.default_rng(0).normal(size=(2, 50))
    for weight in (-3, 0, 0.5):
        b = (b := noise + weight * a) * a.std() / b.std()
        group = group_of(*({"a": x, "b": y} for x, y in zip(a.tolist(), b.tolist(), strict=True)))
        assert opposition([group]) == pytest.approx(-np.corrcoef(a, b)[0, 1])
    assert opposition([group_of({"a": 1, "b": -1}, {"a": 1, "b": -1})]) == 1
    assert opposition([group_of({"a": 1, "b": 1}, {"a": 1, "b": 1})]) is opposition([rollouts(1, 0)]) is None


def test_an_evaluation_scores_each_role_and_counts_a_missing_episode_against_each():
    missing = [Rollout(TokenPayload(), "", failure="it was refused")]
    groups = [group_of({"a": 1, "b": 1}), group_of({"a": 1, "b": -1}), group_of({"a": 1}), missing]
    found = summarise(EnvConfig(data="-", agent="a.py:a"), groups, EvalConfig(), -1)
    assert (found["role/a/reward"], found["role/b/reward"]) == pytest.approx((2 / 4, -1 / 3))
    assert (found["pass@1"], found["role/a/pass@1"], found["incomplete"]) == (2 / 4, 3 / 4, 1)


def test_a_mean_reward_that_stays_at_0_is_no_fault_where_the_roles_oppose_each_other():
    def titles(**more):
        common = {"time/step": 1, "lr": 1, "reward/unfiltered": 0, "reward/std": 1, "groups/trained": 8} | more
        rng = random.Random(0)
        lines = [common | {"step": step, "reward/equal_share": rng.random() / 2} for step in range(1, 121)]
        falling = [line | {"entropy/mean": 2 * 0.95 ** line["step"]} for line in lines]
        return [finding.title for run in (lines, falling) for finding in diagnose(run)]

    assert titles() == ["The reward is not rising", "Entropy has collapsed"]
    assert titles(**{"reward/opposition": 1}) == []


DUEL = f"""{ASK}
def run(prompt):
    first = ask("first", prompt)
    if len(first) % 3 == 0:
        return {{"roles": {{"first": 0, "second": 0}}}}
    lead = len(set(first)) - len(set(ask("second", prompt, first, "b", route="messages"))) + 0.5
    return {{"roles": {{"first": lead, "second": -lead}}}}
"""
FLAGS = "--groups-per-step 2 --buffer.filter-equal-rewards --eval.temperature 1 --eval.group-size 2"


@pytest.fixture
def duel(project):
    (project.folder / "agent.py").write_text(DUEL)
    project.configure(agent="agent.py:run", reward=[])
    return project


def test_a_zero_sum_run_trains_each_role_resumes_and_shows_its_roles(duel, train, capsys, caplog):
    train(f"{FLAGS} --max-steps 2 --ckpt.keep-best eval/letters/reward")
    assert not duel.run.best.exists() and "The roles' rewards cancel in eval/letters/reward" in caplog.text
    train(f"{FLAGS} --ckpt.resume-step latest --ckpt.keep-best eval/letters/role/first/reward")
    assert duel.run.best.exists() and not audit(duel.run.root).breaches

    rows, compared = [row for row in duel.rollouts() if row["reward"] is not None], defaultdict(list)
    for row in rows:
        compared[row["group_id"], row["role"]].append(row["reward"])
    for row in duel.rollouts("trained"):
        assert row["advantage"] == pytest.approx(row["reward"] - np.mean(compared[row["group_id"], row["role"]]))
    assert len(duel.steps()) == 4 and {row["episode"] for row in rows} == {0, 1, 2, 3}
    for line in duel.steps():
        groups = {row["group_id"] for row in duel.groups() if row["step"] == line["step"]}
        for role in ("first", "second"):
            own = [reward for group in groups for reward in compared[group, role]]
            assert line[f"role/{role}/reward"] == pytest.approx(np.mean(own))
        assert line["reward/opposition"] == pytest.approx(1) and line["grad_norm"] > 0
        assert line["logprob_gap/mean"] < 1e-4 or line["staleness/max"]
    assert all("eval/letters/role/second/reward" in line for line in duel.evals())

    capsys.readouterr()
    show_rollouts(duel.run.root, Filters(role="second"), 0)
    assert (shown := capsys.readouterr().out).count(", role second, ") > 4 and ", role first, " not in shown
    write_report([duel.run.root], duel.run.report)
    assert ("h3", "Reward by role") in Page(duel.run.report).texts and "role first, " in duel.run.report.read_text()
    planned = workload_of(duel.config(f"--plan.run {duel.run.root} --sampling.max-tokens 12"))
    assert sum(sum(each.lengths) for each in planned.groups) == sum(row["length"] for row in rows if row["server"])


@pytest.mark.slow
def test_pools_are_refused_by_name(duel, train):
    with pytest.raises(TandemError, match=r"buffer\.pools ranks problems by one reward"):
        train("--eval.env [] --buffer.pools.easy 0.2")


def test_check_shows_each_roles_reward(duel):
    said = []
    asyncio.run(TextCheck(duel.config(), "ab", 1, said.append).run())
    assert "role first 0.5, role second -0.5" in "".join(said) and "role second 0 (no call)" in "".join(said)


AT_ONCE = f"""{ASK}
from concurrent.futures import ThreadPoolExecutor
def run(prompt):
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(ask, ["first", "second"], [prompt] * 2)
    return {{"roles": {{"first": len(set(first)), "second": second.count("a")}}}}
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_whose_roles_ask_the_same_at_once_can_be_deterministic(duel):
    (duel.folder / "agent.py").write_text(AT_ONCE)
    flags = "--groups-per-step 2 --deterministic --max-steps 3 --eval.env []"
    run(duel, flags)
    first = duel.outcome()
    duel.run.root.rename(duel.folder / "first")
    run(duel, flags, [unsteady(0), unsteady(1)])
    assert duel.outcome() == first and all(line["grad_norm"] for line in duel.steps())
