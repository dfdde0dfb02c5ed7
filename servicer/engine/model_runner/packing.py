"""Packed prefill: several prompts share a forward pass without padding, each with its own cache.

Every token is an entry of the batch axis. The linear layers are batched, and attention runs prompt
by prompt.
"""

import itertools
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache, RotatingKVCache

from servicer.engine.model_runner import caches
from servicer.engine.model_runner.attention import InParts
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.forward_context import ForwardContext


def can_pack(cache: Cache) -> bool:
    return all(type(leaf) in (KVCache, RotatingKVCache) for leaf in caches.leaves(cache))


def packed_context(rows: list[Cache], inputs: list[tuple[int, ...]]) -> ForwardContext:
    """Describe a packed pass that advances each row's cache by its input."""
    counts = [len(tokens) for tokens in inputs]
    layers = zip(*map(caches.leaves, rows), strict=True)
    cache = caches.with_leaves(rows[0], (_PackedLeaf(layer, counts) for layer in layers))
    tokens = mx.array(list(itertools.chain(*inputs)))[:, None]
    return ForwardContext(tokens, cache, packed_lengths=tuple(counts))


class _PackedLeaf:
    """One attention layer's caches of all the prompts, as one cache and as its Partition."""

    def __init__(self, leaves: tuple[Any, ...], counts: list[int]) -> None:
        self._rows = list(zip(leaves, counts, strict=True))
        self._starts = list(itertools.accumulate(counts[:-1]))

    @property
    def offset(self) -> mx.array:
        ranges = [np.arange(leaf.offset, leaf.offset + count) for leaf, count in self._rows]
        return mx.array(np.concatenate(ranges, dtype=np.int32))

    @property
    def state(self) -> list[Any]:
        return [leaf.state for leaf, _ in self._rows]

    def make_mask(self, length: int, **options: Any) -> InParts:
        return InParts([leaf.make_mask(count, **options) for leaf, count in self._rows], self)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[InParts, InParts]:
        new = zip(self._rows, self.split_queries(keys), self.split_queries(values), strict=True)
        pairs = [leaf.update_and_fetch(k, v) for (leaf, _), k, v in new]
        return InParts([k for k, _ in pairs], self), InParts([v for _, v in pairs], self)

    def previous_keys(self) -> mx.array:
        rows = [caches.previous_keys(leaf, count) for leaf, count in self._rows]
        return mx.concatenate(rows, axis=1).swapaxes(0, 1)

    def split_queries(self, queries: mx.array) -> list[mx.array]:
        return list(mx.split(queries.swapaxes(0, 2), self._starts, axis=2))

    def join_outputs(self, outputs: list[mx.array]) -> mx.array:
        return mx.concatenate(outputs, axis=2).swapaxes(0, 2)
