"""`tandem set`, on runs whose trainer and server are threads of the test."""

import asyncio
import json
import math
import signal
from collections import Counter
from types import SimpleNamespace

import pytest
import tomli
import tomli_w

from orchestrator.checkpoint.live_changes import LiveChanges
from orchestrator.checkpoint.mirror import fetch
from orchestrator.checkpoint.store import Store
from orchestrator.monitor.report import write_report
from orchestrator.training.client import TrainerClient
from shared.config.live_keys import requested_values
from shared.errors import InputError, Stopped
from shared.runtime.layout import RunFolder, is_kept, steps_in
from tandem.audit import audit
from tandem.status import snapshots
from tandem.steer import set_keys
from tests.support.threads import orchestrate_here, trainer_thread, urls_flag


@pytest.fixture
def steered(project, monkeypatch):
    """A run in which each of `requests` is made just before its step's update. Gives what the commands said."""
    monkeypatch.setattr("shared.runtime.beacon.TICK_SECONDS", 0.01)
    monkeypatch.setattr("shared.runtime.mailbox.POLL_SECONDS", 0.01)
    monkeypatch.setattr("orchestrator.steering.POLL_SECONDS", 0.01)
    finish_gradient = TrainerClient.finish_gradient

    def steered(flags, requests, stop_before=None):
        said, teardowns = [], []

        async def ask_first(trainer):
            for each in requests.pop(step := trainer.weights.version + 1, []):
                try:
                    await asyncio.to_thread(set_keys, project.run.root, each.split(), 60, said.append)
                except InputError as error:
                    said.append(f"refused: {error}")
            if step == stop_before:
                teardowns[0].fail(Stopped(signal.SIGTERM))
                await asyncio.Future()
            await finish_gradient(trainer)

        async def beside(teardown):
            teardowns.append(teardown)

        monkeypatch.setattr(TrainerClient, "finish_gradient", ask_first)
        with trainer_thread(project.config(flags)):
            orchestrate_here(project.config(flags), beside, takes_requests=True)
        return [text for text in said if "is starting" not in text]

    return steered


def add_second_env(project):
    config = tomli.loads(project.config_path.read_text())
    config["env"].append(config["env"][0] | {"name": "more-letters"})
    project.config_path.write_text(tomli_w.dumps(config))


def rates(project):
    return [line["lr"] for line in project.steps()]


@pytest.mark.slow
def test_changes_hold_from_the_next_step_and_outlast_a_resume_from_the_mirror(project, server, steered, tmp_path):
    add_second_env(project)
    flags = f"{urls_flag(server)} --ckpt.mirror {tmp_path / 'mirror'} --ckpt.interval 100 --eval.interval 100"
    requests = {
        2: ["--trainer.optim.lr 2e-5 --ckpt.interval 3", "--max-steps 1", "--trainer.optim.lr 1 --eval.interval 0"],
        4: ["--max-steps 9 --env.more-letters.weight 3 --eval.interval 4 --ckpt.keep-weights-every 5"],
        8: ["--trainer.optim.lr 3e-5"],
    }
    with pytest.raises(Stopped):
        steered(flags, requests, stop_before=8)
    status = json.loads(next(snapshots(project.run.root)).as_json())
    assert status.items() >= {"state": "stopped", "step": 7, "last_step": 9, "checkpoint": 7}.items()
    project.run = RunFolder(tmp_path / "elsewhere")
    fetch(Store(f"file://{tmp_path / 'mirror'}"), project.run)
    assert steered(f"{flags} --output-dir {project.run.root} --ckpt.resume-step latest", {}) == []

    assert rates(project) == [1e-3, *[2e-5] * 6, 3e-5, 3e-5]
    assert list(steps_in(tmp_path / "run" / "checkpoints")) == [3, 6, 7] and project.checkpoints() == [7, 9]
    assert [line["step"] for line in project.evals()] == [0, 4, 8, 9] and is_kept(project.run.weights_at(5))
    envs = [group["env"] for group in project.groups()]
    assert Counter(envs[:16]) == {"letters": 8, "more-letters": 8}
    assert Counter(envs[-16:]) == {"letters": 4, "more-letters": 12}
    setups = [line["setup"] for line in project.steps()]
    assert setups == [setups[0]] * 3 + [setups[-1]] * 6 and setups[0] != setups[-1]
    assert not audit(project.run.root).breaches
    write_report([project.run.root], project.run.report)
    page = project.run.report.read_text()
    assert "<b>Step 2</b>: trainer.optim.lr: 0.001 -&gt; 2e-05" in page and '"dash":"dash"' in page.replace(" ", "")


