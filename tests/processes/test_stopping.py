"""Every way out of a run that the trainer survives, through the real commands."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tandem.audit import audit
from tests.support.marks import exhaustive
from tests.support.models import load_reference
from tests.support.threads import urls_flag, wait_until

ENDLESS = "--max-steps 100000 --ckpt.interval 100000"
slow = pytest.mark.slow

SCRIPT = """
import signal, sys, tandem
{}
tandem.train(config=["config.toml", "more.toml"], max_steps=100000, ckpt={{"interval": 100000}})
"""
BLOCKS_IN_STEP_3 = """
import os, pathlib, threading

def loss(logprobs, advantages):
    is_last_rank = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))
    if is_last_rank and pathlib.Path("run/rollouts/step_2.parquet").exists():
        threading.Event().wait()
    return -advantages * logprobs
"""


def start_script(project, command, settings, first=""):
    (project.folder / "more.toml").write_text(settings)
    (project.folder / "script.py").write_text(SCRIPT.format(first))
    return command("python", args=["script.py"])


def assert_saved_and_resumes(project, train):
    [step] = project.checkpoints()
    assert step == project.steps()[-1]["step"] > 0
    train(f"--ckpt.resume-step latest --max-steps {step + 1}")
    assert not project.run.superseded(2).root.exists() and not audit(project.run.root).breaches


@pytest.mark.slow
@pytest.mark.parametrize("way", ["two commands", *(pytest.param(each, marks=exhaustive) for each in ("rl", "py"))])
def test_an_outage_saves_every_step(project, start_server, command, train, way):
    server = start_server()
    flags = f"{ENDLESS} {urls_flag(server)} --inference.outage-timeout 2"
    if way == "py":
        started = [start_script(project, command, f"[inference]\nurls = ['{server.url}']\noutage_timeout = 2")]
    else:
        started = [command(name, flags) for name in (["rl"] if way == "rl" else ["orchestrator", "trainer"])]
    started[0].wait_for("step 15/")
    server.stop()
    assert {each.wait() for each in started} == {1}
    assert "no server is working" in started[0].output and "Then, while" not in started[0].output
    assert_saved_and_resumes(project, train)


@slow
def test_a_script_with_a_config_of_300_kb_saves_before_sigterm_to_every_process_ends_it(project, command, train):
    project.set_reward("def many_a(completion, words): return len(set(completion)) + words.count('word') - 60_000")
    project.configure(reward={"function": "rewards.py:many_a", "args": {"words": "word " * 60_000}})
    script = start_script(project, command, "[trainer]\nranks = 2")
    script.wait_for("step 3/")
    for process in script.family():
        process.terminate()
    assert script.wait() == -signal.SIGTERM and "stopped by SIGTERM" in script.output
    assert 0 < project.steps()[0]["reward/mean"] <= 6
    assert_saved_and_resumes(project, train)
    script.assert_all_gone()


@pytest.mark.parametrize(
    ("signum", "first", "code"),
    [
        pytest.param(signal.SIGKILL, "", -signal.SIGKILL, marks=exhaustive),
        pytest.param(signal.SIGTERM, "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))", 7, marks=exhaustive),
    ],
)
def test_a_run_saves_however_its_script_ends(project, server, command, train, signum, first, code):
    script = start_script(project, command, f"[inference]\nurls = ['{server.url}']", first)
    script.wait_for("step 3/")
    script.process.send_signal(signum)
    assert script.wait() == code
    script.assert_all_gone()
    assert_saved_and_resumes(project, train)


@pytest.mark.parametrize(
    ("names", "ranks"),
    [pytest.param(["orchestrator", "trainer"], 1, marks=slow), pytest.param(["rl"], 2, marks=exhaustive)],
)
def test_a_loss_that_blocks_is_shown_and_sigterm_still_saves(project, server, command, train, names, ranks):
    (project.folder / "own.py").write_text(BLOCKS_IN_STEP_3)
    flags = f"{ENDLESS} {urls_flag(server)} --trainer.loss.function own.py:loss --trainer.ranks {ranks}"
    started = [command(name, f"{flags} --trainer.heartbeat-timeout 3") for name in names]
    started[0].wait_for("The trainer has been at one pass")
    shown = (lambda: started[0].output) if ranks == 1 else project.run.log("trainer").read_text
    wait_until(lambda: "in loss\n    threading.Event().wait()" in shown())
    started[0].process.terminate()
    for each in started:
        assert each.wait(60) == 143, each.output  # well within the grace period
        each.assert_all_gone()
    assert_saved_and_resumes(project, train)


@pytest.mark.parametrize(
    "frozen", [pytest.param("trainer", marks=slow), pytest.param("orchestrator", marks=exhaustive)]
)
def test_sigterm_ends_everything_after_the_grace_period_even_if_a_process_is_frozen(server, command, frozen):
    rl = command("rl", f"{ENDLESS} {urls_flag(server)} --ckpt.grace-period 1 --trainer.heartbeat-timeout 600")
    rl.wait_for("step 2/")
    rl.family(frozen)[0].suspend()
    rl.process.terminate()
    assert rl.wait(30) == 143 and "has not stopped within ckpt.grace_period = 1 s" in rl.output
    rl.assert_all_gone()


@pytest.mark.parametrize("restarts", [pytest.param(each, marks=exhaustive) for each in (0, 1)])
def test_a_pass_that_fails_loses_no_step(project, server, command, restarts):
    fails_once = "if not os.path.exists('failed'): os.mkdir('failed'); raise MemoryError('out of luck')"
    (project.folder / "own.py").write_text(BLOCKS_IN_STEP_3.replace("threading.Event().wait()", fails_once))
    flags = f"--trainer.loss.function own.py:loss --ckpt.interval 99 --ckpt.max-restarts {restarts} --max-steps 6"
    rl = command("rl", f"{flags} {urls_flag(server)}")
    assert rl.wait() == 1 - restarts and "MemoryError: out of luck" in rl.output, rl.output
    saved = project.checkpoints()[0]
    assert saved >= 2 and not audit(project.run.root).breaches
    if restarts:
        assert f"at step {saved} where the old one had reached {saved}" in rl.output
    else:
        assert saved == project.steps()[-1]["step"]


GROWS_FOR_A_WHILE = """
import pathlib, time
from shared.runtime.grace import end_after_grace
from shared.runtime.layout import RunFolder

