"""Signals and deaths among real processes."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from orchestrator.checkpoint import buffer_dataset
from orchestrator.checkpoint.manifest import read_manifest
from orchestrator.rollouts.generation import seed_for
from shared.runtime.layout import steps_in
from tandem.audit import audit
from tests.support.marks import exhaustive
from tests.support.models import VOCAB
from tests.support.threads import trainer_thread, urls_flag, wait_until

ENDLESS = "--max-steps 100000 --ckpt.interval 100000"
slow = pytest.mark.slow


def inject(project, source):
    """The variables that make every process of a command run `source` first."""
    (project.folder / "inject").mkdir()
    (project.folder / "inject" / "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": str(project.folder / "inject")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signum", "to_all", "ranks"),
    [
        (signal.SIGINT, False, 1),
        pytest.param(signal.SIGTERM, True, 2, marks=slow),
        pytest.param(signal.SIGTERM, False, 1, marks=exhaustive),
        pytest.param(signal.SIGUSR1, True, 1, marks=exhaustive),
        pytest.param(signal.SIGINT, True, 2, marks=exhaustive),
    ],
)
def test_a_signal_leaves_a_whole_checkpoint_and_its_own_exit_code(project, command, train, signum, to_all, ranks):
    rl = command("rl", f"{ENDLESS} --trainer.ranks {ranks}")
    rl.wait_for("step 3/")
    for process in rl.family() if to_all else [rl.process]:
        process.send_signal(signum)
    assert rl.wait() == 128 + signum, rl.output
    assert "Then, while" not in rl.output and "--ckpt.resume-step latest" in rl.output
    [step] = project.checkpoints()
    assert step == project.steps()[-1]["step"] == read_manifest(project.run.checkpoint_at(step)).step
    train(f"--ckpt.resume-step latest --max-steps {step + 2}")
    rl.assert_all_gone()
    assert not audit(project.run.root).breaches


@slow
@pytest.mark.parametrize("closed", ["terminal", "pipe"])
def test_an_output_that_closes_costs_neither_the_checkpoint_nor_a_traceback(project, server, closed):
    ours, theirs = os.openpty() if closed == "terminal" else os.pipe()
    rl = subprocess.Popen(
        [Path(sys.executable).with_name("rl"), *project.args(f"{ENDLESS} {urls_flag(server)} --eval.env []")],
        stdout=theirs,
        stderr=theirs if closed == "terminal" else subprocess.PIPE,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
    )
    os.close(theirs)
    try:
        while len(project.steps()) < 2:
            assert os.read(ours, 1 << 16)
        os.close(ours)
        wait_until(lambda: len(project.steps()) > 8)
        rl.send_signal(signum := signal.SIGHUP if closed == "terminal" else signal.SIGINT)
        _, errors = rl.communicate(timeout=90)
    finally:
        rl.kill()
    assert rl.returncode == 128 + signum and errors in (None, b"stopped by SIGINT\n")
    assert project.checkpoints() == [project.steps()[-1]["step"]] and project.run.report.exists()


@slow
def test_sigkill_to_rl_leaves_no_process(project, command, train):
    rl = command("rl", "--max-steps 100000 --trainer.ranks 2")
    rl.wait_for("Saved")
    assert len(rl.family()) >= 7  # rl, the trainer and its ranks, the orchestrator, the server and a reward worker
    rl.process.kill()
    rl.assert_all_gone()
    train(f"--ckpt.resume-step latest --max-steps {project.checkpoints()[-1] + 1}")
    assert not audit(project.run.root).breaches


@slow
def test_ctrl_z_says_that_the_run_goes_on_and_it_does(project, server, command):
    rl = command("rl", f"{ENDLESS} {urls_flag(server)} --trainer.simulate {{step_seconds=0,sync_seconds=0}}")
    rl.wait_for("step 2/")
    rl.process.send_signal(signal.SIGTSTP)
    wait_until(lambda: psutil.Process(rl.process.pid).status() == psutil.STATUS_STOPPED)
    rl.wait_for(f"step {len(project.steps()) + 3}/")
    for signum in (signal.SIGCONT, signal.SIGINT):
        rl.process.send_signal(signum)
    assert rl.wait() == 130 and "the run goes on" in rl.output and project.checkpoints()


@slow
def test_a_second_ctrl_c_exits_at_once(server, command):
    rl = command("rl", f"{ENDLESS} {urls_flag(server)}")
    rl.wait_for("step 2/")
    rl.family("trainer")[0].suspend()  # so that the checkpoint never comes
    rl.process.send_signal(signal.SIGINT)
    rl.wait_for("Ctrl-C again")
    rl.process.send_signal(signal.SIGINT)
    assert rl.wait(10) == 130
    rl.assert_all_gone()


@slow
@pytest.mark.parametrize(
    ("module", "ranks", "cause"),
    [
        ("inference", 1, "the server was killed by SIGKILL"),
        ("trainer", 2, "rank 1 was killed by SIGKILL"),
        pytest.param("trainer", 1, "the trainer", marks=exhaustive),
        ("orchestrator", 1, "the orchestrator was killed by SIGKILL"),
    ],
)
def test_the_death_of_any_process_ends_all_and_is_named(command, module, ranks, cause):
    rl = command("rl", f"{ENDLESS} --trainer.ranks {ranks} --inference.max-restarts 0")
    rl.wait_for("step 2/")
    max(rl.family(module), key=lambda process: process.environ().get("RANK", "")).kill()
    assert rl.wait(30) == 1
    assert cause in rl.output[rl.output.index("error: ") :].splitlines()[0]
    rl.assert_all_gone()


@slow
@pytest.mark.parametrize("signum", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=exhaustive)])
@pytest.mark.parametrize(("victim", "survivor"), [("trainer", "orchestrator"), ("orchestrator", "trainer")])
def test_started_separately_each_ends_when_the_other_dies_or_freezes(server, command, victim, survivor, signum):
    flags = f"{ENDLESS} {urls_flag(server)} --trainer.heartbeat-timeout 2"
    commands = {name: command(name, flags) for name in (victim, survivor)}
    commands["orchestrator"].wait_for("step 2/")
    commands[victim].process.send_signal(signum)
    assert commands[survivor].wait(30) == 1
    assert f"error: the {victim}" in commands[survivor].output and "is gone" in commands[survivor].output


@slow
def test_sigterm_to_the_trainer_alone_checkpoints_too(project, server, command):
    trainer, orchestrator = (command(name, f"{ENDLESS} {urls_flag(server)}") for name in ("trainer", "orchestrator"))
    orchestrator.wait_for("step 2/")
    trainer.process.terminate()
    assert (orchestrator.wait(), trainer.wait()) == (143, 143)
    assert project.checkpoints() == [project.steps()[-1]["step"]]


@slow
def test_a_frozen_rank_ends_the_run(server, command):
    rl = command("rl", f"{ENDLESS} {urls_flag(server)} --trainer.ranks 2 --trainer.heartbeat-timeout 5")
    rl.wait_for("step 2/")
    max(rl.family("trainer"), key=lambda process: process.environ().get("RANK", "")).suspend()
    assert rl.wait(40) == 1 and "was silent for 5 s" in rl.output
    rl.assert_all_gone()


@slow
def test_rl_lets_a_slow_reload_end_and_unpauses_the_server_after_the_trainer_dies(project, server, command):
    async def slow_reload(request, body, handler):
        if request.path == "/collective_rpc" and project.steps():
            rl.family("trainer")[0].kill()
            await asyncio.sleep(8)
        return await handler(request)

    server.hook = slow_reload
    rl = command("rl", f"{ENDLESS} {urls_flag(server)}")
    assert rl.wait() == 1 and "error: the trainer" in rl.output
    assert [path for path, _, _ in server.calls if path in ("/pause", "/resume")][-1] == "/resume"


@slow
def test_a_trainer_that_dies_before_they_meet_ends_rl(project, server, command):
    env = inject(project, "import os, sys\nif sys.orig_argv[-1] == 'trainer': print('no luck'); os._exit(7)")
    rl = command("rl", urls_flag(server), env)
    assert rl.wait(60) == 1 and "the trainer exited with code 7:\nno luck" in rl.output


FAIL_ON_THE_LAST_RANK = """
import os, sys
if sys.orig_argv[-1] == "trainer" and int(os.environ.get("RANK", -1)) == 1:
    from trainer.learner import Learner
    def exploding_update(self, lr):
        raise MemoryError("out of luck")
    Learner.optim_step = exploding_update
