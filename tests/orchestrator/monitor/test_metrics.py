from itertools import groupby
from operator import itemgetter

import numpy as np
import pytest

from orchestrator.monitor.report import write_report
from tests.orchestrator.monitor.test_report import Page

pytestmark = pytest.mark.slow


def test_a_steps_metrics_agree_with_its_rollouts(project, train):
    project.set_reward("def many_a(completion, answer): return len(set(completion)) * (answer % 2)")
    train("--eval.env [] --trainer.loss.kl-weight 0.1 --inference.sync-interval 2 --trainer.optim.lr 0.01")

    for step in project.steps():
        rows = [row for row in project.rollouts() if row["step"] == step["step"]]
        groups = [{row["reward"] for row in own} for _, own in groupby(rows, itemgetter("group_id"))]
        assert step["reward/equal_share"] == np.mean([len(each) == 1 for each in groups])
        assert step["reward/std"] == pytest.approx(np.std([row["reward"] for row in rows]))
        assert step["length/max"] == max(row["length"] for row in rows)
        assert step["logprob_gap/mismatch"] < 1e-5
        assert step["logprob_gap/mismatch"] + step["logprob_gap/staleness"] == pytest.approx(step["logprob_gap/mean"])
    on_policy, stale = project.steps()[:2]
    assert on_policy["logprob_gap/staleness"] == 0 and on_policy["ratio/std"] < 1e-5
    assert stale["logprob_gap/staleness"] > 0.01 and stale["ratio/min"] < 1 < stale["ratio/max"]
    write_report([project.run.root], project.run.report)
    plots = Page(project.run.report).plots
    assert plots["KL to the starting model"][0]["y"] == [step["kl/mean"] for step in project.steps()]
    assert {"Entropy", "Importance ratio", "Clipped or masked share", "Spread of rewards"} <= set(plots)


def test_comparing_runs_shows_how_their_configs_differ(project, train, tmp_path):
    train("--max-steps 1 --eval.env []")
    train(f"--max-steps 1 --eval.env [] --output-dir {tmp_path}/other --seed 3 --env.0.system-prompt <i>")
    write_report([project.run.root, tmp_path / "other"], tmp_path / "both.html")
    cells = [text for tag, text in Page(tmp_path / "both.html").texts if tag in ("th", "td") and text.strip()]
    assert cells == ["run", "other", "seed", "0", "3", "env.0.system_prompt", "not set", '"<i>"']