(folder := pathlib.Path("checkpoints/step_1.partial/trainer")).mkdir(parents=True)
end_after_grace(RunFolder(pathlib.Path()), 1)
for size in range(15):
    (folder / "state").write_bytes(bytes(size))
    time.sleep(0.1)
print("written", flush=True)
time.sleep(600)
"""


@pytest.mark.slow
def test_the_grace_period_does_not_cut_short_a_save_that_gets_on(command):
    saver = command("python", args=["-c", GROWS_FOR_A_WHILE])
    assert saver.wait(30) == 143 and "written" in saver.output


def on_a_volume(project, folder, kilobytes, *args):
    """Run a command with an empty file system mounted at `folder`. What it leaves there is then in `left`."""
    folder.mkdir(parents=True)
    mount = f"mount -t tmpfs -o size={kilobytes}k tmpfs {folder}"
    alone = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*alone, mount], capture_output=True, check=False).returncode:
        pytest.skip("this user may not mount a file system in a namespace of its own")
    script = f'{mount} && "$@"; code=$?; cp -a {folder} left; exit $code'
    command = [*alone, script, "sh", Path(sys.executable).with_name(args[0]), *args[1:]]
    done = subprocess.run(command, cwd=project.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    return done.returncode, done.stdout.decode(), project.folder / "left"


def kilobytes_in(path):
    """In whole pages, as a tmpfs counts."""
    return sum(-(-each.stat().st_size // 4096) * 4 for each in [path, *path.rglob("*")] if each.is_file())


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=exhaustive), pytest.param(2, marks=slow)])
def test_a_disk_that_fills_during_a_save_is_named(project, server, ranks):
    args = project.args(f"{urls_flag(server)} --trainer.ranks {ranks}")
    code, output, left = on_a_volume(project, project.run.checkpoints, 160, "rl", *args)
    assert code == 1 and "Traceback" not in output and not list(left.iterdir()), output
    assert f"cannot write {project.run.checkpoint_at(2)}" in output and "No space left on device" in output
    assert "unexpected pos" not in output


@pytest.mark.parametrize("room", [pytest.param("all", marks=slow), pytest.param("the tensors", marks=exhaustive)])
def test_an_export_to_a_mounted_volume_is_whole_or_names_the_full_disk(project, train, room):
    train("--max-steps 2")
    weights, volume = project.run.weights_at(2), project.folder / "volume"
    size = kilobytes_in(weights if room == "all" else weights / "model.safetensors")
    code, output, left = on_a_volume(
        project, volume, size + 4, "tandem", "export", project.run.checkpoint_at(2), volume
    )
    if room == "all":
        assert code == 0 and load_reference(left), output
        assert {each.name for each in left.iterdir()} == {each.name for each in weights.iterdir()} - {".keep"}
        torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (left, weights)), rtol=0, atol=0)
    else:
        assert output.splitlines()[-1] == f"error: cannot write {volume}: No space left on device"
        assert code == 2 and "Traceback" not in output and not list(left.iterdir())
