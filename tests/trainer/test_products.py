import subprocess
import sys

import pytest
import torch

from shared.config import Config
from shared.modeling import onednn
from tests.support.ranks import on_ranks
from tests.support.threads import single_world
from tests.trainer.test_gradients import KINDS, SETTINGS, gradient_of, make_learner, plain_gradient
from trainer import products
from trainer.learner import Learner
from trainer.linear import take_over_linear_layers
from trainer.text import causal_lm

pytestmark = pytest.mark.skipif(not onednn.IS_AVAILABLE, reason="this build of torch has no oneDNN")


def gradient_in_onednn(world, folder, lora=None, **setting):
    """With every product in it, however small."""
    with pytest.MonkeyPatch.context() as patch:
        calls, product = [], onednn.product
        patch.setattr(onednn, "product", lambda *sides: calls.append(None) or product(*sides))
        patch.setattr(causal_lm, "fastest_on_this_cpu", products.OneDnnProducts)
        for name, value in {"MIN_SIDE": 1, "MIN_MULTIPLICATIONS": 1, "BLOCK_ROWS": 20}.items():
            patch.setattr(products, name, value)
        gradient, _ = gradient_of(make_learner(world, folder, lora=lora, **setting))
    assert calls
    return gradient


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_in_onednn_is_that_of_a_plain_loop(model_of, kind):
    gradient = gradient_in_onednn(single_world(), model_of(kind), micro_batch_tokens=220)
    torch.testing.assert_close(gradient, plain_gradient(model_of(kind)), atol=2e-6, rtol=1e-4)


def sharded_gradient(world, folder):
    return gradient_in_onednn(world, folder, **SETTINGS["several passes"])


@pytest.mark.slow
def test_so_it_is_on_two_ranks_that_recompute(model_of, tmp_path):
    gradient = on_ranks(2, sharded_gradient, tmp_path, str(model_of("llama")))
    torch.testing.assert_close(gradient, plain_gradient(model_of("llama")), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("library", [products.Products, products.OneDnnProducts])
def test_a_layer_that_is_taken_over_adds_up_its_passes_as_autograd_does(library, is_frozen):
    torch.manual_seed(0)
    own, plain = torch.nn.Linear(96, 2100), torch.nn.Linear(96, 2100).double()
    plain.load_state_dict(own.state_dict())
    take_over_linear_layers([own], library())
    for layer in (own, plain):
        layer.weight.requires_grad_(not is_frozen)
    for num_rows in (40, 0, 3, 150):
        inputs, found = torch.randn(2, 96, num_rows).transpose(1, 2), []
        for layer in (own, plain):
            rows = inputs.to(layer.weight.dtype, copy=True).requires_grad_()
            output = layer(rows).mul_(2)  # as some models do, and peft
            output.sin().sum().backward()
            found.append([output, rows.grad, layer.weight.grad, layer.bias.grad])
        torch.testing.assert_close(*found, check_dtype=False, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("seconds", "wins"), [(0.5, True), (0.9, False), (2.0, False)])
def test_onednn_is_taken_only_if_it_is_clearly_faster_after_its_first_call(seconds, wins):
    now = [0.0]

    class Timed(products.Products):
        def __init__(self, *costs):
            self.costs = list(costs)

        def multiply(self, left, right):
            now[0] += self.costs.pop(0) if len(self.costs) > 1 else self.costs[0]

    usual, other = Timed(1.0), Timed(100.0, seconds)
    assert products.faster_of(usual, other, lambda: now[0]) is (other if wins else usual)


def test_a_deterministic_run_asks_no_clock(model_of, monkeypatch):
    monkeypatch.setattr(causal_lm, "fastest_on_this_cpu", lambda: pytest.fail("its last digits would depend on one"))
    learner = Learner(
        Config(model={"name": str(model_of("llama")), "seq_len": 256}, deterministic=True), single_world()
    )
    assert gradient_of(learner)[1] > 0


@pytest.mark.slow
def test_old_kernels_are_given_up():
    """Each would take memory for good, and a run has hundreds of sizes."""
    program = """
import torch
from shared.modeling import onednn
onednn.keep_few_kernels()
for num_rows in [1, 1, *range(2, 2 + onednn.NUM_KERNELS), 1]:
    onednn.product(torch.ones(num_rows, 64), torch.ones(64, 64))
"""
    command = ["env", "ONEDNN_VERBOSE=profile_create", sys.executable, "-c", program]
    built = [line for line in subprocess.check_output(command, text=True).splitlines() if "create:cache_miss" in line]
    assert len(built) == onednn.NUM_KERNELS + 2
