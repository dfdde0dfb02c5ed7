"""Batching without padding: rows of any lengths share a forward pass, each with its own cache.

A model passes what its cache returns straight to `mx.fast.scaled_dot_product_attention`. So the
cache here returns a `ByRow`, with a part for each row, and `patches.py` wraps that function to
attend part by part. The linear layers stay batched. A model that inspects its keys or values fails
the self-test, and gets another path.

Each part costs kernel launches, which outweigh the attention of a short row. So adjacent short rows
of similar length share one padded part, whose padding stays within the margin that is reserved for
every row.

In a packed pass, the rows have several tokens each, and every token is an entry of the batch axis.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache, RotatingKVCache

from servicer.engine.model_runner import caches
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.forward_context import ForwardContext
from servicer.engine.scheduler.capabilities import GROWTH_TOKENS

ATTENTION_CACHES = (KVCache, RotatingKVCache)
# Rows are grouped up to this length and separated at twice it, which bounds what is ever copied.
SHORT_TOKENS = 512
SHARED_SPREAD_TOKENS = GROWTH_TOKENS // 2
SHARED_GROWTH_TOKENS = GROWTH_TOKENS // 4


@dataclass(frozen=True, slots=True)
class ByRow:
    """Keys, values or masks as a list of parts, in place of one padded array."""

    parts: list[Any]
    # How many entries of the batch axis each part has: its rows, or in a packed pass its tokens.
    batch_sizes: list[int]
    packed: bool


@dataclass(slots=True)
class RowSlice:
    """One row's own cache, or a padded cache of several rows with the padding of each."""

    cache: Any
    padding: list[int] | None = None

    @property
    def lengths(self) -> list[int]:
        if self.padding is None:
            return [self.cache.offset]
        return [self.cache.size() - padding for padding in self.padding]

    def rows(self) -> list[Any]:
        return [self.row(index) for index in range(len(self.lengths))]

    def row(self, index: int) -> Any:
        return self.cache if self.padding is None else self.cache.extract(index)


class RowCaches:
    """One attention layer's caches, with the methods that BatchGenerator needs of a batch."""

    def __init__(self, parts: list[RowSlice], counts: list[int] | None = None) -> None:
        """`counts` makes the pass a packed one, and has each row's number of tokens."""
        self._parts = parts
        self._counts = counts

    @property
    def offset(self) -> int | mx.array:
        offsets = [length for part in self._parts for length in part.lengths]
        if self._counts:
            spans = zip(offsets, self._counts, strict=True)
            return mx.array(np.concatenate([np.arange(o, o + n, dtype=np.int32) for o, n in spans]))
        return mx.array(offsets) if len(offsets) > 1 else offsets[0]

    def make_mask(self, length: int, **options: Any) -> Any:
        counts = self._counts or [length] * len(self._parts)
        masks = [p.cache.make_mask(n, **options) for p, n in zip(self._parts, counts, strict=True)]
        return masks[0] if self._is_one_array else self._by_row(masks)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        if self._is_one_array:
            return self._parts[0].cache.update_and_fetch(keys, values)
        form = self._by_row([])
        new = zip(self._parts, _split(keys, form), _split(values, form), strict=True)
        pairs = [part.cache.update_and_fetch(k, v) for part, k, v in new]
        return tuple(replace(form, parts=list(parts)) for parts in zip(*pairs, strict=True))

    def regroup(self) -> None:
        """Merge adjacent short rows into shared parts, and separate rows that have grown long."""
        groups: list[list[RowSlice]] = []
        for part in self._parts:
            if part.padding and part.cache.size() > 2 * SHORT_TOKENS:
                groups += ([RowSlice(row)] for row in part.rows())
            elif groups and _are_alike([*groups[-1], part]):
                groups[-1].append(part)
            else:
                groups.append([part])
        self._parts = [_shared(group) if len(group) > 1 else group[0] for group in groups]

    @classmethod
    def merge(cls, batches: list[Self]) -> Self:
        return cls([part for batch in batches for part in batch._parts])

    def extend(self, other: Self) -> None:
        self._parts = self._parts + other._parts

    def filter(self, kept: list[int]) -> None:
        parts = []
        start = 0
        for part in self._parts:
            lengths = part.lengths
            own = [index - start for index in kept if start <= index < start + len(lengths)]
            if 0 < len(own) < len(lengths):
                part.cache.filter(own)
                part.padding = [part.cache.size() - lengths[index] for index in own]
            if own:
                parts.append(part)
            start += len(lengths)
        self._parts = parts

    def extract(self, index: int) -> Any:
        locations = [(part, row) for part in self._parts for row in range(len(part.lengths))]
        part, row = locations[index]
        return part.row(row)

    @property
    def state(self) -> list[Any]:
        return [part.cache.state for part in self._parts]

    @property
    def nbytes(self) -> int:
        return sum(part.cache.nbytes for part in self._parts)

    @property
    def _is_one_array(self) -> bool:
        return len(self._parts) == 1 and not self._counts

    def _by_row(self, parts: list[Any]) -> ByRow:
        batch_sizes = self._counts or [len(part.lengths) for part in self._parts]
        return ByRow(parts, batch_sizes, packed=bool(self._counts))


