"""The trainer's matrix products, from whichever library this CPU runs faster."""

import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor

from shared.modeling import onednn

MIN_SIDE = 32  # of a product in oneDNN. With less, its repacking costs more than it saves.
MIN_MULTIPLICATIONS = 1 << 22  # with fewer, building its kernel does
BLOCK_ROWS = 2048  # of a sum that oneDNN adds to at a time, so that the term stays in the cache
MIN_GAIN = 1.25  # of oneDNN in the trial, to pay for a kernel for each size and for its copies
NUM_TRIALS = 5  # of each library. Its best counts, since the first builds a kernel and any can be interrupted.


class Products:
    """torch's own, on any device."""

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(rows, weight, bias)

    def add_to(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """Adds `left @ right` to a float32 `total`, in place."""
        return total.addmm_(left, right) if left.dtype == torch.float32 else total.add_(left @ right)


class OneDnnProducts(Products):
    """For float32 on a CPU."""

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        return super().multiply(left, right) if _is_small(left, right) else onednn.product(left, right)

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = self.multiply(rows, weight.T)
        return product if bias is None else product.add_(bias)

    def add_to(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        if _is_small(left, right):
            return super().add_to(total, left, right)
        for block, rows in zip(total.split(BLOCK_ROWS), left.split(BLOCK_ROWS), strict=True):
            block.add_(onednn.product(rows, right))
        return total


@functools.cache
def fastest_on_this_cpu() -> Products:
    """For float32. The last digits depend on the choice, and so on a clock."""
    if not onednn.IS_AVAILABLE:
        return Products()
    onednn.keep_few_kernels()
    return faster_of(Products(), OneDnnProducts())


def faster_of(usual: Products, other: Products, clock: Callable[[], float] = time.perf_counter) -> Products:
    inputs, weight = torch.ones(256, 512), torch.ones(1024, 512)

    def seconds(products: Products) -> float:
        start = clock()
        products.multiply(inputs, weight.T)
        return clock() - start

    trials = [(seconds(usual), seconds(other)) for _ in range(NUM_TRIALS)]
    usual_seconds, other_seconds = (min(each) for each in zip(*trials, strict=True))
    return other if usual_seconds > MIN_GAIN * other_seconds else usual


def _is_small(left: Tensor, right: Tensor) -> bool:
    return min(*left.shape, *right.shape) < MIN_SIDE or left.numel() * right.shape[1] < MIN_MULTIPLICATIONS