@pytest.mark.slow
def test_a_supervised_run_follows_its_schedule_to_a_new_end(project, steered):
    """40 rows in steps of 16: the third step is a small one, and would be the last."""
    config = tomli.loads(project.config_path.read_text())
    del config["max_steps"]
    project.config_path.write_text(tomli_w.dumps(config))
    flags = "--supervised --groups-per-step 16 --trainer.optim.warmup-steps 2 --trainer.optim.decay cosine"
    requests = {1: ["--trainer.optim.lr 0.01"], 3: ["--epochs 4", "--max-steps 2"], 5: ["--max-steps 6"]}
    said = steered(flags, requests)
    assert "step 1 has the rate 0.005" in said[0] and "ends at step 6" in said[3]
    assert said[2].startswith("refused: max_steps: the next step is 3")
    assert [line["groups/trained"] for line in project.steps()] == [16, 16, 8, 16, 16, 16]
    assert rates(project)[:3] == [0.005, 0.01, 0.01]
    assert rates(project)[4:] == pytest.approx([0.005, 0.01 * (1 + math.cos(math.pi * 3 / 4)) / 2])
    assert project.checkpoints()[-1] == 6 and is_kept(project.run.weights_at(6))
    assert not audit(project.run.root).breaches


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["", "--deterministic"])
def test_a_new_sync_interval_keeps_the_staleness_bound(project, start_server, steered, flags):
    """The servers hold version 4 at step 7, and the new interval's next turn, at step 9, would be too late."""
    server = start_server(flags=flags)
    flags += f" {urls_flag(server)} --max-steps 10 --eval.env [] --buffer.max-staleness 3 --inference.sync-interval 4"
    said = steered(flags, {7: ["--inference.sync-interval 5", "--inference.sync-interval 3"]})
    assert said[0].startswith("refused: inference.sync_interval: 5 steps") and "4 -> 3" in said[1]
    assert len(project.steps()) == 10 and not audit(project.run.root).breaches


@pytest.mark.parametrize(
    ("flags", "request_", "message"),
    [
        ("", {"group_size": "2", "max_steps": "9", "nonsense": "1"}, "group_size, nonsense: cannot change"),
        ("", {"trainer.optim.lr": "nan"}, "trainer.optim.lr: .*finite"),
        ("", {"trainer.optim.lr": "-1"}, "trainer.optim.lr: .*greater"),
        ("", {"max_steps": "2.5"}, "max_steps: .*integer"),
        ("", {"env.1.weight": "2"}, r"env.1.weight: there is no such environment. This run has 0 \(letters\)"),
        ("", {"env.0.weight": "2"}, "only one environment"),
        ("--eval.env []", {"eval.interval": "2"}, "eval.interval: would have no effect"),
        ("--supervised", {"inference.sync_interval": "1"}, "has no servers"),
        ("--critic.warmup-steps 3", {"max_steps": "3"}, "critic.warmup_steps: leaves none"),
    ],
)
def test_a_request_is_checked_as_a_config_is(project, flags, request_, message):
    with pytest.raises(InputError, match=message):
        requested_values(project.config(flags), request_)


@pytest.mark.parametrize(
    ("flags", "launch", "expected"),
    [
        ("--ckpt.resume-step latest", "next", [0.1, 0.1, 0.2]),  # as after a crash
        ("--ckpt.resume-step 4", "next", [0.1, 0.1, 0.1]),  # the user leaves the later history
        ("--ckpt.resume-step 4", "first", [0.1, 0.1, 0.2]),  # `rl` restarts with the flags that it was given
        ("--ckpt.resume-step latest --trainer.optim.lr 0.5", "next", [0.5, 0.5, 0.5]),
        ("--ckpt.resume-step latest --max-steps 99", "next", [0.1, 0.1, 0.2]),
    ],
)
def test_what_a_start_from_step_4_keeps(project, flags, launch, expected):
    first = LiveChanges(project.config(), None, "first")
    first.record(3, {"trainer.optim.lr": 0.1})
    first.record(6, {"trainer.optim.lr": 0.2})
    start = SimpleNamespace(is_branch=False, manifest=SimpleNamespace(step=4))
    for _ in range(2):  # the same command again finds the same
        changes = LiveChanges(project.config(flags), start, launch)
        changes.save()
        assert [changes.values_at(step)["trainer.optim.lr"] for step in (4, 5, 6)] == expected
    assert LiveChanges(project.config(), None, "anew").values_at(9)["trainer.optim.lr"] == 1e-3


def test_a_change_after_a_rewind_replaces_those_that_are_still_to_come(project):
    changes = LiveChanges(project.config(), None, "first")
    changes.record(6, {"trainer.optim.lr": 0.2, "max_steps": 50})
    assert changes.record(5, {"trainer.optim.lr": 0.3}) == ["trainer.optim.lr: 0.001 -> 0.3"]
    assert (changes.values_at(7)["trainer.optim.lr"], changes.values_at(7)["max_steps"]) == (0.3, 50)
