"""Each test here runs twice: on a GPU under `-m gpu`, and on a CPU at a tiny size, so that it cannot rot."""

import functools
import logging
from unittest import mock

import pytest
import torch

from tests.gpu.machine import Machine
from tests.support.threads import single_world
from trainer.text import head


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)])
def machine(request, tmp_path, caplog, monkeypatch):
    if request.param == "cpu":
        # On a CPU, Inductor has no backward pass for FlexAttention. The same graphs then run without it.
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU, which the tests see only under `-m gpu` alone")
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with bfloat16")
    assert single_world().device.type == request.param
    torch._dynamo.reset()
    with mock.patch.object(head, "_fused", functools.cache(head._fused.__wrapped__)):
        yield Machine(single_world(), tmp_path)
    records = [each for phase in ("setup", "call") for each in caplog.get_records(phase) if each.name == "tandem"]
    assert not [each.message for each in records if each.levelno >= logging.WARNING]  # each fallback logs a warning
