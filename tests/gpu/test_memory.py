"""The estimate that chooses the trainer's settings, against the peak of its tensors in a real step."""

from contextlib import contextmanager, nullcontext
from itertools import accumulate

import numpy as np
import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile

from shared.rpc.samples import Sample
from tests.gpu.machine import TEMPERATURE, only_flex_attention
from tests.gpu.test_state import tensors_of
from tests.support.models import REAL_SHAPES
from trainer.text.memory import USABLE_SHARE, Footprint

_LARGE = {key: value for key, value in REAL_SHAPES["Qwen/Qwen3-0.6B"].items() if key != "model_type"}
_LARGE |= {"num_hidden_layers": 8}
_TINY = {"num_hidden_layers": 4, "vocab_size": 512}


@contextmanager
def measuring_peak(machine, learner, at_start):
    """Yields a list that gets the peak in bytes. A CPU has no counter, so there the allocations are added up."""
    peak = []
    if machine.is_gpu:
        torch.cuda.reset_peak_memory_stats()
        yield peak
        peak.append(torch.cuda.max_memory_allocated() - at_start)
        return
    kept = {*learner.policy.parameters(), *tensors_of(learner).values()}
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        yield peak
    events = [each for each in trace.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    resident = sum((each.to_local() if isinstance(each, DTensor) else each).nbytes for each in kept)
    peak.append(resident + max(accumulate(changes)))


@pytest.mark.parametrize(("lora", "recompute"), [(None, False), ({"rank": 16}, True)])
def test_the_memory_estimate_is_near_the_measured_peak(machine, lora, recompute, record_property):
    # Without Inductor, FlexAttention keeps every score, so a CPU measures the tiles.
    settings = {"activation_checkpointing": recompute} | ({} if machine.is_gpu else {"compile": False})
    settings["micro_batch_tokens"] = num_tokens = 8 * machine.seq_len
    config = machine.config("qwen3", lora, _LARGE if machine.is_large else _TINY, **settings)
    at_start, learner = machine.allocated(), machine.learner(config)
    rng, length, vocab_size = np.random.default_rng(0), machine.seq_len, learner.policy.limits()["vocab_size"]
    samples = [
        Sample.of([first, *rng.integers(vocab_size, size=length - 1)], range(1, length), [-9] * (length - 1), 1)
        for first in range(16)
    ]
    assert [batch.size for batch in learner.policy.pack(samples)] == pytest.approx([num_tokens] * 2, rel=0.01)

    with only_flex_attention(learner) if machine.is_gpu else nullcontext():
        learner.forward_backward(samples, TEMPERATURE)  # this compiles, and the update makes AdamW's moments
        assert not learner.optim_step(1e-5)["update_skipped"]
        with measuring_peak(machine, learner, at_start) as peak:
            learner.forward_backward(samples, TEMPERATURE)
            learner.optim_step(1e-5)

    parts = Footprint.of(config, torch.bfloat16).parts(learner.policy.settings, 1, on_gpu=machine.is_gpu)
    estimate = sum(parts.values()) - parts["runtime"]
    record_property("measured over estimated", peak[0] / estimate)
    assert 0.5 < peak[0] / estimate < 1 / USABLE_SHARE
