"""Tree attention through FlexAttention, for GPUs. No mask over tokens is ever built, only one over blocks of 128."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from shared.modeling.attention import TreeAttention, tiles_of

BLOCK = 128

_compiled = functools.cache(lambda: torch.compile(flex_attention))  # uncompiled, it computes every score


class FlexTreeAttention:
    """For a tree whose number of nodes is a multiple of BLOCK."""

    def __init__(self, depths: Tensor, subtree_end: Tensor, windows: Iterable[int | None]) -> None:
        self._masks = {window: block_mask(depths, subtree_end, window) for window in windows}

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        attend: Any = flex_attention if torch.compiler.is_compiling() else _compiled()
        output: Tensor = attend(
            query, key, value, block_mask=self._masks[module.tree_window], scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2)


def block_mask(depths: Tensor, subtree_end: Tensor, window: int | None) -> BlockMask:
    def is_ancestor(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < subtree_end[k])

    def is_near_ancestor(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return is_ancestor(batch, head, q, k) & (depths[q] - depths[k] < (window or 0))

    # [query block, key block]: whether some pair in them may be visible, and whether all are.
    ends, levels = subtree_end.view(-1, BLOCK), depths.view(-1, BLOCK)
    first = torch.arange(0, len(depths), BLOCK, device=depths.device)
    some = (first <= first[:, None]) & (first[:, None] < ends.amax(1))
    every = (first < first[:, None]) & (first[:, None] + BLOCK <= ends.amin(1))
    if window:
        some &= levels.amin(1)[:, None] - levels.amax(1) < window
        every &= levels.amax(1)[:, None] - levels.amin(1) < window
    mask_mod = is_near_ancestor if window else is_ancestor
    return BlockMask.from_kv_blocks(*_listed(some & ~every), *_listed(every), BLOCK, mask_mod)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each query block, the number of its key blocks, and all key blocks with those first."""
    blocks = blocks[None, None].int()
    return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()


def fault_of_flex(module: Any, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> str | None:
    """Compare it with the tiles on a tree of two branches. A CPU has no backward pass to compare."""
    nodes = torch.arange(3 * BLOCK, device=device)
    depths = torch.where(nodes < 300, nodes, nodes - 150)
    subtree_end = torch.where((nodes >= 150) & (nodes < 300), 300, len(nodes))
    num_heads, num_key_heads, head_dim = shape
    sizes = [(1, count, len(nodes), head_dim) for count in (num_heads, num_key_heads, num_key_heads)]
    inputs = [torch.randn(size, dtype=dtype, device=device, requires_grad=device.type != "cpu") for size in sizes]

    def results(pattern: FlexTreeAttention | TreeAttention) -> Tensor:
        output = pattern.attend(module, inputs[0], inputs[1], inputs[2], None)
        grads = torch.autograd.grad(output.float().square().sum(), inputs) if output.requires_grad else ()
        return torch.cat([each.flatten().float() for each in (output, *grads)])

    try:
        found = results(FlexTreeAttention(depths, subtree_end, [module.tree_window]))
    except Exception as error:  # the compiler can fail in any way, and the tiles are always right
        return f"{type(error).__name__}: {error}"[:500]
    expected = results(TreeAttention(tiles_of(depths, subtree_end)))
    return None if (found - expected).norm() < 0.02 * expected.norm() else "it gives other results than SDPA"
