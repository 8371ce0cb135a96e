"""Runs whose disk is gone, with moto's S3 or a folder as their mirror."""

import itertools
import shutil
import threading
import uuid

import pytest

from orchestrator.checkpoint.history import claim
from orchestrator.checkpoint.mirror import fetch, start_from_mirror
from orchestrator.checkpoint.store import Store
from orchestrator.checkpoint.upload import Uploader
from shared.errors import InputError, TandemError
from shared.runtime.layout import RunFolder, steps_in
from tandem.audit import audit
from tests.orchestrator.test_deterministic import run as train_alone
from tests.support.object_store import ObjectStore
from tests.support.threads import urls_flag, wait_until

LATEST = "--ckpt.resume-step latest"


@pytest.fixture
def s3(monkeypatch):
    with ObjectStore() as store:
        for name, value in store.environ.items():
            monkeypatch.setenv(name, value)
        store.files.clear_instance_cache()  # an instance keeps its address
        store.files.mkdir(bucket := uuid.uuid4().hex)
        store.url = f"s3://{bucket}/run"
        yield store


@pytest.fixture
def start(project):
    def start(url, flags=""):
        with claim(config := project.config(flags := f"--ckpt.mirror {url} {flags}")) as run:
            start_from_mirror(config, run)
        train_alone(project, flags)

    return start


def contents(run, folders=("checkpoints", "rollouts", "evaluations", "weights")):
    paths = [path for folder in folders for path in (run.root / folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(run.root)): path.read_bytes() for path in paths}


def fetched(url, folder):
    fetch(Store(url), run := RunFolder(folder))
    return run


@pytest.mark.slow
def test_a_deterministic_run_that_loses_its_disk_ends_as_one_that_kept_it(project, start, s3):
    flags = "--deterministic --ckpt.keep 1 --ckpt.keep-best eval/letters/reward --ckpt.keep-weights-every 2"
    for steps in (4, 6):
        train_alone(project, f"{flags} {LATEST} --max-steps {steps}")
    kept, best = project.outcome(), contents(project.run, ["weights/best/"])
    shutil.rmtree(project.run.root)
    start(s3.url, f"{flags} {LATEST} --max-steps 4")
    shutil.rmtree(project.run.root)
    start(s3.url, f"{flags} {LATEST} --max-steps 6")
    assert project.outcome() == kept and not audit(project.run.root).breaches
    assert (project.run.best / "model.safetensors").read_bytes() == best["weights/best/model.safetensors"]
    assert project.steps()[-1]["mirror/step"] == 4 and s3.written.count("rollouts/step_1.parquet") == 1
    assert contents(fetched(s3.url, project.folder / "copy")) == contents(project.run)
    assert [path.rpartition("/")[2] for path in s3.files.ls(f"{s3.url}/checkpoints")] == ["step_6"]


@pytest.mark.slow
def test_a_kill_at_any_write_leaves_the_old_commit_or_the_new_one(project, train, tmp_path):
    """The second copy is of a run that went back, so it has other files at paths that the first one needs."""
    flags, store, sent = "--eval.env [] --ckpt.interval 1", Store(f"file://{tmp_path}/store"), []
    train(f"{flags} --max-steps 2")
    Uploader(store, project.run, 1).upload(2)
    old = contents(fetched(store.url, tmp_path / "old"))
    train(f"{flags} --max-steps 2 --ckpt.resume-step 1 --trainer.optim.lr 0.1 --seed 1")
    new = {name: each for name, each in contents(project.run).items() if "checkpoints/step_1" not in name}
    shutil.copytree(tmp_path / "store", tmp_path / "before")
    ids, at = project.run.mirror_ids.read_text(), store._at

    class Killed(BaseException):
        pass

    class Dying:
        def __init__(self, system):
            self.system = system

        def __getattr__(self, name):
            def call(*args, **options):
                result = getattr(self.system, name)(*args, **options)
                if name in ("put_file", "pipe_file", "rm_file") and not next(writes_left):
                    if name != "rm_file":  # with half of it written
                        self.system.pipe_file(path := args[name == "put_file"], self.system.cat_file(path)[:9])
                    raise Killed
                return result

            return call

    for last in itertools.count():
        for folder in ("store", "copy", "again"):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
        shutil.copytree(tmp_path / "before", tmp_path / "store")
        project.run.mirror_ids.write_text(ids)
        writes_left, store._at = itertools.count(last, -1), lambda key: (Dying(at(key)[0]), at(key)[1])
        try:
            Uploader(store, project.run, 1).upload(2)
            break
        except Killed:
            sent.append([old, new].index(contents(fetched(store.url, tmp_path / "copy"))))
        Uploader(Store(store.url), project.run, 1).upload(2)
        assert contents(fetched(store.url, tmp_path / "again")) == new
    assert old != new and sent == sorted(sent) and min(sent.count(0), sent.count(1)) > 5


@pytest.mark.slow
def test_a_store_that_is_down_stops_nothing_says_so_and_gets_all_at_the_next_start(project, start, s3, caplog):
    s3.before = lambda method, key: 403
    start(s3.url)
    assert project.steps()[-1]["step"] == 4 and "mirror/step" not in project.steps()[-1]
    assert all(text in caplog.text for text in ("does not answer", "did not take step 4", "is incomplete"))
    s3.before = lambda method, key: None
    start(s3.url, LATEST)
    assert steps_in(fetched(s3.url, project.folder / "copy").checkpoints).keys() == {4}


