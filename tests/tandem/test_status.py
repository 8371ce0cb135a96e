"""Telling a run's state from its folder."""

import io
import json
import shutil
import signal
import threading
from contextlib import nullcontext
from pathlib import Path

import msgspec
import pytest
from rich.console import Console

from orchestrator.monitor.metrics_file import is_evaluation, is_step, last_line
from shared.errors import InputError, Stopped, TandemError
from shared.runtime.beacon import Beacon
from shared.runtime.layout import RunFolder
from shared.runtime.run_status import Overview, Request, RunState, RunStatus, boot_id, mailbox_of
from tandem.status import snapshots, watch
from tandem.steer import set_keys, stop
from tests.support.threads import wait_until

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("shared.runtime.beacon.TICK_SECONDS", 0.01)
    (run := RunFolder(tmp_path)).lock.touch()
    return run


def status_of(run):
    return json.loads(next(snapshots(run.root)).as_json())


@pytest.mark.parametrize(
    ("error", "state", "reason"),
    [
        (None, "finished", None),
        (Stopped(2), "stopped", "stopped by SIGINT"),
        (InputError("no data"), "failed", "no data"),
    ],
)
def test_a_run_says_how_it_ended(run, error, state, reason):
    beacon = Beacon(run).__enter__()
    assert status_of(run).items() >= {"state": "starting", "live": True, "step": 0}.items()
    beacon.__exit__(None, error, None)
    assert status_of(run).items() >= {"state": state, "live": False, "reason": reason}.items()
    said = []
    stop(run.root, 1, said.append)
    assert said[0].startswith("There is nothing to stop") and not run.requests.exists()
    with pytest.raises(TandemError, match="no live run took the change"):
        set_keys(run.root, ["--max-steps", "9"], 1, print)


def test_another_machines_run_is_dead_only_once_it_is_silent(run, monkeypatch):
    """Its lock looks free from here."""
    monkeypatch.setattr("shared.runtime.beacon.boot_id", lambda: "another")
    monkeypatch.setattr("shared.runtime.beacon.fcntl.flock", lambda *args: None)
    with Beacon(run) as beacon:
        beacon.update(state=RunState.RUNNING)
        wait_until(lambda: status_of(run)["state"] == "running")
    monkeypatch.setattr("shared.runtime.mailbox.SILENCE_SECONDS", 0.1)
    mailbox_of(run).reply(RunStatus("any", "node7", "another", RunState.RUNNING))
    assert status_of(run)["state"] == "dead"


def test_a_silent_run_on_this_machine_is_frozen_while_it_holds_its_lock(run, monkeypatch):
    monkeypatch.setattr("shared.runtime.mailbox.SILENCE_SECONDS", 0.1)
    with Beacon(run) as beacon:
        beacon.hand_over()
        assert status_of(run)["state"] == "frozen"
        with pytest.raises(TandemError, match="was not stopped"):
            stop(run.root, 1, print)
    monkeypatch.setattr("shared.runtime.mailbox.SILENCE_SECONDS", 1e9)
    mailbox_of(run).reply(RunStatus("any", "here", boot_id(), RunState.RUNNING))
    assert status_of(run)["state"] == "dead"


def test_a_request_reaches_only_the_launch_that_it_names(run, monkeypatch):
    signals = []
    monkeypatch.setattr("shared.runtime.beacon.os.kill", lambda pid, signum: signals.append(signum))
    with Beacon(run) as beacon:
        requests = [Request("earlier", "a", stop=True), Request(beacon.launch, "b", settings={"max_steps": "9"})]
        mailbox_of(run).post(["{broken", *(msgspec.json.encode(each).decode() for each in requests)])
        assert wait_until(beacon.unanswered) == requests[1:] and not signals


@pytest.mark.parametrize("is_saved", [True, False])
def test_stop_becomes_a_sigterm_and_says_whether_the_last_step_was_saved(run, monkeypatch, is_saved):
    def on_signal(pid, signum):
        run.checkpoint_at(3 if is_saved else 2).mkdir(parents=True)
        beacon.end(128 + signum, str(Stopped(signum)))

    monkeypatch.setattr("shared.runtime.beacon.os.kill", on_signal)
    run.metrics.write_text('{"step": 3, "time/step": 1}\n')
    said, failure = [], pytest.raises(TandemError, match="Its last checkpoint is of step 2")
    with Beacon(run) as beacon, nullcontext() if is_saved else failure:
        stop(run.root, 60, said.append)
    assert ("stopped at step 3 (by `tandem stop`)" in said[-1]) == is_saved


