import re
import subprocess
import sys

import pytest
import torch

from shared.config import Config
from shared.modeling import onednn
from tests.support.models import make_model
from tests.support.ranks import on_ranks
from tests.support.threads import single_world
from tests.trainer.test_gradients import KINDS, SETTINGS, gradient_of, make_learner, plain_gradient
from trainer import products
from trainer.learner import Learner
from trainer.linear import take_over_linear_layers
from trainer.text import causal_lm

pytestmark = pytest.mark.skipif(not onednn.IS_AVAILABLE, reason="this build of torch has no oneDNN")

LAYOUTS = {
    "rows": lambda matrix: matrix,
    "columns": lambda matrix: matrix.T.contiguous().T,
    "part of wider rows": lambda matrix: matrix.repeat(1, 2).chunk(2, 1)[1],
    "part of longer columns": lambda matrix: matrix.T.repeat(1, 2).chunk(2, 1)[1].T,
    "one row, expanded": lambda matrix: matrix[:1].expand_as(matrix),
    "one number, expanded": lambda matrix: matrix[0, 0].expand_as(matrix),
}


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


@pytest.mark.slow
def test_so_they_are_in_a_trainer_whose_model_calls_onednn_as_it_loads(tmp_path):
    """torch takes the exact GELU from there, and the caches get their sizes at the first call."""
    program = """
import sys, torch
from shared.config import Config
from shared.modeling import onednn
from trainer.text.causal_lm import CausalLM
from trainer.world import join_world
CausalLM.load(Config(model={"name": sys.argv[1], "seq_len": 256}), join_world())
for num_rows in [1, *range(2, 2 + onednn.NUM_KERNELS), 1]:
    onednn.product(torch.ones(num_rows, 64), torch.ones(64, 77))
"""
    unset = ["-uONEDNN_PRIMITIVE_CACHE_CAPACITY", "-uLRU_CACHE_CAPACITY"]  # an earlier test may have set them
    command = ["env", *unset, "ONEDNN_VERBOSE=profile_create", sys.executable, "-c", program]
    lines = subprocess.check_output([*command, make_model(tmp_path, hidden_act="gelu")], text=True).splitlines()
    assert sum("create:cache_miss" in line and "oc77" in line for line in lines) == onednn.NUM_KERNELS + 2


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_a_product_in_onednn_takes_any_strides_and_never_the_slow_reference_kernel(left, right, capfd):
    torch.manual_seed(0)
    sides = LAYOUTS[left](torch.randn(40, 50)), LAYOUTS[right](torch.randn(50, 60))
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        product = onednn.product(*sides)
    torch.testing.assert_close(product, sides[0] @ sides[1], atol=1e-4, rtol=1e-4)
    kernels = re.findall(r"exec,cpu,(?:inner_product|matmul),([^,]+)", capfd.readouterr().out)
    assert kernels and not any(name.startswith("ref") for name in kernels)
