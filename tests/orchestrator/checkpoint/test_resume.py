import asyncio
import errno
import json
import os
import pickle
import re
import shutil
import signal
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from orchestrator.buffer.groups import State
from orchestrator.checkpoint import buffer_dataset
from orchestrator.checkpoint.history import claim
from orchestrator.checkpoint.manifest import read_manifest, write_manifest
from orchestrator.checkpoint.rollout_settings import hash_code
from orchestrator.migrations import FORMAT
from orchestrator.monitor.metrics_file import read_metrics
from orchestrator.rollouts.generation import seed_for
from shared.config.cli import parse
from shared.errors import InputError, Stopped, TandemError
from shared.runtime.layout import steps_in
from tandem.audit import audit
from tests.support.models import make_model

ON_POLICY = "--buffer.max-staleness 0"


def weights(project, step):
    return load_file(project.run.weights_at(step) / "model.safetensors")


def samples(project):
    return sorted((row["step"], row["problem_id"], row["epoch"], row["completion_ids"]) for row in project.rollouts())


def stop_when(condition):
    async def beside(teardown):
        while not condition():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.5)
        teardown.fail(Stopped(signal.SIGTERM))

    return beside


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 4], ids=["in an epoch", "at the end of an epoch"])
def test_an_on_policy_resume_samples_and_learns_what_the_unbroken_run_did(project, train, step):
    flags = (
        f"{ON_POLICY} --max-steps 6 --groups-per-step 10 --trainer.optim.warmup-steps 3 --trainer.optim.decay cosine"
    )
    train(flags)
    unbroken = samples(project), [line["lr"] for line in project.steps()], weights(project, 6)
    train(f"{flags} --ckpt.resume-step {step}")
    assert (samples(project), [line["lr"] for line in project.steps()]) == unbroken[:2]
    torch.testing.assert_close(weights(project, 6), unbroken[2], atol=2e-5, rtol=0)
    assert not audit(project.run.root).breaches


def test_a_resume_takes_a_new_rate_and_a_later_end(project, train):
    train()
    final = weights(project, 4)
    train("--ckpt.resume-step latest --max-steps 6 --trainer.optim.lr 0")
    assert [line["lr"] for line in project.steps()] == [1e-3] * 4 + [0, 0]
    torch.testing.assert_close(weights(project, 6), final, atol=0, rtol=0)
    assert list(steps_in(project.run.weights)) == [4, 6]


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1, 2])
@pytest.mark.parametrize("fill", ["empty", "part", "full"])
def test_buffered_groups_are_kept_and_those_in_flight_are_asked_again(project, server, train, staleness, fill):
    capacity = 4 * (staleness + 1)
    wanted = range(8, 8 + capacity)  # the groups that are pending at step 2
    finished = set({"empty": [], "part": wanted[1::2], "full": wanted}[fill])
    held = {seed_for(0, group) for group in wanted if group not in finished}

    async def hold(request, body, handler):
        is_eval_at_2 = body and body.get("n") == 1 and body["cache_salt"].endswith("v2")
        if is_eval_at_2 or (body and body.get("seed") in held):
            await asyncio.sleep(600)
        return await handler(request)

    server.hook, flags = hold, f"--buffer.max-staleness {staleness} --max-steps 6"
    with pytest.raises(Stopped):
        train(flags, stop_when(lambda: len(server.group_requests()) == wanted.stop))
    saved = buffer_dataset.load(project.run.checkpoint_at(2) / "buffer").pending
    assert list(saved) == list(wanted)
    assert {group.id for group in saved.values() if group.state is State.READY} == finished

    server.hook, server.calls = None, []
    train(f"{flags} --ckpt.resume-step latest")
    assert {body["seed"] for body in server.group_requests()} == {seed_for(0, n) for n in set(range(8, 24)) - finished}
    assert next(label for path, _, label in server.calls if path == "/v1/completions").endswith("-2.1-v2")
    versions = {group["group_id"]: group["version"] for group in project.groups()}
    assert all(versions[group] == saved[group].version for group in finished)
    assert [line["step"] for line in project.evals()] == [0, 2, 4, 6]  # the one at 2 was missing, and ran again
    assert not audit(project.run.root).breaches