def _are_alike(parts: list[RowSlice]) -> bool:
    if isinstance(parts[0].cache, RotatingKVCache):
        return False
    lengths = [length for part in parts for length in part.lengths]
    shortest, longest = min(lengths), max(lengths)
    return shortest > 0 and longest <= min(SHORT_TOKENS, shortest + SHARED_SPREAD_TOKENS)


def _shared(parts: list[RowSlice]) -> RowSlice:
    rows = [row for part in parts for row in part.rows()]
    cache = KVCache.merge(rows)
    cache.step = SHARED_GROWTH_TOKENS
    return RowSlice(cache, [cache.size() - row.offset for row in rows])


def regroup(batch: Cache) -> Cache:
    """Regroup every layer. Call it only between passes, as layers of one kind share a mask."""
    for leaf in caches.leaves(batch):
        if isinstance(leaf, RowCaches):
            leaf.regroup()
    return batch


def as_batch(cache: Cache) -> Cache:
    """Wrap a row's cache so that it merges with others without a copy. Recurrent states stack."""
    own = (
        RowCaches([RowSlice(c)]) if type(c) in ATTENTION_CACHES else c for c in caches.leaves(cache)
    )
    return caches.with_leaves(cache, own)


def can_pack(cache: Cache) -> bool:
    return all(type(leaf) in ATTENTION_CACHES for leaf in caches.leaves(cache))


def packed_context(rows: list[Cache], inputs: list[tuple[int, ...]]) -> ForwardContext:
    """Describe a packed pass that advances each row's cache by its input."""
    counts = [len(tokens) for tokens in inputs]
    layers = zip(*map(caches.leaves, rows), strict=True)
    cache = caches.with_leaves(
        rows[0], (RowCaches([*map(RowSlice, layer)], counts) for layer in layers)
    )
    tokens = mx.array(list(itertools.chain(*inputs)))[:, None]
    return ForwardContext(tokens, cache, packed_lengths=tuple(counts))


def _split(array: mx.array, form: ByRow) -> Any:
    starts = list(itertools.accumulate(form.batch_sizes[:-1]))
    return (
        mx.split(array.swapaxes(0, 2), starts, axis=2) if form.packed else mx.split(array, starts)
    )


def attend_by_row(
    attend: Callable[..., mx.array],
    q: mx.array,
    k: ByRow,
    v: ByRow,
    *,
    mask: Any = None,
    **options: Any,
) -> mx.array:
    """Call `attend`, MLX's attention, once for each part, and join the outputs."""
    if not isinstance(mask, ByRow) and (mask is not None or k.packed):
        raise TypeError("the model makes its own attention mask")
    masks = mask.parts if mask else [None] * len(k.parts)
    rows = zip(_split(q, k), k.parts, v.parts, masks, strict=True)
    outputs = [attend(*arrays, mask=own, **options) for *arrays, own in rows]
    return mx.concatenate(outputs, axis=2).swapaxes(0, 2) if k.packed else mx.concatenate(outputs)
