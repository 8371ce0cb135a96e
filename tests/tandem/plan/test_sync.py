from dataclasses import replace

import pytest

from tandem.plan import sync
from tandem.plan.sweep import sweep
from tandem.plan.sync import SyncPlan
from tests.tandem.plan.test_memory import CONFIGS, plan_for


@pytest.fixture
def round_rates(monkeypatch):
    for name, rate in {"FIND_RATE": 1e9, "PATCH_RATE": 10e9, "WRITE_RATE": 0.5e9}.items():
        monkeypatch.setattr(sync, name, rate)


@pytest.mark.slow
def test_all_ranks_find_changes_but_only_one_machines_write(tmp_path, round_rates):
    plan = SyncPlan.of(plan_for(tmp_path, "Qwen/Qwen3-30B-A3B", f"@{CONFIGS}/gsm8k.toml @{CONFIGS}/gpu/cluster.toml"))
    assert plan.seconds == pytest.approx(61 / 16 + 6.1, rel=0.01)
    assert "61.1 GB in each serving machine's inference.weights_dir" in "".join(plan.lines())
    assert replace(plan, by_network=False, by_patches=False).seconds == pytest.approx(61 / 8 / 0.5, rel=0.01)


def test_a_sync_that_is_longer_than_a_step_sets_the_pace(tmp_path):
    workload = "--plan.median-length 10 --plan.rollout-speed 100 --plan.server-speed 1e5 --plan.step-seconds 1"
    flags = f"{workload} --plan.servers [1] --plan.max-staleness [2] --plan.steps 4"
    *_, row = sweep(plan_for(tmp_path, "Qwen/Qwen3-0.6B", flags).config, export_seconds=30)
    assert float(row.split()[2]) == pytest.approx(30, abs=1.5)