@pytest.mark.parametrize("error", [Stopped, KeyboardInterrupt])
@pytest.mark.parametrize(("is_asked", "cause"), [(True, "`tandem stop`"), (False, "SIGTERM")])
def test_the_error_that_ends_a_run_says_what_stopped_it(run, monkeypatch, error, is_asked, cause):
    """`rl` may pass the signal on before its orchestrator has read the request."""
    monkeypatch.setattr(Beacon, "_tick", lambda self: None)
    with pytest.raises(Stopped) as caught, Beacon(run) as beacon:
        request = Request(beacon.launch if is_asked else "earlier", "a", stop=True)
        mailbox_of(run).post([msgspec.json.encode(request).decode()])
        raise error(signal.SIGTERM)
    assert (str(caught.value), caught.value.exit_code) == (f"stopped by {cause}", 143)
    assert status_of(run)["reason"] == f"stopped by {cause}"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_watch_follows_a_run_to_its_end_and_shows_its_words_as_text(run, is_terminal):
    screen, ended = io.StringIO(), []
    console = Console(file=screen, force_terminal=is_terminal, force_interactive=is_terminal, width=200)
    counts = dict.fromkeys(["groups/filtered", "groups/failed", "groups/expired", "rollouts/failed"], 0)
    run.metrics.write_text(
        json.dumps({"step": 3, "time/step": 2, "reward/mean": 0.5, "grad_norm": None} | counts) + "\n"
    )
    shown = "[red]0.5\\x07" if is_terminal else "step 3/8  reward 0.500  grad nan  2.0 s"
    with Beacon(run) as beacon:
        beacon.update(state=RunState.RUNNING, overview=Overview(3, 8, 2.0, [("Reward", "[red]0.5\x07")]))
        (thread := threading.Thread(target=lambda: ended.append(watch(run.root, console)))).start()
        wait_until(lambda: shown in screen.getvalue())
    thread.join()
    assert ended == ["finished"] and "finished at step 3" in screen.getvalue()
    assert ("0:00:10 left" in screen.getvalue()) == is_terminal


@pytest.mark.parametrize("metrics", sorted(FIXTURES.rglob("metrics.jsonl")), ids=lambda path: path.parent.name)
def test_the_folders_of_earlier_releases_are_not_live(metrics, tmp_path):
    status = status_of(RunFolder(shutil.copytree(metrics.parent, tmp_path / "run")))
    assert status["step"] == json.loads(metrics.read_text().splitlines()[-1])["step"]
    assert status["state"] in ("finished", "unknown")


def test_a_folder_that_is_no_run_and_a_key_that_cannot_change_are_refused(tmp_path):
    with pytest.raises(InputError, match="not a run folder"):
        status_of(RunFolder(tmp_path))
    with pytest.raises(InputError, match=r"sampling\.max_tokens: cannot change"):
        set_keys(tmp_path, ["--sampling.max-tokens", "9"], 1, print)
    with pytest.raises(InputError, match="name each key as a flag"):
        set_keys(tmp_path, ["trainer.optim.lr=1e-5"], 1, print)


def test_a_sweeps_folder_is_refused_with_the_names_of_its_runs(tmp_path):
    (tmp_path / "seed-0").mkdir()
    for name in ("sweep.json", "seed-0/run.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=r"holds a sweep.*: seed-0$"):
        set_keys(tmp_path, ["--max-steps", "9"], 1, print)


def test_the_last_line_is_found_however_far_back_it_is(run):
    lines = [{"step": 0, "time/eval": 1}, *({"step": step, "time/step": 1} for step in range(1, 9000))]
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 9000, "ti')
    assert (last_line(run.metrics, is_evaluation), last_line(run.metrics, is_step)) == (lines[0], lines[-1])
