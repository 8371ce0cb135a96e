import errno
import os
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from shared.errors import InputError
from shared.runtime.files import CannotWrite
from shared.runtime.layout import SPARE_EXPORT
from tests.support.marks import exhaustive
from tests.support.models import ARCHITECTURES, gap_of, load_reference
from tests.support.ranks import on_ranks, whole
from tests.support.threads import single_world
from tests.trainer.test_gradients import make_calls, make_learner
from trainer import state

OPTIM = {"eps": 1e-4}  # keeps Adam from magnifying rounding errors where the gradient is next to nothing


def update(learner):
    learner.forward_backward(make_calls()[-1], 1.0)
    learner.score(make_calls()[0], 1.0)  # a forward with no backward must not leave old weights in use
    learner.optim_step(0.01)
    return {name: whole(parameter) for name, parameter in learner.parameters.items()}


def save_slowly_at_every_step(world, model, folder):
    """Each write starts only after the next update has changed the live tensors."""
    learner, weights, writer = make_learner(world, model, optim=OPTIM), {}, None
    for step in (1, 2, 3):
        weights[step] = update(learner)
        if writer:
            writer.join()
        snapshot = state.Snapshot({"": learner}, Path(folder) / f"step_{step}")
        snapshot.copy_unwritten()

        def write_late(step=step, write=snapshot.write):
            while learner.version == step < 3:
                time.sleep(0.01)
            write()

        writer = threading.Thread(target=write_late)
        writer.start()
    writer.join()
    return weights


def resume_and_update(world, model, folder):
    learner = make_learner(world, model, optim=OPTIM)
    learner.forward_backward(make_calls()[1], 1.0)  # a pending gradient, which the load drops
    state.load({"": learner}, Path(folder) / "step_2")
    loaded, version = {name: whole(parameter) for name, parameter in learner.parameters.items()}, learner.version
    updated = update(learner)
    learner.policy.exporter.export(Path(folder) / f"export_{world.size}")()
    return version, loaded, updated


@pytest.fixture(scope="module")
def saved(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    return folder, on_ranks(2, save_slowly_at_every_step, folder, str(model_of("llama")), str(folder))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=exhaustive)])
def test_state_saved_on_two_ranks_gives_the_same_next_update_and_a_tied_export(saved, model_of, ranks):
    folder, weights = saved
    args = str(model_of("llama")), str(folder)
    result = (
        on_ranks(ranks, resume_and_update, folder, *args) if ranks > 1 else resume_and_update(single_world(), *args)
    )
    version, loaded, updated = result
    assert version == 2
    torch.testing.assert_close(loaded, weights[2], atol=0, rtol=0)
    torch.testing.assert_close(updated, weights[3], atol=1e-5, rtol=0)
    exported = load_reference(folder / f"export_{ranks}")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    torch.testing.assert_close(dict(exported.named_parameters()), updated, atol=0, rtol=0)


@pytest.mark.parametrize("num_written", [0, 7, None])
def test_a_snapshot_copies_only_what_an_update_would_change_before_it_is_written(
    model_of, tmp_path, monkeypatch, num_written
):
    learner = make_learner(single_world(), model_of("llama"), optim=OPTIM)
    update(learner)
    before = {name: each.clone() for name, each in state._state(learner).items()}
    copies, held, to_host, save = [], [], state._to_host, torch.save

    def update_under_the_write(*args):
        if len(held) == num_written:
            snapshot.copy_unwritten()
            update(learner)
        held.append(sum(each.untyped_storage().size() > 0 for each in copies))
        save(*args)

    monkeypatch.setattr(state, "_to_host", lambda tensor: copies.append(to_host(tensor)) or copies[-1])
    monkeypatch.setattr(torch, "save", update_under_the_write)
    (snapshot := state.Snapshot({"": learner}, tmp_path / "state")).write()
    num_alone = len(before) if num_written is None else num_written
    assert held == [1] * num_alone + list(range(len(before) - num_alone, 0, -1))
    state.load({"": learner}, tmp_path / "state")
    torch.testing.assert_close(state._state(learner), before, atol=0, rtol=0)


