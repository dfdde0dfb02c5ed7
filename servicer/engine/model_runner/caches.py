"""Operations on mlx-lm's caches. A model's cache is a list with an object for each layer."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache, make_prompt_cache

Cache = list[Any]
# Keys and values in turn, for each leaf that can be cut anywhere.
Span = list[mx.array]
# A copy of each other leaf.
Checkpoint = list[Any]


def leaves(cache: Sequence[Any]) -> Iterator[Any]:
    for layer in cache:
        if isinstance(layer, CacheList):
            yield from leaves(layer.caches)
        else:
            yield layer


def with_leaves(cache: Sequence[Any], new: Iterator[Any]) -> Cache:
    return [
        CacheList(*with_leaves(layer.caches, new)) if isinstance(layer, CacheList) else next(new)
        for layer in cache
    ]


def size_bytes(cache: Sequence[Any]) -> int:
    return sum(leaf.nbytes for leaf in leaves(cache))


def evaluate(cache: Sequence[Any]) -> None:
    mx.eval([leaf.state for leaf in leaves(cache)])


def cut(span: Span, start: int, end: int | None) -> Span:
    """A copy that keeps no larger buffer alive."""
    return [mx.contiguous(array[..., start:end, :]) for array in span]


def trim_windows(cache: Cache) -> None:
    """Drop what a prefill chunk left beyond each sliding window."""
    for leaf in leaves(cache):
        is_window = type(leaf) is RotatingKVCache and leaf.keys is not None and not leaf.keep
        if is_window and (window := leaf.max_size) < leaf.keys.shape[2]:
            keys, values = cut([leaf.keys, leaf.values], -window, None)
            leaf.state = (keys, values, leaf.offset, leaf.keep, window, window)


def stretch(spans: list[Span], start: int, end: int) -> Span:
    """Those tokens of spans that follow each other."""
    joined = []
    for arrays in zip(*spans, strict=True):
        parts, place = [], 0
        for array in arrays:
            if start < place + array.shape[2] and place < end:
                parts.append(array[..., max(start - place, 0) : end - place, :])
            place += array.shape[2]
        joined.append(mx.concatenate(parts, axis=2))
    return joined


class Layout:
    """Takes one model's caches apart into spans and checkpoints, and puts them together."""

    def __init__(self, model: Any, sample: Cache, length: int, *, cuts: bool = True) -> None:
        """`sample` has seen `length` tokens. Without `cuts`, all is kept in checkpoints."""
        self._model = model
        # `is_trimmable` is not asked: some caches say yes and have already dropped old tokens.
        self.is_cut = [cuts and type(c) is KVCache and c.offset == length for c in leaves(sample)]
        self._forms = [(array.shape, array.dtype) for array in self.span(sample)]
        # Whether the last tokens of a pass can be taken back without computing the others again.
        self.undoes_in_place = all(type(leaf) is RotatingKVCache for leaf in self._others(sample))

    def span(self, cache: Cache) -> Span:
        """The cache's own buffers, spare capacity included."""
        return [array for leaf in self._cut(cache) for array in (leaf.keys, leaf.values)]

    def snapshot(self, cache: Cache) -> Checkpoint:
        """It shares buffers with the cache until either one is written."""
        copies = copy.deepcopy(self._others(cache))
        for leaf in copies:
            if isinstance(leaf, ArraysCache):
                leaf.cache = [None if part is None else mx.contiguous(part) for part in leaf.cache]
        return copies

    def write(self, cache: Cache, span: Span, start: int) -> None:
        """Put tokens into the spare capacity. They count once the cache is settled."""
        for buffer, array in zip(self.span(cache), span, strict=True):
            buffer[..., start : start + array.shape[2], :] = array

    def settle(self, cache: Cache, length: int, states: list[Any]) -> None:
        """`states` has the `state` of each leaf of a checkpoint."""
        for leaf in self._cut(cache):
            leaf.offset = length
        for leaf, state in zip(self._others(cache), states, strict=True):
            leaf.state = state

    def undo(self, cache: Cache, count: int, earlier: Checkpoint | None = None) -> Cache:
        """Take back tokens of the last pass. It needs `earlier` unless it `undoes_in_place`."""
        for leaf in self._cut(cache):
            leaf.trim(count)
        if earlier is not None:
            own, others = zip(leaves(cache), self.is_cut, strict=True), iter(earlier)
            return with_leaves(cache, (leaf if is_cut else next(others) for leaf, is_cut in own))
        # A pass of several tokens leaves a window in order, with all that its first token saw.
        for leaf in self._others(cache) if count else ():
            keys, values = leaf.keys[..., :-count, :], leaf.values[..., :-count, :]
            leaf.state = keys, values, leaf.offset - count, leaf.keep, leaf.max_size, keys.shape[2]
        return cache

    def restore(
        self, spans: list[Span], snapshot: Checkpoint | None, length: int, capacity: int
    ) -> Cache:
        """A new cache of the first `length` tokens, with room for `capacity` in all."""
        buffers = []
        for index, ((rows, heads, _, width), dtype) in enumerate(self._forms):
            parts, wanted = [], length
            for span in spans:
                parts.append(span[index][..., :wanted, :])
                wanted -= parts[-1].shape[2]
            spare = mx.zeros((rows, heads, capacity - length, width), dtype)
            buffers.append(mx.concatenate([*parts, spare], axis=2))
        cache = make_prompt_cache(self._model)
        arrays, others = iter(buffers), iter(copy.deepcopy(snapshot or []))
        restored = []
        for leaf, is_cut in zip(leaves(cache), self.is_cut, strict=True):
            if is_cut:
                leaf.state = (next(arrays), next(arrays), length)
            restored.append(leaf if is_cut else next(others, leaf))
        return with_leaves(cache, iter(restored))

    def _cut(self, cache: Cache) -> list[Any]:
        return [leaf for leaf, is_cut in zip(leaves(cache), self.is_cut, strict=True) if is_cut]

    def _others(self, cache: Cache) -> list[Any]:
        return [leaf for leaf, is_cut in zip(leaves(cache), self.is_cut, strict=True) if not is_cut]