@pytest.mark.slow
def test_a_store_that_hangs_holds_up_neither_training_nor_the_end(project, start, s3, caplog):
    goes_on = threading.Event()
    s3.before = lambda method, key: goes_on.wait() and 403 if key.endswith(".distcp") else None
    try:
        start(s3.url, "--max-steps 6 --ckpt.interval 1 --ckpt.keep 1 --ckpt.grace-period 1 --eval.env []")
    finally:
        goes_on.set()
    assert project.checkpoints() == [1, 6]  # the first was still being read
    assert "falling behind" in caplog.text and "is incomplete" in caplog.text


def test_with_no_checkpoint_here_a_store_that_is_down_is_not_taken_for_an_empty_one(start, s3):
    s3.before = lambda method, key: 403
    with pytest.raises(TandemError, match="cannot be read"):
        start(s3.url, LATEST)


@pytest.mark.slow
def test_no_start_overwrites_what_is_not_its_own(project, start, tmp_path):
    start(url := f"{tmp_path}/store", "--max-steps 2 --eval.env []")
    old = project.run.root.rename(tmp_path / "old")
    with pytest.raises(InputError, match="holds step 2 of another run"):
        start(url)
    for flags in ("", LATEST):
        with pytest.raises(InputError, match="is no mirror, but has files"):
            start(old, flags)
    start(url, f"{LATEST} --eval.env []")
    with pytest.raises(InputError, match="holds step 4 of another run, or of this one as it went on elsewhere"):
        start(url, f"{LATEST} --output-dir {old}")
    with pytest.raises(InputError, match="holds step 4"):  # as a machine that was only thought to be gone would
        Uploader(Store(url), RunFolder(old), 3).upload(2)


@pytest.mark.slow
def test_a_damaged_copy_is_passed_over_and_deleted_models_stay_in_the_mirror(project, start, tmp_path, caplog):
    start(url := f"{tmp_path}/store", "--max-steps 2 --eval.env []")
    model = contents(project.run, ["weights/step_2"])
    shutil.rmtree(project.run.weights_at(2))
    start(url, f"{LATEST} --eval.env [] --ckpt.keep 1")
    start(url, f"{LATEST} --eval.env [] --max-steps 6")
    shutil.rmtree(project.run.root)
    next((tmp_path / "store/checkpoints/step_6/trainer").glob("*.distcp")).write_text("other")
    start(url, f"{LATEST} --eval.env [] --max-steps 5")
    assert "Passing over step 6" in caplog.text and project.checkpoints() == [4, 5]
    assert model and contents(project.run, ["weights/step_2"]) == model and not audit(project.run.root).breaches


@pytest.mark.slow
def test_a_model_that_is_gone_from_the_store_costs_no_checkpoint(project, start, tmp_path, caplog):
    start(url := f"{tmp_path}/store", "--max-steps 2 --eval.env []")
    (tmp_path / "store/weights/step_2/model.safetensors").unlink()
    copy = fetched(url, tmp_path / "copy")
    assert "weights/step_2 is left out" in caplog.text and not copy.weights_at(2).exists()
    assert not audit(copy.root).breaches and copy.checkpoint_at(2).is_dir()
    shutil.rmtree(project.run.weights_at(2))
    start(url, f"{LATEST} --eval.env []")
    assert not any("weights/step_2" in name for name in Store(url).commits()[-1].files)


def test_a_bucket_that_does_not_exist_is_not_taken_for_an_empty_one(start, s3):
    with pytest.raises(TandemError, match="there is no bucket misspelt"):
        start("s3://misspelt/run", LATEST)


@pytest.mark.parametrize(("url", "said"), [("nowhere://run", "Protocol not known"), ("{}/copy", "must lie apart")])
def test_a_url_that_cannot_work_is_refused(project, start, url, said):
    with pytest.raises(InputError, match=said):
        start(url.format(project.run.root))


@pytest.mark.slow
def test_a_machine_that_vanishes_during_an_upload(project, start_server, command, s3):
    is_sending, goes_on = threading.Event(), threading.Event()

    def stall_the_second(method, key):
        if key.endswith(".distcp") and "commits/1.json" in s3.written:
            is_sending.set()
            return goes_on.wait() and 403

    s3.before, flags = stall_the_second, f"--ckpt.mirror {s3.url} {LATEST}"
    first = command("rl", f"{flags} {urls_flag(start_server())} --max-steps 9999")
    wait_until(is_sending.is_set, 120)
    first.kill_all()
    goes_on.set()
    s3.before = lambda method, key: None
    shutil.rmtree(project.run.root)
    second = command("rl", f"{flags} {urls_flag(start_server())} --max-steps 6").succeeds()
    assert "Fetching step 2" in second.output and "Mirrored step 6" in second.output
    command("tandem", args=["fetch", s3.url, "copy"]).succeeds()
    result = audit(project.folder / "copy")
    assert (result.num_steps, result.checkpoint, result.breaches) == (6, 6, [])
    assert (project.folder / "copy/weights/step_6/model.safetensors").is_file()
