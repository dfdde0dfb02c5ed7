"""Operations on KV caches.

A model's cache is a list with an entry for each layer. An entry is one cache object, a "leaf", or a
CacheList of several. A leaf is sliceable if it keeps the keys and values of every token, so that
any range of tokens can be copied out of it. It is opaque if it has one of mlx-vlm's classes, which
is used only through that library's methods.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import CacheList, KVCache

# A large copy is made in this many parts, of which two are in flight at a time.
COPY_TURNS = 12

Cache = list[Any]
# The keys and then the values of each sliceable leaf.
Span = list[mx.array]
# A copy of each leaf that is not sliceable.
StateSnapshot = list[Any]


class LeafProxy:
    """Stands for a cache leaf during one pass. A subclass overrides some of the leaf's methods."""

    def __init__(self, leaf: Any, **own_attributes: Any) -> None:
        vars(self).update(own_attributes, _leaf=leaf)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._leaf, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._leaf, name, value)


def leaves(cache: Sequence[Any]) -> Iterator[Any]:
    for layer in cache:
        if isinstance(layer, CacheList):
            yield from leaves(layer.caches)
        else:
            yield layer


def with_leaves(cache: Sequence[Any], new: Iterator[Any]) -> Cache:
    """Return a cache with the structure of `cache`, whose leaves come from `new`."""
    return [
        CacheList(*with_leaves(layer.caches, new)) if isinstance(layer, CacheList) else next(new)
        for layer in cache
    ]


def is_opaque(leaf: Any) -> bool:
    return type(leaf).__module__.startswith("mlx_vlm.")


def is_recurrent(leaf: Any) -> bool:
    """Whether the leaf is an ArraysCache of either library: a list of states of a fixed size."""
    return isinstance(getattr(leaf, "cache", None), list)


def saved_state(leaf: Any) -> Any:
    """Return a tree of arrays and plain values, from which `load_state` restores the leaf."""
    return leaf.prefix_cache_snapshot() if is_opaque(leaf) else leaf.state


def load_state(leaf: Any, state: Any) -> None:
    if is_opaque(leaf):
        leaf.prefix_cache_restore(state)
    else:
        leaf.state = state


def size_bytes(cache: Sequence[Any]) -> int:
    return sum(map(_leaf_bytes, leaves(cache)))


def _leaf_bytes(leaf: Any) -> int:
    known = getattr(leaf, "nbytes", None)
    return sum(array.nbytes for array in arrays_of(leaf.state)) if known is None else int(known)


def states(cache: Sequence[Any]) -> list[Any]:
    return [leaf.state for leaf in leaves(cache)]


def arrays_of(tree: Any) -> list[mx.array]:
    named: Any = tree_flatten(tree)
    return [value for _, value in named if isinstance(value, mx.array)]


def evaluate(cache: Sequence[Any]) -> None:
    mx.eval(states(cache))


