"""Gated DeltaNet, the linear attention of Qwen3.5, over a prefix tree.

Such a layer mixes tokens in two places. Its short convolution reads each node's nearest ancestors. Its recurrence runs
along each segment, which is a chain of nodes with no branch, and starts from the state in which the segment above it
ended. So a shared prompt is computed once here too, and gradients flow back through its state.
"""

import sys
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus
from transformers.activations import ACT2FN

CHUNK = 64  # the recurrence pads each sequence to a multiple of this
_LAYERS = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


class Wave(NamedTuple):
    """S segments of like length that are computed together, after all those above them."""

    nodes: Tensor  # [S, L]. The number T stands for no node, here and below.
    above: list[int]  # for each, the place of the segment above it among those of all waves, or -1


class Segments(NamedTuple):
    """A tree of T nodes, as a recurrent layer needs it."""

    parents: Tensor  # [T + 1]
    waves: list[Wave]
    places: Tensor  # [T], where each node lies in the waves' nodes, flattened


def segments_of(depths: Tensor, subtree_end: Tensor, device: torch.device, size: int | None = None) -> Segments:
    """For a tree in host memory, in depth-first order. Nodes past it, up to `size`, are only padding."""
    levels, ends, size = depths.numpy(), subtree_end.numpy(), size or len(depths)
    is_only_child = (np.diff(levels) == 1) & (np.diff(ends) == 0)
    starts = np.flatnonzero(np.append(True, ~is_only_child)).tolist()
    parents = np.append(np.arange(len(levels)) - 1, [size] * (size + 1 - len(levels)))
    above: dict[int, int] = {}
    by_wave: dict[tuple[float, int], list[range]] = defaultdict(list)
    path: list[range] = []
    for nodes in map(range, starts, [*starts[1:], len(levels)]):
        path = [each for each in path if ends[each.start] > nodes.start]
        parents[nodes.start], above[nodes.start] = (path[-1][-1], path[-1].start) if path else (size, -1)
        is_leaf = ends[nodes.start] == nodes.stop  # nothing waits for those, so all go last
        by_wave[np.inf if is_leaf else len(path), ((len(nodes) - 1) // CHUNK).bit_length()].append(nodes)
        path.append(nodes)

    waves, order, places, offset = [], {-1: -1}, np.zeros(size, np.int64), 0
    for _, members in sorted(by_wave.items()):
        table = np.full((len(members), max(map(len, members))), size)
        for row, nodes in enumerate(members):
            table[row, : len(nodes)] = nodes
            places[nodes.start : nodes.stop] = offset + row * table.shape[1] + np.arange(len(nodes))
            order[nodes.start] = len(order) - 1
        waves.append(Wave(torch.from_numpy(table).to(device), [order[above[nodes.start]] for nodes in members]))
        offset += table.size
    return Segments(torch.from_numpy(parents).to(device), waves, torch.from_numpy(places).to(device))


def recurrent_layers(model: nn.Module) -> list[nn.Module]:
    """Those that can run over a tree."""
    return [module for module in model.modules() if type(module).__name__ in _LAYERS]


def use_tree_recurrence(model: nn.Module) -> None:
    """In place. A call without a tree is as before."""
    for layer in recurrent_layers(model):
        layer.forward = partial(_forward, layer, layer.forward)


def _forward(layer: Any, own: Any, hidden_states: Tensor, *, tree: Any = None, **options: Any) -> Any:
    if tree is None:
        return own(hidden_states, **options)
    hidden = hidden_states[0]
    decay = -layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    mixed = _mix(layer, tree, layer.in_proj_qkv(hidden), decay, layer.in_proj_b(hidden).sigmoid())
    gated = layer.norm(mixed.reshape(-1, layer.head_v_dim), layer.in_proj_z(hidden).reshape(-1, layer.head_v_dim))
    return layer.out_proj(gated.reshape(1, len(hidden), -1))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mix(layer: Any, tree: Any, projected: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Not compiled, since every tree has other waves."""
    # The row of zeros stands before a root, and is padding that leaves a state as it is.
    projected, decay, beta = (pad(each, (0, 0, 0, 1)) for each in (projected, decay, beta))
    segments, taps = tree.segments, layer.conv1d.weight[:, 0].unbind(1)
    total, ancestors = projected.float() * taps[-1], segments.parents
    for tap in reversed(taps[:-1]):
        total, ancestors = total + projected[ancestors].float() * tap, segments.parents[ancestors]
    convolved = ACT2FN[layer.activation](total.to(projected.dtype))

    delta_rule = sys.modules[type(layer).__module__].torch_chunk_gated_delta_rule  # fla's kernel, if that is installed
    empty = decay.new_zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    states: list[Tensor] = []
    outputs = []
    for nodes, above in segments.waves:
        query, key, value = convolved[nodes].split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
        output, last = delta_rule(
            query.unflatten(-1, (-1, layer.head_k_dim)),
            key.unflatten(-1, (-1, layer.head_k_dim)),
            value.unflatten(-1, (-1, layer.head_v_dim)),
            g=decay[nodes],
            beta=beta[nodes],
            initial_state=torch.stack([empty if place < 0 else states[place] for place in above]),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        states += last.unbind()
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs)[segments.places]
