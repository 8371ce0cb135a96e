"""Real processes that die or freeze, in a run that goes on."""

import signal

import pytest

from orchestrator.monitor.metrics_file import read_metrics
from orchestrator.rollouts.generation import seed_for
from tandem.audit import audit
from tests.processes.test_kills import inject
from tests.support.marks import exhaustive
from tests.support.threads import free_port, urls_flag, wait_until

ENDLESS = "--max-steps 100000 --eval.interval 5"
slow = pytest.mark.slow


def last_rank(command):
    return max(command.family("trainer"), key=lambda process: process.environ().get("RANK", ""))


def recovers(project, command, count=1):
    """Returns the marks, once it has taken some more steps and has been stopped."""
    wait_until(lambda: command.output.count("Recovered") >= count or command.process.poll() is not None)
    assert command.output.count("Recovered") == count, command.output
    wait_until(lambda: len(read_metrics(project.run.recoveries)) >= count)  # the file is written after the log
    marks = read_metrics(project.run.recoveries)
    wait_until(lambda: len(project.steps()) > marks[-1]["step"] + 3 or command.process.poll() is not None)
    command.process.terminate()
    assert command.wait() == 143 and "Then, while" not in command.output, command.output
    assert not project.rollouts("failed") and not audit(project.run.root).breaches
    command.assert_all_gone()
    return marks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signum", "flags", "cause"),
    [
        (signal.SIGKILL, "", "killed by SIGKILL"),
        pytest.param(signal.SIGSTOP, "--inference.stall-timeout 3", "no progress", marks=exhaustive),
        pytest.param(signal.SIGKILL, "--inference.colocate --model.lora.rank 2", "killed by SIGKILL", marks=exhaustive),
    ],
)
def test_a_server_of_our_own_is_restarted(project, command, signum, flags, cause):
    rl = command("rl", f"{ENDLESS} --buffer.max-staleness 0 --inference.outage-timeout 10 {flags}")
    rl.wait_for("step 2/")
    rl.family("inference")[0].send_signal(signum)
    [mark] = recovers(project, rl)
    assert cause in mark["text"] or (signum == signal.SIGSTOP and "hangs while" in mark["text"])
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signum", "flags"),
    [
        (signal.SIGKILL, "--ckpt.interval 3"),
        pytest.param(signal.SIGKILL, "--ckpt.interval 3 --trainer.ranks 2 --inference.colocate", marks=exhaustive),
        pytest.param(signal.SIGSTOP, "--ckpt.interval 9999 --trainer.heartbeat-timeout 3", marks=exhaustive),
    ],
)
def test_a_trainer_is_replaced_and_what_its_checkpoint_allows_is_kept(project, server, command, signum, flags):
    rl = command("rl", f"{ENDLESS} {urls_flag(server)} --ckpt.max-restarts 1 --buffer.max-staleness 2 {flags}")
    rl.wait_for("step 5/")
    [orchestrator] = rl.family("orchestrator")
    last_rank(rl).send_signal(signum)
    rl.wait_for("Recovered")
    assert orchestrator.is_running()
    [mark] = recovers(project, rl)
    seeds = [body["seed"] for body in server.group_requests()]
    kept = [group for group in project.groups() if group["version"] < mark["step"] < group["step"]]
    assert "keeps 0 finished" not in mark["text"] or not mark["step"]
    assert any(seeds.count(seed_for(0, group["group_id"])) == 1 for group in kept) or not mark["step"]
    assert "Resuming from" not in rl.output and ("killed by SIGKILL" in mark["text"]) == (signum == signal.SIGKILL)


@slow
@pytest.mark.exhaustive
def test_patches_go_on_after_a_rank_and_then_a_server_are_replaced(project, command):
    flags = "--inference.weight-transport network --trainer.ranks 2 --ckpt.interval 3 --ckpt.max-restarts 1"
    rl = command("rl", f"{ENDLESS} {flags} --buffer.max-staleness 0 --trainer.optim.lr 0.003")
    rl.wait_for("step 5/")
    last_rank(rl).kill()
    rl.wait_for("Recovered")
    wait_until(lambda: "Saved" in rl.output.partition("Recovered")[2])
    rl.family("inference")[0].kill()
    recovers(project, rl, 2)
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4 and "did not fit" not in rl.output


@slow
def test_restarts_of_the_trainer_and_of_the_run_share_one_limit(project, server, command):
    rl = command("rl", f"{ENDLESS} --ckpt.max-restarts 2 {urls_flag(server)}")
    rl.wait_for("Saved")
    rl.family("trainer")[0].kill()
    wait_until(lambda: "Saved" in rl.output.partition("Recovered")[2])
    rl.family("orchestrator")[0].kill()
    wait_until(lambda: "Saved" in rl.output.partition("Resuming from")[2])
    rl.family("trainer")[0].kill()
    assert rl.wait(30) == 1 and "error: the trainer" in rl.output
    assert rl.output.count("Restarting the run (2 of 2)") == rl.output.count("Recovered") == 1
    assert not audit(project.run.root).breaches


@slow
@pytest.mark.exhaustive
def test_started_separately_the_ranks_come_back_at_the_same_address(project, server, command):
    address = f"tcp://127.0.0.1:{free_port()}"
    flags = f"{ENDLESS} {urls_flag(server)} --ckpt.max-restarts 1 --trainer.ranks 2 --trainer.address {address}"
    trainer, orchestrator = command("trainer", flags), command("orchestrator", flags)
    orchestrator.wait_for("step 3/")
    last_rank(trainer).kill()
    recovers(project, orchestrator)
    assert trainer.wait() == 143


@slow
def test_a_signal_while_the_trainer_is_replaced_leaves_the_checkpoints_as_they_are(project, server, command):
    rl = command("rl", f"{ENDLESS} {urls_flag(server)} --ckpt.max-restarts 1")
    rl.wait_for("Saved")
    rl.family("trainer")[0].kill()
    wait_until(lambda: "Waiting for the trainer" in rl.output.partition("Replacing the trainer")[2])
    before = {path: path.stat().st_mtime for path in project.run.checkpoints.glob("*/manifest.json")}
    rl.process.terminate()
    assert rl.wait() == 143 and "Then, while" not in rl.output, rl.output
    assert {path: path.stat().st_mtime for path in project.run.checkpoints.glob("*/manifest.json")} == before


LIMIT_FILE_SIZE = """
import resource, sys
if sys.orig_argv[-1] == "trainer":
    resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))
"""


@slow
@pytest.mark.parametrize(("limit", "path"), [(20_000, "weights/step_0"), (150_000, "checkpoints/step_2")])
def test_a_limit_on_file_size_is_named_with_the_path(project, server, command, limit, path):
    rl = command("rl", urls_flag(server), inject(project, LIMIT_FILE_SIZE.format(limit)))
    assert rl.wait() == 1 and "Traceback" not in rl.output
    assert path in rl.output and "File too large" in rl.output, rl.output
