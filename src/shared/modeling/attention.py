"""Attention over a prefix tree, as an attention function that transformers models call.

Queries come in tiles. Each tile lists the few keys that any of its queries can see, with a mask over those alone, so
cost and memory follow the depth of the tree and not the square of its size. The trainer's keys are the nodes of a
micro-batch; the embedded server's are slots of its KV cache.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel

from shared.modeling.recurrence import Segments

TILE_SIZE = 256
MIN_TILE_SIZE = 64
FEW_QUERIES = 16  # in a tile, as when decoding
TREE_ATTENTION = "tandem_tree"


class Tile(NamedTuple):
    """B runs of Q queries, each with the K keys that any of its queries can see. They take one call together."""

    keys: Tensor  # [B, K], indices
    is_ancestor: Tensor  # [B, Q, K]; a node is its own ancestor
    query_depths: Tensor  # [B, Q]
    key_depths: Tensor  # [B, K]


class Scoring(NamedTuple):
    """What a layer does to its scores, besides the mask."""

    scale: float | None = None
    cap: float | None = None  # scores become cap * tanh(score / cap), as in Gemma 2
    sinks: Tensor | None = None  # [heads], a score that takes part in the softmax and has no value, as in gpt-oss


# Takes a layer's number and new keys and values [1, heads, T, dim]; gives those that the tiles index.
Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class TreeAttention:
    """The pattern of one forward pass. The tiles' queries, in order, are the tokens of that pass."""

    def __init__(self, tiles: list[Tile], store: Store | None = None, segments: Segments | None = None) -> None:
        self.segments = segments  # for a model with recurrent layers
        self._tiles, self._store = tiles, store
        self._masks: dict[int | None, list[Tensor]] = {None: [tile.is_ancestor for tile in tiles]}

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if self._store:
            key, value = self._store(module.layer_idx, key, value)
        if (window := module.tree_window) not in self._masks:
            assert window is not None
            self._masks[window] = [
                tile.is_ancestor & (tile.query_depths[:, :, None] - tile.key_depths[:, None] < window)
                for tile in self._tiles
            ]
        queries = query.squeeze(0).split([tile.query_depths.numel() for tile in self._tiles], dim=1)
        attend = _attend if scoring.cap is None and scoring.sinks is None else _attend_by_hand
        outputs = []
        for part, tile, mask in zip(queries, self._tiles, self._masks[window], strict=True):
            runs = part.unflatten(1, tile.query_depths.shape).transpose(0, 1)  # [B, heads, Q, dim]
            output = attend(runs, _gather(key, tile.keys), _gather(value, tile.keys), mask[:, None], scoring)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).unsqueeze(0)


def tiles_of(depths: Tensor, subtree_end: Tensor, device: torch.device, asking: Tensor | None = None) -> list[Tile]:
    """For a tree in host memory, with its nodes in depth-first order. Choosing keys there saves waits for a GPU.

    `asking` has the nodes whose queries there are, if not all. A CPU pays for each score that is masked, and little for
    a call, so there a tile is no longer than the tree is deep.
    """
    depth = max(MIN_TILE_SIZE, int(depths.float().mean()))
    size = min(depth, TILE_SIZE) if device.type == "cpu" and asking is None else TILE_SIZE
    nodes, tiles = torch.arange(len(depths)), []
    for own in (nodes if asking is None else asking).split(size):
        seen = nodes[(nodes <= own[-1]) & (subtree_end > own[0])]
        queries, keys, ends, query_depths, key_depths = (
            each.to(device) for each in (own, seen, subtree_end[seen], depths[own], depths[seen])
        )
        is_ancestor = (keys <= queries[:, None]) & (queries[:, None] < ends)
        tiles.append(Tile(keys[None], is_ancestor[None], query_depths[None], key_depths[None]))
    return tiles


def _gather(states: Tensor, indices: Tensor) -> Tensor:
    """[B, heads, K, dim] from [1, heads, T, dim]. A token's heads lie together in memory, so this copies whole rows."""
    rows = states.squeeze(0).transpose(0, 1).index_select(0, indices.flatten())
    return rows.view(*indices.shape, *rows.shape[1:]).transpose(1, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    num_runs, num_heads, num_queries, _ = query.shape
    group = num_heads // key.shape[1]
    if query.is_cuda:  # there, the kernel that takes a mask and keeps no scores takes no grouped heads
        key, value = (each.repeat_interleave(group, dim=1) for each in (key, value))
    elif num_queries <= FEW_QUERIES:  # heads that share their keys go in as more queries, which reads each key once
        folded = query.unflatten(1, (-1, group)).flatten(2, 3)
        output = scaled_dot_product_attention(folded, key, value, mask.repeat(1, 1, group, 1), scale=scoring.scale)
        return output.reshape(num_runs, num_heads, num_queries, -1).transpose(1, 2)
    output = scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale, enable_gqa=not query.is_cuda)
    return output.transpose(1, 2)


def _attend_by_hand(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """SDPA has neither caps nor sinks. As there, the scores are not kept for the backward pass."""

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        grouped = query.unflatten(1, (key.shape[1], -1))  # [B, key heads, group, Q, dim]
        scores = (grouped @ key[:, :, None].mT).float() * (scoring.scale or query.shape[-1] ** -0.5)
        scores = (scores / scoring.cap).tanh() * scoring.cap if scoring.cap else scores
        scores = scores.masked_fill(~mask[:, None], -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float().view(key.shape[1], -1, 1, 1))
        output: Tensor = (scores - total).exp().to(value.dtype) @ value[:, :, None]
        return output.flatten(1, 2).transpose(1, 2)

    output: Tensor = checkpoint(attend, query, key, value, scoring.sinks, use_reentrant=False, preserve_rng_state=False)
    return output


def _tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, tree: TreeAttention, **options: Any
) -> tuple[Tensor, None]:
    if not hasattr(module, "tree_window"):  # noted once, since reading the layer's number makes each compile anew
        kinds = getattr(module.config, "layer_types", None)
        is_windowed = not kinds or kinds[module.layer_idx] == "sliding_attention"
        module.tree_window = (getattr(module.config, "sliding_window", None) or None) if is_windowed else None
    scoring = Scoring(options.get("scaling"), options.get("softcap"), options.get("s_aux"))
    return tree.attend(module, query, key, value, scoring), None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)


def attention_modules(model: PreTrainedModel) -> list[Any]:
    """Those that have run tree attention."""
    return [module for module in model.modules() if hasattr(module, "tree_window")]