@pytest.mark.slow
def test_a_resume_with_a_smaller_bound_and_batch_queues_again_what_no_longer_fits(project, train):
    train("--buffer.max-staleness 4 --max-steps 10")
    train(f"--ckpt.resume-step 4 {ON_POLICY} --groups-per-step 3 --epochs 1 --max-steps 99")
    assert project.groups("expired") and all(line["staleness/max"] == 0 for line in project.steps()[4:])
    assert sorted(group["problem_id"] for group in project.groups()) == list(range(40))
    assert not audit(project.run.root).breaches


@pytest.mark.slow
def test_a_rewind_moves_later_steps_aside_and_latest_continues_the_new_history(project, train):
    flags = "--max-steps 10 --ckpt.interval 5"
    train(flags)
    train(f"{flags} --ckpt.resume-step 5 --trainer.optim.lr 0.002 --max-steps 7")
    shutil.rmtree(project.run.checkpoint_at(7))  # as if it was killed before this one
    train(f"{flags} --ckpt.resume-step latest --trainer.optim.lr 0.003")
    assert [line["lr"] for line in project.steps()] == [0.001] * 5 + [0.003] * 5
    assert [line["step"] for line in project.evals()] == [0, 2, 4, 6, 8, 10]
    aside = project.run.superseded(2)
    assert list(steps_in(aside.rollouts)) == [6, 7, 8, 9, 10]
    assert list(steps_in(aside.checkpoints)) == list(steps_in(aside.weights)) == [10]
    assert {json.loads(line)["step"] for line in aside.metrics.read_text().splitlines()} == {6, 7, 8, 9, 10}
    assert not audit(project.run.root).breaches


@pytest.mark.slow
def test_resuming_a_finished_run_changes_nothing(project, server, train):
    train()
    before = project.run.metrics.read_text(), (project.run.checkpoint_at(4) / "manifest.json").read_text()
    server.calls.clear()
    train("--ckpt.resume-step latest")
    assert (project.run.metrics.read_text(), (project.run.checkpoint_at(4) / "manifest.json").read_text()) == before
    assert not server.bodies("/v1/completions")


@pytest.mark.slow
def test_a_used_or_live_folder_is_refused_with_the_flag_that_resumes_it(project, train):
    with claim(project.config()), pytest.raises(InputError, match=r"live run.*--ckpt.resume-step latest"):
        train()
    train("--max-steps 1")
    with pytest.raises(InputError, match=r"earlier run.*--ckpt.resume-step latest"):
        train()
    with pytest.raises(InputError, match=r"would overwrite config\.toml"):
        train(f"--output-dir {project.folder}")


@pytest.mark.slow
def test_other_data_or_another_model_is_refused_and_from_scratch_is_the_way_forward(project, train):
    train("--max-steps 6")
    with pytest.raises(InputError, match=r"model.name is .*other.*Set it back"):
        train(f"--ckpt.resume-step 2 --model.name {make_model(project.folder / 'other', seed=1)}")
    project.write_data("train.jsonl", [{"prompt": f"c{number}"} for number in range(8)])
    with pytest.raises(InputError, match=r"env letters has other data.*set buffer.from_scratch"):
        train("--ckpt.resume-step 2")
    assert project.checkpoints() == [2, 4, 6]

    train("--ckpt.resume-step 2 --buffer.from-scratch")
    assert sorted(group["prompt"] for group in project.groups()[8:]) == [f"<s>c{number}\n:" for number in range(8)]
    assert {group["reason"] for group in project.groups("expired")} == {"the buffer was started from scratch"}
    assert not audit(project.run.root).breaches