"""


@slow
def test_an_error_of_any_rank_reaches_the_terminal_with_its_traceback(project, server, command):
    rl = command("rl", f"{urls_flag(server)} --trainer.ranks 2", inject(project, FAIL_ON_THE_LAST_RANK))
    assert rl.wait() == 1
    assert "in exploding_update" in rl.output and "MemoryError: out of luck" in rl.output
    rl.assert_all_gone()


def run_with_kills(project, server, command, flags, moments):
    """Each of `moments` returns when it is time for a SIGKILL. The last attempt runs to the end."""
    flags = f"{flags} {urls_flag(server)} --ckpt.resume-step latest"
    for moment in [*moments, None]:
        saved = project.checkpoints() and buffer_dataset.load(
            project.run.checkpoint_at(project.checkpoints()[-1]) / "buffer"
        )
        buffered = {seed_for(0, group.id) for group in saved.pending.values() if group.rollouts} if saved else set()
        server.calls.clear()
        with trainer_thread(project.config(flags)):
            orchestrator = command("orchestrator", flags)
            if moment:
                moment(orchestrator)
                orchestrator.process.kill()
            assert orchestrator.wait() == (-signal.SIGKILL if moment else 0), orchestrator.output
        assert not buffered & {body["seed"] for body in server.group_requests()}
        assert not audit(project.run.root).breaches
        yield buffered


@pytest.mark.slow
def test_one_epoch_with_slow_problems_and_two_kills_trains_each_problem_once(project, server, command):
    async def every_fifth_is_slow(request, body, handler):
        is_slow = body and body.get("n", 1) > 1 and VOCAB[body["prompt"][-3]] in "05"
        await asyncio.sleep(0.7 if is_slow else 0)
        return await handler(request)

    server.hook = every_fifth_is_slow
    moments = [lambda run, step=step: run.wait_for(f"checkpoints/step_{step}\n") for step in (2, 6)]
    flags = "--max-steps 99 --epochs 1 --buffer.max-staleness 2"
    assert any(list(run_with_kills(project, server, command, flags, moments)))
    assert sorted(group["problem_id"] for group in project.groups()) == list(range(40))


@slow
def test_kills_in_the_middle_of_saves_leave_nothing_behind(project, server, command):
    rng = random.Random(0)

    def in_a_save(run):
        run.wait_for("Saved")
        wait_until(lambda: list(project.run.checkpoints.glob("*.partial")))
        time.sleep(rng.uniform(0, 0.02))

    list(run_with_kills(project, server, command, "--max-steps 30 --ckpt.interval 1 --ckpt.keep 2", [in_a_save] * 3))
    assert sorted(path.name for path in project.run.checkpoints.iterdir()) == ["step_29", "step_30"]
    # A resume sets aside the exports that are later than its checkpoint, since each is the only copy of its step.
    exports = [path for path in project.run.root.rglob("model.safetensors") if "superseded" not in path.parts]
    assert list(steps_in(project.run.weights)) == [30] and len(exports) == 1
    assert not [*project.run.root.rglob("*.partial"), *project.run.root.rglob("*.replaced")]
