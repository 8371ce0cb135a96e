"""Attention over a prefix tree, as an attention function that transformers models call.

Queries come in tiles. Each tile lists the few keys that any of its queries can see, with a mask over those alone, so
cost and memory follow the depth of the tree and not the square of its size. The trainer's keys are the nodes of a
micro-batch; the embedded server's are slots of its KV cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

TILE_SIZE = 256
_NAME = "tandem_tree"


class Tile(NamedTuple):
    """A run of Q queries, with the K keys that any of them can see."""

    keys: Tensor  # [K], indices
    is_ancestor: Tensor  # [Q, K]; a node is its own ancestor
    query_depths: Tensor  # [Q]
    key_depths: Tensor  # [K]


# Takes a layer's number and new keys and values [1, heads, T, dim]; gives those that the tiles index.
Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class TreeAttention:
    """The pattern of one forward pass. The tiles' queries, in order, are the tokens of that pass."""

    def __init__(self, tiles: list[Tile], store: Store | None = None) -> None:
        self._tiles, self._store = tiles, store
        self._masks: dict[int | None, list[Tensor]] = {None: [tile.is_ancestor for tile in tiles]}

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self._store:
            key, value = self._store(module.layer_idx, key, value)
        if (window := module.tree_window) not in self._masks:
            assert window is not None
            self._masks[window] = [
                tile.is_ancestor & (tile.query_depths[:, None] - tile.key_depths < window) for tile in self._tiles
            ]
        queries = query.split([len(tile.query_depths) for tile in self._tiles], dim=2)
        outputs = [
            _attend(part, key.index_select(2, tile.keys), value.index_select(2, tile.keys), mask, scale)
            for part, tile, mask in zip(queries, self._tiles, self._masks[window], strict=True)
        ]
        return torch.cat(outputs, dim=1)


def tiles_of(depths: Tensor, subtree_end: Tensor) -> list[Tile]:
    """For a tree whose nodes are in depth-first order."""
    nodes = torch.arange(len(depths), device=depths.device)
    tiles = []
    for queries in nodes.split(TILE_SIZE):
        keys = nodes[(nodes <= queries[-1]) & (subtree_end > queries[0])]
        is_ancestor = (keys <= queries[:, None]) & (queries[:, None] < subtree_end[keys])
        tiles.append(Tile(keys, is_ancestor, depths[queries], depths[keys]))
    return tiles


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    if query.is_cuda:  # there, the kernel that takes a mask and keeps no scores takes no grouped heads
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    output = scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=not query.is_cuda)
    return output.transpose(1, 2)


def _tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, tree: TreeAttention, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise NotImplementedError("its attention has a soft cap or sinks")
    if not hasattr(module, "tree_window"):  # noted once, since reading the layer's number makes each compile anew
        kinds = getattr(module.config, "layer_types", None)
        is_windowed = not kinds or kinds[module.layer_idx] == "sliding_attention"
        module.tree_window = (getattr(module.config, "sliding_window", None) or None) if is_windowed else None
    return tree.attend(module, query, key, value, options.get("scaling")), None


AttentionInterface.register(_NAME, _tree_attention)


def attention_modules(model: PreTrainedModel) -> list[Any]:
    """Those that have run tree attention."""
    return [module for module in model.modules() if hasattr(module, "tree_window")]


def use_tree_attention(model: PreTrainedModel) -> str | None:
    """Switch `model` to tree attention if that gives its own results. If not, leave it be and say why."""
    config = model.config.get_text_config()
    if kinds := set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        return f"it has layers of the kind {min(kinds)}"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the length of the batch"
    own, window = model.config._attn_implementation, getattr(config, "sliding_window", None)
    try:
        if window:  # narrowed for the comparison, to see that the model applies it where we do
            config.sliding_window = 3
        reason = _compare_with_own_logits(model)
    except Exception as error:  # a model can be unfit in any way, and the slower path is always right
        reason = f"{type(error).__name__}: {error}"
    if window:
        config.sliding_window = window
        for module in attention_modules(model):
            module.tree_window = module.tree_window and window
    model.set_attn_implementation(own if reason else _NAME)
    return reason


@torch.no_grad()
def _compare_with_own_logits(model: PreTrainedModel) -> str | None:
    """Score two sequences that share a prefix, first by themselves and then as one tree."""
    head, device = model.get_output_embeddings(), model.device
    tokens = torch.randint(len(head.weight), (9,), generator=torch.Generator().manual_seed(0)).to(device)
    paths = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 1, 2, 6, 7, 8]], device=device)
    own = model(input_ids=tokens[paths], use_cache=False).logits
    hidden = model.base_model(input_ids=tokens[paths], use_cache=False).last_hidden_state
    if not isinstance(head, torch.nn.Linear) or not torch.allclose(head(hidden).to(own.dtype), own, 1e-6, 1e-7):
        return "its logits are scaled or capped after the output head"

    depths = torch.tensor([0, 1, 2, 3, 4, 5, 3, 4, 5], device=device)
    tiles = tiles_of(depths, torch.tensor([9, 9, 9, 6, 6, 6, 9, 9, 9], device=device))
    model.set_attn_implementation(_NAME)
    packed = model(input_ids=tokens[None], position_ids=depths[None], use_cache=False, tree=TreeAttention(tiles))
    error = (packed.logits[0, paths] - own).float().norm() / own.float().norm()
    return None if error < (1e-4 if own.dtype == torch.float32 else 5e-2) else "a packed tree changes its logits"