@pytest.mark.slow
def test_latest_passes_over_a_broken_checkpoint_and_never_restarts_from_zero(project, train, caplog):
    def truncate(step):
        shard = next((project.run.checkpoint_at(step) / "trainer").glob("*.distcp"))
        shard.write_bytes(shard.read_bytes()[:-9])

    caplog.set_level("INFO")
    train("--ckpt.resume-step latest")
    assert "starts from step 0" in caplog.text
    truncate(4)
    with pytest.raises(InputError, match=r"step_4 is broken: trainer/.*distcp has"):
        train("--ckpt.resume-step 4")
    with pytest.raises(InputError, match=r"has no step 3. It has: \[2, 4\]"):
        train("--ckpt.resume-step 3")
    train("--ckpt.resume-step latest")
    assert "Passing over a checkpoint" in caplog.text and f"Resuming from {project.run.checkpoint_at(2)}" in caplog.text
    truncate(2), truncate(4)
    for _ in ("broken", "deleted"):
        with pytest.raises(InputError, match="no whole checkpoint is left"):
            train("--ckpt.resume-step latest")
        shutil.rmtree(project.run.checkpoints, ignore_errors=True)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["trainer/*.distcp", "trainer/.metadata", "buffer/*.arrow", "buffer/state.json"])
def test_one_changed_byte_breaks_a_checkpoint(project, train, pattern):
    train()
    [path] = project.run.checkpoint_at(4).glob(pattern)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"{path.name} has changed since it was written"):
        train("--ckpt.resume-step 4")
    assert (result := audit(project.run.root)).checkpoint == 2 and f"{path.name} has changed" in str(result)


@pytest.mark.slow
def test_a_newer_format_is_refused_even_by_latest(project, train):
    train()
    (project.run.checkpoint_at(4) / "manifest.json").write_text('{"format": 99, "all else": "is new"}')
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        train("--ckpt.resume-step latest")


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["trainer", "buffer"])
def test_a_full_disk_is_a_clear_error_and_the_checkpoint_before_still_resumes(project, train, monkeypatch, writer):
    def full_from_step_4(original):
        def write(*args, **options):
            if re.search("step_[4-6]", str(args[2] if writer == "buffer" else args[1])):
                raise OSError(errno.ENOSPC, "No space left on device")
            return original(*args, **options)

        return write

    owner, name = (buffer_dataset, "save") if writer == "buffer" else (dcp.filesystem.FileSystem, "create_stream")
    with monkeypatch.context() as patch, pytest.raises(TandemError, match="step_4") as caught:
        patch.setattr(owner, name, full_from_step_4(getattr(owner, name)))
        train("--ckpt.keep 1 --max-steps 6")
    assert "No space left on device" in str(caught.value)
    assert [path.name for path in project.run.checkpoints.iterdir()] == ["step_2"]
    train("--ckpt.keep 1 --max-steps 6 --ckpt.resume-step latest")
    assert project.checkpoints() == [6] and not audit(project.run.root).breaches


@pytest.mark.slow
def test_training_goes_on_while_a_checkpoint_is_written(project, train, monkeypatch):
    def wait_for_step_4(contents, *args):
        deadline = time.monotonic() + 60
        while not project.run.rollouts_at(4).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append((contents.step, project.run.rollouts_at(4).exists(), project.checkpoints()))
        original(contents, *args)

    seen, original = [], buffer_dataset.save
    monkeypatch.setattr(buffer_dataset, "save", wait_for_step_4)
    train()
    assert seen == [(2, True, []), (4, True, [2])]


@pytest.mark.slow
def test_a_saved_buffer_can_be_the_data_of_a_new_run(project, train):
    train()
    source = project.run.checkpoint_at(4) / "buffer"
    train(f"--output-dir {project.folder}/second --env.0.data {source} --max-steps 1")
    sampler = buffer_dataset.load(project.folder / "second/checkpoints/step_1/buffer").samplers["letters"]
    assert sampler.num_groups.sum() == 16 + 4


@pytest.mark.slow
@pytest.mark.parametrize("change", ["--sampling.temperature 0.5", "--model.seq-len 8"])
def test_buffered_groups_that_the_new_settings_would_misread_are_drawn_again(project, train, change):
    flags = "--buffer.max-staleness 3 --trainer.optim.lr 0 --max-steps 6"
    train(flags)
    train(f"{flags} --ckpt.resume-step 2 {change}")
    assert project.groups("expired") and max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4
    assert len({group["draw"] for group in project.groups()}) == 24 and not audit(project.run.root).breaches


