import json
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from orchestrator.monitor import trackers
from shared.errors import InputError


@pytest.mark.slow
def test_tensorboard_goes_on_after_a_resume_and_forgets_what_was_rewound(project, train):
    train("--log.tensorboard")
    train("--log.tensorboard --ckpt.resume-step 2 --max-steps 3 --seed 1")
    events = EventAccumulator(str(project.run.tensorboard)).Reload()
    expected = [(line["step"], pytest.approx(line["reward/mean"])) for line in project.steps()]
    assert [(event.step, event.value) for event in events.Scalars("reward/mean")] == expected
    assert [event.step for event in events.Scalars("eval/letters/reward")] == [0, 2, 3]


def history_in(path):
    """The file is LevelDB's log: after a header of 7 bytes, pieces of records in blocks of 32 KiB."""
    data, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        pieces, place = pieces + data[place + 7 : place + 7 + size], place + 7 + size
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):
            items, pieces = Record.FromString(pieces).history.item, b""
            yield {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_weights_and_biases_offline_keeps_one_id_across_a_resume(project, train, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(project.folder))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train("--log.wandb.mode offline --max-steps 2")
    train("--log.wandb.mode offline --ckpt.resume-step latest")
    wandb.teardown()
    files = sorted(project.run.root.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{json.loads(project.run.identity.read_text())['run']}.wandb"}
    logged = [(row["step"], row["reward/mean"]) for path in files for row in history_in(path) if "reward/mean" in row]
    assert logged == [(line["step"], line["reward/mean"]) for line in project.steps()] and len(logged) == 4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["__init__", "write", "close"])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_tracker_that_fails_or_hangs_does_not_end_training(project, train, monkeypatch, caplog, method, hangs):
    over = threading.Event()
    monkeypatch.setattr(trackers.TensorBoard, method, lambda *args, **options: over.wait() if hangs else 1 / 0)
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.5)
    train("--log.tensorboard --max-steps 2")
    over.set()
    assert project.checkpoints() == [2] and ("has not taken" if hangs else "goes on without it") in caplog.text


def test_a_missing_extra_is_named(project, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match="--extra wandb"):
        trackers.check_installed(project.config("--log.wandb.project p"))
