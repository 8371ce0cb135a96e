"""The KV cache as a prefix tree: one slot for each distinct prefix, whichever sequences it belongs to."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inference.text.sequences import Sequence
from shared.modeling.vision.encoder import EncodedPrompt


@dataclass(frozen=True)
class Span:
    """Tokens to compute: the last `len(tokens)` nodes of a path of slots."""

    path: NDArray[np.int64]
    tokens: list[int]
    encoded: EncodedPrompt | None = None


class KVCache:
    """Keys and values by slot. Prefixes of finished sequences stay until their slots are needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.depths = np.zeros(capacity, np.int64)
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._experts: NDArray[Any] = np.empty(0)  # by slot, so that a prefix that is found here has its experts too
        self.clear()

    def clear(self) -> None:
        self._children: dict[tuple[object, int], int] = {}  # from a parent slot, or a root, and a token
        self.paths: dict[Sequence, NDArray[np.int64]] = {}
        self._free, self._num_taken = np.arange(self.capacity), 0

    def release(self) -> None:
        """Clear, and give the memory back."""
        self.clear()
        self._layers = {}

    def make_room(self, running: list[Sequence]) -> None:
        """Forget every other sequence, and see that these can be extended."""
        self.paths = {sequence: self.paths.get(sequence, np.empty(0, np.int64)) for sequence in running}
        if sum(len(sequence) - len(path) for sequence, path in self.paths.items()) > len(self._free) - self._num_taken:
            self._evict()

    def extend(self, sequences: list[Sequence]) -> tuple[list[Span], list[int]]:
        """Give every token a slot. Returns what to compute, parents first, and the slot of each last token."""
        spans: list[Span] = []
        computed: set[int] = set()
        this_call = object()  # a prompt that is to be scored needs all of its logits, so it takes nothing from before
        for sequence in sequences:
            path = self.paths[sequence]
            tokens, slots, num_new = sequence.tokens_from(len(path)), [], 0
            root = sequence.weights, sequence.cache_salt, sequence.images
            parent = int(path[-1]) if len(path) else (*root, this_call if sequence.needs_scores else None)
            for depth, token in enumerate(tokens, len(path)):
                if (slot := self._children.get((parent, token))) is None:
                    slot = self._children[parent, token] = int(self._free[self._num_taken])
                    self.depths[slot] = depth
                    self._num_taken += 1
                    num_new += 1
                slots.append(parent := slot)
            self.paths[sequence] = path = np.concatenate([path, slots])
            if slots[-1] not in computed:
                num_new = max(1, num_new)  # the cache holds no logits, so a last token is computed even if it is known
                spans.append(Span(path, tokens[-num_new:], sequence.encoded))
                computed.update(slots[-num_new:])
        return spans, [int(self.paths[sequence][-1]) for sequence in sequences]

    def store(self, slots: Tensor, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = _empty_slots(self.capacity, key), _empty_slots(self.capacity, value)
        keys, values = self._layers[layer]
        keys.index_copy_(0, slots, key[0].transpose(0, 1))
        values.index_copy_(0, slots, value[0].transpose(0, 1))
        return keys.transpose(0, 1)[None], values.transpose(0, 1)[None]

    def store_experts(self, slots: Tensor, experts: NDArray[Any]) -> None:
        if not len(self._experts):
            self._experts = np.empty((self.capacity, *experts.shape[1:]), experts.dtype)
        self._experts[slots.numpy()] = experts

    def experts_of(self, sequence: Sequence) -> NDArray[Any]:
        """Those that it does not have yet."""
        return self._experts[self.paths[sequence][sequence.first_unrouted :]]

    def _evict(self) -> None:
        is_used = np.zeros(self.capacity, bool)
        for path in self.paths.values():
            is_used[path] = True
        self._children = {edge: slot for edge, slot in self._children.items() if is_used[slot]}
        self._free, self._num_taken = np.flatnonzero(~is_used), 0


def _empty_slots(count: int, like: Tensor) -> Tensor:
    """[slots, heads, dim]. A CPU takes up memory as slots are written: torch would ask for it in pages of 2 MB."""
    _, num_heads, _, dim = like.shape
    if like.device.type != "cpu":
        return like.new_empty(count, num_heads, dim)
    pages = mmap.mmap(-1, count * num_heads * dim * like.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(count, num_heads, dim)


def cut(span: Span, size: int) -> list[Span]:
    """`span` in pieces of at most `size` tokens."""
    start = len(span.path) - len(span.tokens)
    edges = [*range(0, len(span.tokens), size), len(span.tokens)]
    return [Span(span.path[: start + end], span.tokens[begin:end], span.encoded) for begin, end in pairwise(edges)]


def runs_of(spans: list[Span], max_tokens: int, max_spans: int) -> Iterator[list[Span]]:
    run: list[Span] = []
    size = 0
    for span in spans:
        if run and (size + len(span.tokens) > max_tokens or len(run) == max_spans):
            yield run
            run, size = [], 0
        run.append(span)
        size += len(span.tokens)
    yield run


def slots_of(spans: list[Span]) -> Tensor:
    return torch.from_numpy(np.concatenate([span.path[-len(span.tokens) :] for span in spans]))
