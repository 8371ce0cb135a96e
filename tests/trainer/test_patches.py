"""What ranks find in their own shards, against files that safetensors reads."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load, load_file

from orchestrator.servers.weight_version import WeightVersion
from shared.rpc import weight_patches
from shared.rpc.weight_parcels import batches_of
from shared.rpc.weight_patches import PatchIndex, apply_patches, digest_of
from tests.support.models import make_model
from tests.support.ranks import on_ranks
from tests.support.threads import single_world
from tests.trainer.test_gradients import make_learner
from trainer import export
from trainer.export import Source, TensorFile
from trainer.file_layout import FileLayout
from trainer.patches import PatchWriter

FILE = "model.safetensors"


def transposed(tensors):
    return {name: each.T.contiguous() for name, each in tensors.items()}


def matrices(version):
    return {f"layers.{number}.weight": torch.arange(35.0).view(7, 5) + number * version for number in range(3)}


def export_two_versions(world, model, folder):
    """Of a mixture, whose experts no rank may gather, and of matrices that must be gathered."""
    learner, writers = make_learner(world, model), {name: PatchWriter(world) for name in ("moe", "transposed")}
    for version in (0, 1):
        sources = {
            name: Source(each.to("meta"), lambda each=each: each.chunk(world.size)[world.rank], world.size)
            for name, each in matrices(version).items()
        }
        layout = FileLayout({name: each.like for name, each in sources.items()}, transposed)
        files = {"moe": learner.policy.exporter.weights_file(), "transposed": TensorFile(FILE, sources, layout)}
        for name, file in files.items():
            gather = mock.Mock(side_effect=AssertionError if name == "moe" else export._whole)
            with mock.patch.object(export, "_whole", gather), mock.patch.object(weight_patches, "PIECE_BYTES", 1000):
                writers[name].write(file, folder / name / f"{version}.patch")
                file.publish(folder / name / str(version), world, lambda _: None)
        for parameter in learner.parameters.values():
            parameter.detach().to_local().mul_(2)


def rebuilt(folder):
    first = WeightVersion.of_folder(folder / "0", PatchIndex.read(folder / "0.patch"))
    second, pieces = first.patched(folder / "1.patch", PatchIndex.read(folder / "1.patch")), []
    for place in (place for batch in batches_of(second.files) for place in batch):
        content = second.content(place, None)
        pieces.append(apply_patches(torch.tensor(list(content.data), dtype=torch.uint8).numpy(), content.patches))
        assert digest_of(pieces[-1]) == place.piece.digest
    data = b"".join(each.tobytes() for each in pieces)
    assert data == (folder / "1" / FILE).read_bytes()
    return load(data)


@pytest.mark.slow
def test_three_ranks_on_two_machines_find_the_changes_in_their_shards(tmp_path):
    model = make_model(tmp_path / "model", "moe", num_experts=11)
    on_ranks(3, export_two_versions, tmp_path, str(model), tmp_path)
    doubled = {name: 2 * each for name, each in load_file(model / FILE).items()}
    torch.testing.assert_close(rebuilt(tmp_path / "moe"), doubled, atol=0, rtol=0)
    torch.testing.assert_close(rebuilt(tmp_path / "transposed"), transposed(matrices(1)), atol=0, rtol=0)


@pytest.mark.parametrize("cause", ["a new trainer", "a patch that was lost"])
def test_a_patch_fits_only_the_version_before_it(tmp_path, cause):
    writer = PatchWriter(world := single_world())
    files = [TensorFile(FILE, {"a": Source.of(torch.full((4,), float(version)))}) for version in range(3)]
    files[0].publish(tmp_path / "whole", world, lambda _: None)
    writer.write(files[0], tmp_path / "0")
    first = WeightVersion.of_folder(tmp_path / "whole", PatchIndex.read(tmp_path / "0"))
    if cause == "a new trainer":
        writer = PatchWriter(world)
    else:
        writer.write(files[1], tmp_path / "1")
    writer.write(files[2], tmp_path / "2")
    assert first.patched(tmp_path / "2", PatchIndex.read(tmp_path / "2")) is None