@pytest.mark.slow
def test_the_saved_config_does_not_rewind_or_start_over_again(project, train):
    train()
    train("--ckpt.resume-step 2 --buffer.from-scratch")
    saved = parse([f"@{project.run.config}"], {})
    assert (saved.ckpt.resume_step, saved.buffer.from_scratch, saved.max_steps) == (None, False, 4)


def test_someone_elses_weights_are_never_touched(project, train):
    project.run.weights_at(500).mkdir(parents=True)
    with pytest.raises(InputError, match="would overwrite weights"):
        train("--ckpt.resume-step latest")
    assert project.run.weights_at(500).exists()


def test_someone_elses_image_features_are_not_taken_for_the_cache_that_a_run_removes(project):
    project.run.image_features.mkdir(parents=True)
    (project.run.image_features / "clip.npy").touch()
    with pytest.raises(InputError, match="would overwrite image_features"), claim(project.config()):
        pass


@pytest.mark.slow
def test_checkpoints_and_weights_can_be_links_to_another_place(project, train):
    project.run.root.mkdir()
    for link in (project.run.checkpoints, project.run.weights):
        (project.folder / link.name).mkdir()
        link.symlink_to(project.folder / link.name)
    train()
    train("--ckpt.resume-step 2")
    assert list(steps_in(project.folder / "checkpoints")) == [2, 4]


@pytest.mark.slow
@pytest.mark.parametrize("change", [('"step": 4', '"step": 2'), (f'"format": {FORMAT}', '"format": 99')])
def test_a_changed_manifest_breaks_a_checkpoint(project, train, caplog, change):
    caplog.set_level("INFO", "tandem")
    train()
    manifest = project.run.checkpoint_at(4) / "manifest.json"
    manifest.write_text(manifest.read_text().replace(*change))
    train("--ckpt.resume-step latest")
    assert "manifest.json has changed" in caplog.text and project.checkpoints() == [2, 4]
    assert ["Passing over" in line["text"] for line in read_metrics(project.run.recoveries)] == [True, False]


@pytest.mark.slow
def test_a_checkpoint_of_someone_elses_runs_none_of_their_code(project, train):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(project.folder / "it ran"),)

    train()
    folder = project.run.checkpoint_at(4)
    manifest = read_manifest(folder)
    (folder / "trainer" / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    (folder / "manifest.json").unlink()
    write_manifest(folder, 4, manifest.attempt, manifest.origin, project.config())
    with pytest.raises(TandemError, match=r"\.metadata is refused: it would call posix\.mkdir"):
        train("--ckpt.resume-step 4")
    assert not (project.folder / "it ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--env.0.reward.0.weight 2", "reward"),
        ("--advantage.normalize", "advantage.normalize"),
        ("--sampling.max-tokens 3", "sampling.max_tokens"),
        ("--env.0.system-prompt b", "system_prompt"),
        ("--group-size 2", "group_size"),
        ("", "rewards.py"),
    ],
)
def test_no_step_trains_on_what_an_earlier_reward_or_setting_made(project, train, caplog, change, named):
    flags = "--buffer.max-staleness 4 --max-steps 5 --eval.env []"
    train(flags)
    saved = buffer_dataset.load(project.run.checkpoint_at(2) / "buffer").pending.values()
    finished = {group.id for group in saved if group.rollouts}
    if not change:
        project.set_reward("def many_a(completion): return 100 + len(completion)")
    train(f"{flags} --ckpt.resume-step 2 {change}")
    assert finished and {group["group_id"] for group in project.groups("expired")} == finished
    assert f"{len(finished)} buffered groups will be generated again. For each, {named} changed" in caplog.text
    assert len({group["draw"] for group in project.groups()}) == 20 and not audit(project.run.root).breaches


def test_a_change_to_either_of_two_files_with_one_name_is_noticed(project):
    (project.folder / "other").mkdir()
    (project.folder / "other" / "rewards.py").write_text("def f(): return 1")
    project.configure(reward=["rewards.py:many_a", "other/rewards.py:f"])
    before = hash_code(project.config())
    project.set_reward("def many_a(): return 2")
    assert hash_code(project.config()) != before
