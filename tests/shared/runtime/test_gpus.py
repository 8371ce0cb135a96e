"""With a stand-in for nvidia-smi, on a machine whose torch sees no GPU."""

import os

import pytest

from shared.errors import InputError
from shared.modeling.loading import choose_device
from shared.runtime.placement import Gpu, weakest_gpu


@pytest.fixture(autouse=True)
def two_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-aa11, 81559, 9.0'\necho '1, GPU-bb22, 15360, 7.5'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("visible", "gpu"),
    [("0", Gpu(81559 << 20, 9.0)), ("GPU-aa", Gpu(81559 << 20, 9.0)), ("0,1", Gpu(15360 << 20, 7.5)), ("", None)],
)
def test_the_weakest_visible_gpu_decides(monkeypatch, visible, gpu):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert weakest_gpu() == gpu


def test_a_gpu_that_torch_cannot_use_is_an_error_and_not_a_run_on_the_cpu(monkeypatch):
    assert choose_device().type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(InputError, match=r"cannot use it.*driver 580"):
        choose_device()