@pytest.mark.parametrize("fails", [False, True])
def test_in_place_an_update_waits_for_the_writer_but_not_for_the_disk(model_of, tmp_path, monkeypatch, fails):
    learner = make_learner(single_world(), model_of("llama"), optim=OPTIM)
    update(learner)
    before = {name: each.clone() for name, each in state._state(learner).items()}
    copies, versions, to_host, save, fsync = [], [], state._to_host, torch.save, os.fsync
    snapshot = state.Snapshot({"": learner}, tmp_path / "state", in_place=True)
    updating = threading.Thread(target=lambda: snapshot.release() or update(learner), daemon=True)

    def save_slowly(*args):
        if not versions:
            updating.start()
            updating.join(0.2)
        versions.append(learner.version)
        if fails and len(versions) == 7:
            raise OSError(errno.ENOSPC, "full")
        save(*args)

    monkeypatch.setattr(state, "_to_host", lambda tensor: copies.append(tensor) or to_host(tensor))
    monkeypatch.setattr(torch, "save", save_slowly)
    monkeypatch.setattr(os, "fsync", lambda file: updating.join(60) or versions.append(learner.version) or fsync(file))
    with pytest.raises(CannotWrite) if fails else nullcontext():
        snapshot.write()
    updating.join(60)
    assert learner.version == 2 and set(versions[: len(before) - 1]) == {1}
    if not fails:
        assert versions[len(before)] == 2
        assert not [each for each in copies[:-1] if each.nbytes == each.untyped_storage().nbytes()]
        state.load({"": learner}, tmp_path / "state")
        torch.testing.assert_close(state._state(learner), before, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_export_has_the_trainers_weights_under_the_published_names(model_of, tmp_path, kind):
    learner = make_learner(single_world(), model_of(kind))
    updated = update(learner)
    learner.policy.exporter.export(tmp_path / "export")()
    torch.testing.assert_close(dict(load_reference(tmp_path / "export").named_parameters()), updated, atol=0, rtol=0)
    names = [
        set(safe_open(folder / "model.safetensors", "pt").keys()) for folder in (tmp_path / "export", model_of(kind))
    ]
    assert names[0] == names[1] | (set() if kind == "softcap" else {"lm_head.weight"})


@pytest.mark.parametrize("is_in_use", [False, True])
def test_an_export_is_written_over_the_spare_one_unless_a_model_still_maps_that(model_of, tmp_path, is_in_use):
    learner, spare = make_learner(single_world(), model_of("llama")), tmp_path / SPARE_EXPORT
    old = {name: each.clone() for name, each in update(learner).items()}
    learner.policy.exporter.export(spare)()
    os.setxattr(spare / "model.safetensors", "user.mark", b"")
    in_use = load_reference(spare) if is_in_use else None
    new = update(learner)
    learner.policy.exporter.export(tmp_path / "new")()
    torch.testing.assert_close(dict(load_reference(tmp_path / "new").named_parameters()), new, atol=0, rtol=0)
    assert ("user.mark" in os.listxattr(tmp_path / "new" / "model.safetensors")) != is_in_use
    if in_use:
        torch.testing.assert_close(dict(in_use.named_parameters()), old, atol=0, rtol=0)


def train_an_adapter(world, model, folder):
    learner = make_learner(world, model, lora={"rank": 2}, optim=OPTIM, activation_checkpointing=True)
    for _ in range(2):
        update(learner)
        learner.place(model=False, optimizer=False)
        learner.place(model=True, optimizer=True)
    learner.policy.exporter.export(Path(folder) / f"adapter_{world.size}")()
    return gap_of(learner, make_calls()[-1], 1.0)


@pytest.mark.slow
def test_an_adapter_trains_the_same_on_one_and_two_ranks(model_of, tmp_path):
    args = str(model_of("llama")), str(tmp_path)
    gap = train_an_adapter(single_world(), *args)
    assert on_ranks(2, train_an_adapter, tmp_path, *args) == pytest.approx(gap, rel=1e-4)
    one, two = (load_file(tmp_path / f"adapter_{size}" / "adapter_model.safetensors") for size in (1, 2))
    torch.testing.assert_close(one, two, atol=1e-4, rtol=0)
    assert all(tensor.any() for tensor in one.values())


def test_an_unknown_lora_target_is_named(model_of):
    with pytest.raises(InputError, match=r"'query' is none of.*q_proj"):
        make_learner(single_world(), model_of("llama"), lora={"target_modules": ["v_proj", "query"]})