def evaluate_by_layers(copies: Sequence[Sequence[Any]], *, waits: bool = True) -> None:
    """Evaluate lazy copies of caches, each of which is a list in the order of the layers.

    In one call MLX would make every copy before it frees a source. So a few layers are queued at a
    time, while the ones before them finish. Unless it `waits`, the last are left in flight.
    """
    queued: list[Any] = []
    for turn in range(COPY_TURNS):
        ends = ((own, len(own) * turn, len(own) * (turn + 1)) for own in copies)
        parts = [
            a for own, start, end in ends for a in own[start // COPY_TURNS : end // COPY_TURNS]
        ]
        if parts:
            mx.async_eval(parts)
            mx.eval(queued)
            queued = parts
    if waits and queued:
        mx.eval(queued)


def cut(span: Span, start: int, end: int | None) -> Span:
    """Copy a range of a span's tokens, so that the result keeps no larger buffer alive."""
    return [mx.contiguous(array[..., start:end, :]) for array in span]


def trim_windows(cache: Cache) -> None:
    """Drop what a prefill chunk left beyond each sliding window."""
    for leaf in leaves(cache):
        if is_window(leaf) and leaf.keys is not None and leaf.max_size < leaf.keys.shape[2]:
            leaf.keys, leaf.values = cut([leaf.keys, leaf.values], -leaf.max_size, None)
            leaf._idx = leaf.max_size


def is_window(leaf: Any) -> bool:
    """Whether the leaf is a plain sliding window, of either library."""
    return type(leaf).__name__ == "RotatingKVCache" and not leaf.keep


def previous_keys(leaf: Any, count: int) -> mx.array:
    """For each of a pass's `count` tokens a row, return the key of the token before it.

    The leaf has one head, and has been updated. The first token of all gets its own key.
    """
    if own := getattr(leaf, "previous_keys", None):
        found: mx.array = own()
        return found
    ages = np.minimum(np.arange(count, 0, -1), leaf.offset - 1)
    newest = getattr(leaf, "_idx", leaf.offset) - 1
    return mx.take(leaf.keys[:, 0], mx.array((newest - ages) % leaf.keys.shape[2]), axis=1)


def join_range(spans: list[Span], start: int, end: int) -> Span:
    """Return the tokens from `start` to `end` of consecutive spans, as one span."""
    joined = []
    for arrays in zip(*spans, strict=True):
        parts = []
        position = 0
        for array in arrays:
            if start < position + array.shape[2] and position < end:
                parts.append(array[..., max(start - position, 0) : end - position, :])
            position += array.shape[2]
        joined.append(mx.concatenate(parts, axis=2))
    return joined


@dataclass(frozen=True)
class DrafterLayout:
    """The part of a cache that is a trained drafter's: the end of each span and state snapshot."""

    name: str
    span_arrays: int
    # Its leaves of some state snapshot.
    sample: StateSnapshot


class CacheLayout:
    """Splits one model's caches into spans and state snapshots, and builds caches from those."""

    def __init__(
        self,
        make_cache: Callable[[], Cache],
        sample: Cache,
        length: int,
        *,
        allow_spans: bool = True,
    ) -> None:
        """Learn the layout from `sample`, a cache that holds `length` tokens.

        Without `allow_spans`, every leaf goes into the state snapshot.
        """
        self._make_cache = make_cache
        self.drafter: DrafterLayout | None = None
        # `is_trimmable` is no guide: some caches say yes although they have dropped old tokens.
        self.is_sliceable = [
            allow_spans and type(c) is KVCache and c.offset == length for c in leaves(sample)
        ]
        self._buffer_types = [(array.shape, array.dtype) for array in self.span(sample)]

    def span(self, cache: Cache) -> Span:
        """Return the cache's own buffers, spare capacity included."""
        return [
            array for leaf in self._sliceable_leaves(cache) for array in (leaf.keys, leaf.values)
        ]

    def snapshot(self, cache: Cache) -> StateSnapshot:
        """Return a state snapshot, which shares buffers with the cache until either is written."""
        copies = copy.deepcopy(self._snapshot_leaves(cache))
        for leaf in copies:
            if is_recurrent(leaf):
                leaf.cache = [None if part is None else mx.contiguous(part) for part in leaf.cache]
        return copies

    def commit(self, cache: Cache, length: int, states: list[Any]) -> None:
        """Set the cache's length, and set each leaf that is not sliceable from `states`."""
        for leaf in self._sliceable_leaves(cache):
            leaf.offset = length
        for leaf, state in zip(self._snapshot_leaves(cache), states, strict=True):
            load_state(leaf, state)

    def restore(
        self, spans: list[Span], snapshot: StateSnapshot | None, length: int, capacity: int
    ) -> Cache:
        """Build a cache of the first `length` tokens, with buffers for `capacity` tokens in all."""
        buffers = []
        for index, ((rows, heads, _, width), dtype) in enumerate(self._buffer_types):
            parts = []
            wanted = length
            for span in spans:
                parts.append(span[index][..., :wanted, :])
                wanted -= parts[-1].shape[2]
            spare = mx.zeros((rows, heads, capacity - length, width), dtype)
            buffers.append(mx.concatenate([*parts, spare], axis=2))
        cache = self._make_cache()
        arrays = iter(buffers)
        others = iter(copy.deepcopy(snapshot or []))
        restored = []
        for leaf, is_sliceable in zip(leaves(cache), self.is_sliceable, strict=True):
            if is_sliceable:
                leaf.state = (next(arrays), next(arrays), length)
            restored.append(leaf if is_sliceable else next(others, leaf))
        return with_leaves(cache, iter(restored))

    def _sliceable_leaves(self, cache: Cache) -> list[Any]:
        return [
            leaf
            for leaf, is_sliceable in zip(leaves(cache), self.is_sliceable, strict=True)
            if is_sliceable
        ]

    def _snapshot_leaves(self, cache: Cache) -> list[Any]:
        return [
            leaf
            for leaf, is_sliceable in zip(leaves(cache), self.is_sliceable, strict=True)
            if not is_sliceable
        ]
