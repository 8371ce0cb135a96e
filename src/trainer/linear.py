"""Linear layers for float32 on a CPU, which choose their products and add to a gradient where it lies.

Autograd would write each pass's gradient to a new tensor, and then add that to the one of the earlier passes. With
short passes, that traffic costs up to a third as much as the product.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.products import Products


def take_over_linear_layers(blocks: Iterable[nn.Module], products: Products) -> None:
    """Once a weight has a gradient, neither its hooks nor `torch.autograd.grad` see what is added to it."""
    for layer in (each for block in blocks for each in block.modules()):
        if type(layer) is nn.Linear:
            layer.forward = partial(_forward, layer, products)  # type: ignore[method-assign]


def gradient_to_add_to(weight: Tensor) -> Tensor | None:
    """That of the earlier passes, if a backward pass may add to it in place. It then gives autograd none."""
    return weight.grad if weight.is_leaf and weight.dtype == torch.float32 else None


class ReusedGradient:
    """One weight's gradient, in the same memory at every step. The system would map a large one anew, page by page."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._memory = weight, torch.empty_like(weight)

    def prepare(self) -> None:
        """Call in each pass that reaches the weight."""
        if torch.is_grad_enabled() and self._weight.grad is None:
            self._weight.grad = self._memory.zero_()


def _forward(layer: nn.Linear, products: Products, inputs: Tensor) -> Tensor:
    product: Tensor = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), layer.weight, products)
    product = product.view(*inputs.shape[:-1], product.shape[1])
    return product if layer.bias is None else product + layer.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, products: Products) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.weight, ctx.products = weight, products  # a saved tensor comes back as another, with no gradient
        return products.multiply(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (rows,), weight, products = ctx.saved_tensors, ctx.weight, ctx.products
        rows_grad = products.multiply(grad, weight) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return rows_grad, None, None
        if (pending := gradient_to_add_to(weight)) is None:
            return rows_grad, products.multiply(grad.T, rows), None
        products.add_to(pending, grad.T, rows)
        return rows_grad, None, None
