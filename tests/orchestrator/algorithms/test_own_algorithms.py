"""`algorithm = "file.py:Class"`, in whole runs."""

import re
from pathlib import Path

import numpy as np
import pytest

from orchestrator.monitor.report import write_report
from shared.errors import InputError, TandemError
from tandem.audit import audit
from tests.support.models import load_reference, reference_logprobs
from tests.support.threads import urls_flag

ROOT = Path(__file__).parents[3]
RLOO = ROOT / "configs/rloo/rloo.py"


def own(project, body, base="Algorithm"):
    (project.folder / "own.py").write_text(
        f"import collections, numpy as np, tandem\nclass Own(tandem.{base}):\n{body}"
    )
    return f"--algorithm {project.folder}/own.py:Own"


@pytest.mark.slow
def test_the_manuals_rloo_leaves_one_out_and_keeps_buffer_resume_and_report(project, server, train):
    [shown] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-algorithms.md").read_text(), re.DOTALL)[:1]
    assert shown == RLOO.read_text() and len(shown.splitlines()) < 30
    train(f"--algorithm {RLOO}:RLOO --max-steps 2")
    train(f"--algorithm {RLOO}:RLOO --ckpt.resume-step latest")

    for group in project.groups():
        rows = [row for row in project.rollouts() if row["group_id"] == group["group_id"]]
        rewards = np.array([row["reward"] for row in rows])
        assert [row["advantage"] for row in rows] == pytest.approx((rewards - rewards.mean()) * 4 / 3)
    assert len(project.groups()) == len(server.group_requests()) == 16 and not audit(project.run.root).breaches
    assert all(step["algorithm/advantage_size"] > 0 and "reward/mean" in step for step in project.steps())
    write_report([project.run.root], project.run.report)
    assert "algorithm/advantage_size" in project.run.report.read_text()


@pytest.mark.slow
def test_its_state_goes_back_with_the_checkpoint_and_a_group_may_be_one_rollout(project, train):
    body = """
    def advantages(self, rollouts):
        return [each.reward - self.state.get("baseline", 0) for each in rollouts]
    def metrics(self, groups):
        self.state["baseline"] = np.float32(0.1)
        self.state.setdefault("seen", collections.Counter())[groups[0].id] += 1
        return super().metrics(groups) | {"algorithm/steps": np.int64(self.state["seen"].total())}
    """
    train(flags := f"{own(project, body)} --group-size 1")
    train(f"{flags} --ckpt.resume-step 2 --max-steps 5")
    assert [step["algorithm/steps"] for step in project.steps()] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_buffered_groups_are_made_again_once_its_file_has_changed(project, train, start_server, caplog):
    flags = f"--deterministic {urls_flag(start_server(flags='--deterministic'))}"  # so that some are buffered
    body = "    def advantages(self, rollouts): return [{}] * len(rollouts)"
    train(f"{own(project, body.format(1))} {flags}")
    train(f"{own(project, body.format(2))} {flags} --ckpt.resume-step 2")
    assert "own.py changed after it was made" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--inference.colocate"])
def test_it_scores_with_the_reference_and_its_arrays_reach_a_loss_of_ones_own(project, train, model_of, flags):
    body = """
    async def to_samples(self, groups, policy):
        samples = await super().to_samples(groups, policy)
        scores = await policy.score(samples, reference=True)
        return [sample.with_arrays(anchor=own) for sample, own in zip(samples, scores)]
    """
    (project.folder / "loss.py").write_text("def f(logprobs, anchor): return anchor + logprobs - logprobs.detach()")
    train(f"{own(project, body, 'GRPO')} --trainer.loss.function {project.folder}/loss.py:f {flags}")

    model, sequences = load_reference(model_of("llama")), [row["sequences"][0] for row in project.rollouts()[-16:]]
    parts = [np.split(each["token_ids"], each["positions"][:1]) for each in sequences]
    expected = np.concatenate([reference_logprobs(model, *each).detach() for each in parts]).mean()
    assert project.steps()[-1]["loss"] == pytest.approx(expected, abs=1e-4)


ZEROS = "    def advantages(self, rollouts): return [0] * len(rollouts)\n"


@pytest.mark.parametrize(
    ("body", "base", "flags", "message"),
    [
        ("    def advantage(self, rollouts): pass", "Algorithm", "", "has no method `advantages`"),
        ("    def advantage(self, rollouts): pass", "GRPO", "", "has no method `advantages`"),
        (ZEROS + "    loss = 'cross_entropy'", "Algorithm", "", "which the loss cross_entropy ignores"),
        ("    pass", "Run", "", "should be a subclass of tandem.Algorithm"),
        ("    pass", "DPO", "", r"is a DPO, so it needs \[dpo\]"),
        (ZEROS, "Algorithm", "--teacher.name x", r"would ignore \[teacher\]"),
        (ZEROS, "Algorithm", "--advantage.normalize", "would ignore advantage.normalize"),
        (ZEROS + "    loss = 'mine'", "Algorithm", "", "loss should be one of"),
        (ZEROS + "    loss = 'ppo'", "Algorithm", "--trainer.loss.kl-weight 1", r"would ignore \[trainer.loss\]"),
    ],
)
def test_a_class_that_does_not_fit_is_refused_before_any_request(project, server, train, body, base, flags, message):
    with pytest.raises(InputError, match=message):
        train(f"{own(project, body, base)} {flags}")
    assert not server.calls


@pytest.mark.parametrize(
    ("value", "message"), [("[1]", "returned 1 values for 4"), ("[np.nan] * 4", "should be a finite number")]
)
def test_advantages_that_do_not_fit_stop_the_run(project, train, value, message):
    with pytest.raises(TandemError, match=message):
        train(own(project, f"    def advantages(self, rollouts): return {value}"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "error"),
    [("self.state['f'] = (each for each in groups)", InputError), ("1 / (groups[0].id < 4)", ZeroDivisionError)],
)
def test_a_mistake_in_it_costs_no_step(project, train, line, error):
    with pytest.raises(error):
        train(own(project, f"{ZEROS}    def metrics(self, groups):\n        {line}\n        return {{}}"))
    assert project.checkpoints()[-1] == len(project.steps()) >= 2 and not audit(project.run.root).breaches


@pytest.mark.slow
def test_a_resume_says_when_the_state_is_another_classs(project, train, caplog):
    flags = own(project, f"{ZEROS}    def metrics(self, groups): return self.state.setdefault('a', {{}})")
    train(f"{flags} --max-steps 2")
    train(f"--algorithm {RLOO}:RLOO --ckpt.resume-step 2")
    assert "RLOO starts with a new state" in caplog.text
