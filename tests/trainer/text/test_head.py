import subprocess
import sys

import pytest
import torch

from trainer.text import head


@pytest.mark.parametrize("bias", [False, True])
def test_chunks_give_the_values_and_gradients_of_the_whole(monkeypatch, bias):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 3 * 11)
    torch.manual_seed(0)
    hidden, linear = torch.randn(12, 5, requires_grad=True), torch.nn.Linear(5, 11, bias=bias)
    predictors, targets = torch.randint(12, (40,)), torch.randint(11, (40,))  # with repeats
    weights, inputs = torch.randn(40), [hidden, *linear.parameters()]

    logprobs, entropy = head.target_logprobs(hidden, linear, predictors, targets, 0.7)
    whole = torch.distributions.Categorical(logits=linear(hidden[predictors]) / 0.7)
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
