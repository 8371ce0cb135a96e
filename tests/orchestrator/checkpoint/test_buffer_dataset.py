import copy
import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest

from orchestrator.checkpoint import buffer_dataset
from orchestrator.checkpoint.resume import new_sampler
from orchestrator.data.problems import read_problems
from orchestrator.rollouts.denoising import DenoisingPayload
from orchestrator.rollouts.rollout import Attachment, Rollout, TokenSequence
from orchestrator.rollouts.tokens import TokenPayload
from shared.config import EnvConfig
from shared.runtime.spool import Spool
from tests.orchestrator.buffer.test_buffer import admit_all, make_buffer, make_config, rollouts
from tests.support.marks import exhaustive

ANSWERS = [7, "007", [7], {"x": 1}, 2**80]


def problems_for(buffer, texts=None):
    texts = texts or [pa.array([json.dumps({"answer": answer}) for answer in ANSWERS], pa.large_string())]
    return dict.fromkeys(buffer.contents.samplers, pa.chunked_array(texts))


def busy_buffer():
    """With groups in every state, and more than one for some problems."""
    buffer = make_buffer(make_config(bound=3, batch=4, weights=(1, 2), max_steps=9), size=len(ANSWERS))
    groups = admit_all(buffer, 0)
    sequence = TokenSequence(np.int32([5, 2**31 - 1, 6, 7]), np.int32([1, 3]), np.float32([-0.1, -7]))
    payload = TokenPayload(
        "é\n",
        "\x00",
        (sequence, TokenSequence.of_prompt([]), sequence),
        {"teacher_logprobs": np.float32([-1, -2, -3, -4])},
        {"image": Attachment("image/png", b"\x89PNG\x00")},
    )
    for group in groups[1::2]:
        odd = Rollout(payload, "length", 0.1, -0.3, reward_parts={"a": 0.5}, metrics={"b": 2.0}, num_turns=2)
        buffer.finish(group, [odd, *rollouts(1, None)])
    buffer.take()
    buffer.finish(groups[0], rollouts(1, 1))
    buffer.fail(groups[2], "unlucky")
    buffer.contents.repeats.append(groups[2].draw)
    return buffer


@pytest.mark.parametrize("groups_in_a_part", [1, 3, 32])
def test_everything_comes_back(tmp_path, monkeypatch, groups_in_a_part):
    monkeypatch.setattr(buffer_dataset, "_GROUPS_IN_A_PART", groups_in_a_part)
    buffer = busy_buffer()
    buffer_dataset.save(buffer.snapshot(), problems_for(buffer), tmp_path / "buffer")
    datasets.load_from_disk(tmp_path / "buffer").filter(lambda row: row["groups"])  # it leaves a file of its own there
    loaded = buffer_dataset.load(tmp_path / "buffer")
    np.testing.assert_equal(asdict(loaded), asdict(buffer.snapshot()))
    assert list(loaded.pending) == list(buffer.contents.pending)
    assert loaded.pending[1].rollouts[0].payload.sequences[0].token_ids.dtype == np.int32


def test_a_snapshot_does_not_change_with_the_buffer():
    buffer = busy_buffer()
    snapshot = buffer.snapshot()
    before = asdict(snapshot)
    buffer.finish(buffer.contents.pending[4], rollouts(0, 1))
    admit_all(buffer, 2)
    np.testing.assert_equal(asdict(snapshot), before)


def test_an_empty_and_a_busy_buffer_are_datasets_with_one_schema(tmp_path):
    for name, buffer in {"empty": make_buffer(make_config(), len(ANSWERS)), "busy": busy_buffer()}.items():
        buffer_dataset.save(buffer.snapshot(), problems_for(buffer), tmp_path / name)
        dataset = datasets.load_from_disk(tmp_path / name)
        assert dataset.features.arrow_schema.equals(buffer_dataset.SCHEMA)
        assert len(dataset) == len(ANSWERS) * len(buffer.contents.samplers)
    assert buffer_dataset.load(tmp_path / "empty").pending == {}


def test_a_saved_buffer_is_data_with_the_same_values_and_its_statistics(tmp_path):
    buffer = busy_buffer()
    buffer_dataset.save(buffer.snapshot(), problems_for(buffer), tmp_path / "buffer")
    problems = read_problems(EnvConfig(name="env1", data=str(tmp_path / "buffer"), reward="math"))
    assert [row["answer"] for row in problems] == ANSWERS
    sampler, old = new_sampler("env1", problems, 0), buffer.contents.samplers["env1"]
    assert old.num_groups.any() and (sampler.epoch, sampler.cursor) == (0, 0)
    np.testing.assert_equal([sampler.num_groups, sampler.mean_reward], [old.num_groups, old.mean_reward])


@pytest.mark.slow
def test_a_text_column_can_hold_over_2_gb(tmp_path):
    chunk = pa.array([json.dumps({"prompt": "x" * 2**20})] * 100, pa.large_string())
    buffer = make_buffer(make_config(max_steps=1), size=2100)
    buffer_dataset.save(buffer.snapshot(), problems_for(buffer, [chunk] * 21), tmp_path / "buffer")
    dataset = datasets.load_from_disk(tmp_path / "buffer")
    assert dataset.data["problem"].nbytes > 2**31 and dataset.features.arrow_schema.equals(buffer_dataset.SCHEMA)
    np.testing.assert_equal(asdict(buffer_dataset.load(tmp_path / "buffer")), asdict(buffer.snapshot()))


def with_latents(buffer, spool, megabytes, num_groups):
    """Each rollout's latents are filled with a number of its own."""
    prompt = Attachment("application/x-safetensors", spool.join([b"p" * 5000]))
    for group in admit_all(buffer, 0)[:num_groups]:
        latents = [spool.join([np.full(1 << 18, 2 * group.id + each, "<f4").tobytes()] * megabytes) for each in (0, 1)]
        payloads = [
            DenoisingPayload("", "", (), {"latents": np.frombuffer(each, "<f4"), "logprobs": np.ones(1)}, {"p": prompt})
            for each in latents
        ]
        buffer.finish(group, [Rollout(each, "stop", float(index)) for index, each in enumerate(payloads)])
    return buffer


def peak_megabytes(*, reset=False):
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.parametrize("megabytes", [20, pytest.param(280, marks=exhaustive, id="over 2 GB in one row")])
def test_latents_are_saved_and_loaded_without_being_in_memory(tmp_path, megabytes):
    buffer = with_latents(
        make_buffer(make_config(bound=3, batch=4, max_steps=9), size=1), Spool(tmp_path), megabytes, 4
    )
    problems = problems_for(buffer, [pa.array(["{}"], pa.large_string())])
    idle = peak_megabytes(reset=True)
    buffer_dataset.save(buffer.snapshot(), problems, tmp_path / "buffer", tmp_path)
    loaded = buffer_dataset.load(tmp_path / "buffer", tmp_path)
    assert peak_megabytes() < idle + 80

    [groups] = datasets.load_from_disk(tmp_path / "buffer").data["groups"]
    last = groups[3]["rollouts"][1]["arrays"][0]["data"].as_buffer()
    assert last.size == megabytes << 20 and (np.frombuffer(last, "<f4") == 7).all()
    shutil.rmtree(tmp_path / "buffer")
    found = [each.payload for group in loaded.pending.values() for each in group.rollouts]
    assert [(each.arrays["latents"] == number).sum() for number, each in enumerate(found)] == [megabytes << 18] * 8
    assert {each.attachments["p"].data for each in copy.deepcopy(found[:1]) + found} == {b"p" * 5000}
