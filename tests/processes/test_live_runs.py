"""`tandem status`, `watch`, `stop` and `set` on real processes."""

import json

import pytest

from tandem.audit import audit
from tandem.status import snapshots
from tests.support.threads import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
ENDLESS = "--max-steps 100000 --ckpt.interval 100000 --eval.env [] --ckpt.max-restarts 2"


@pytest.fixture
def tandem(project, command):
    return lambda name, flags="": command("tandem", args=[name, str(project.run.root), *flags.split()])


def status_of(project):
    return json.loads(next(snapshots(project.run.root)).as_json())


def test_sft_is_steered_and_stopped_from_another_terminal(project, command, tandem):
    sft = command("sft", ENDLESS)
    wait_until(project.run.status.exists)
    watch, change = tandem("watch"), tandem("set", "--trainer.optim.lr 2e-5")
    assert "trainer.optim.lr: 0.001 -> 2e-05" in change.succeeds().output
    wait_until(lambda: status_of(project)["step"] > status_of(project)["changes"][0]["step"])
    assert status_of(project)["state"] == "running"
    said = tandem("stop").succeeds().output
    step = project.steps()[-1]["step"]
    assert f"stopped at step {step} (by `tandem stop`)" in said and project.checkpoints() == [step]
    assert sft.wait() == 143 and "Restarting" not in sft.output and project.steps()[-1]["lr"] == 2e-5
    assert "stopped by `tandem stop`" in sft.output and "SIGTERM" not in sft.output
    assert f"stopped at step {step}" in watch.succeeds().output
    assert json.loads(tandem("status", "--json").succeeds().output)["step"] == step
    sft.assert_all_gone()


def test_a_change_outlasts_a_new_trainer_a_restart_and_a_kill(project, command, tandem):
    def go_past(step):
        wait_until(lambda: (status := status_of(project))["state"] == "running" and status["step"] > step, 180)

    rl = command("rl", ENDLESS)
    rl.wait_for("step 2/")
    tandem("set", "--trainer.optim.lr 2e-5").succeeds()
    first = status_of(project)["changes"][0]["step"]
    go_past(first)
    rl.family("trainer")[0].kill()
    rl.wait_for("Recovered: a new trainer")
    go_past(first)
    assert [line["lr"] for line in project.steps()][:first] == [1e-3] * (first - 1) + [2e-5]
    watch = tandem("watch")
    watch.wait_for("/100000")
    rl.family("orchestrator")[0].kill()
    watch.wait_for("restart 2 of 2")
    go_past(first)
    tandem("set", "--ckpt.interval 2").succeeds()
    wait_until(project.checkpoints)
    rl.kill_all()
    assert watch.wait() == 1 and status_of(project)["state"] == "dead"

    rl = command("rl", f"{ENDLESS} --ckpt.resume-step latest")
    rl.wait_for("Resuming")
    go_past(project.checkpoints()[-1])
    tandem("set", f"--max-steps {(end := status_of(project)['step'] + 60)}").succeeds()
    assert "have changed since" not in rl.succeeds().output
    assert status_of(project).items() >= {"state": "finished", "step": end, "last_step": end}.items()
    assert [line["lr"] for line in project.steps()] == [1e-3] * (first - 1) + [2e-5] * (end - first + 1)
    assert not audit(project.run.root).breaches


def test_a_starting_run_stops_the_next_does_not_and_a_failure_is_named(project, command, tandem):
    rl = command("rl", ENDLESS)
    wait_until(project.run.status.exists)
    assert "It has no checkpoint" in tandem("stop").succeeds().output and rl.wait() == 143
    rl.assert_all_gone()
    rl = command("sft", f"{ENDLESS} --ckpt.max-restarts 0")
    rl.wait_for("step 3/")
    rl.family("orchestrator")[0].kill()
    assert rl.wait() == 1
    assert status_of(project).items() >= {"state": "failed", "reason": "the orchestrator was killed by SIGKILL"}.items()
