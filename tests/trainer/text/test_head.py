import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.models import ARCHITECTURES, VOCAB
from tests.support.threads import single_world
from tests.trainer.test_gradients import make_calls, make_learner
from trainer.text import head


@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.5, None), (3.0, 2.0)])
@pytest.mark.parametrize("bias", [False, True])
def test_chunks_give_the_values_and_gradients_of_the_whole(monkeypatch, bias, scale, cap):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 3 * 11)
    monkeypatch.setattr(head, "BLOCK_LOGITS", 2 * 11)
    torch.manual_seed(0)
    hidden, linear = torch.randn(12, 5, requires_grad=True), torch.nn.Linear(5, 11, bias=bias)
    predictors, targets = torch.randint(12, (40,)), torch.randint(11, (40,))  # with repeats
    weights, inputs = torch.randn(40), [hidden, *linear.parameters()]

    logprobs, entropy = head.target_logprobs(hidden, linear, predictors, targets, 0.7, head.LogitTransform(scale, cap))
    logits = linear(hidden[predictors]) * scale
    whole = torch.distributions.Categorical(logits=((logits / cap).tanh() * cap if cap else logits) / 0.7)
    torch.testing.assert_close((logprobs, entropy), (whole.log_prob(targets), whole.entropy()))
    torch.testing.assert_close(
        torch.autograd.grad(logprobs @ weights, inputs), torch.autograd.grad(whole.log_prob(targets) @ weights, inputs)
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_large_vocabulary_never_has_all_its_logits_in_memory():
    """The whole logits of 4,000 positions would take 2.4 GB."""
    script = """
import re, torch
from trainer.text.head import target_logprobs
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
hidden, linear = torch.randn(4000, 32, requires_grad=True), torch.nn.Linear(32, 150_000, bias=False)
before = peak()
target_logprobs(hidden, linear, torch.arange(4000), torch.arange(4000), 1.0)[0].sum().backward()
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 1e9


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_no_model_has_more_than_a_chunk_of_logits_at_a_time(model_of, monkeypatch, kind):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), options=None):
            if isinstance(result := function(*args, **options or {}), torch.Tensor) and "mm" in function.__name__:
                rows.append(result.shape[-2] * (result.shape[-1] == len(VOCAB) and result.ndim == 2))
            return result

    monkeypatch.setattr(head, "CHUNK_LOGITS", 40 * len(VOCAB))
    learner, rows = make_learner(single_world(), model_of(kind)), []
    with Watch():
        learner.forward_backward(make_calls()[-1][:2], 1.0)  # one has 60 targets among 200 tokens
    assert max(rows) == 40
