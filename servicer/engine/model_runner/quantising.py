"""KV cache quantisation to 8 or 4 bits.

A token's codes, scales and biases are packed into one vector of 32-bit words, and stored in an
ordinary cache. So batching, slicing, rewinding and serialising need no special case. A layer gets
its keys and values dequantised while it attends, so any kind of attention works on them.
"""

from dataclasses import replace
from typing import Any

import mlx.core as mx

from servicer.engine.model_runner import caches
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.forward_context import ForwardContext, LanguageModel
from servicer.engine.model_runner.unpadded import ByRow

# By bits: the group sizes that share a scale and a bias. The first that divides a head is used.
GROUPS = {8: (64, 32), 4: (32,)}


class QuantisingModel:
    """Wraps a model, so that the `chosen` leaves of its cache store quantised keys and values."""

    def __init__(self, model: LanguageModel, bits: int, chosen: list[bool]) -> None:
        self._model = model
        self._bits = bits
        self._chosen = chosen

    def forward(self, context: ForwardContext) -> mx.array:
        pairs = zip(caches.leaves(context.cache), self._chosen, strict=True)
        proxies = (_QuantisingCache(leaf, self._bits) if chosen else leaf for leaf, chosen in pairs)
        cache = caches.with_leaves(context.cache, proxies)
        return self._model.forward(replace(context, cache=cache))

    def make_cache(self) -> Cache:
        return self._model.make_cache()

    def parameters(self) -> Any:
        return self._model.parameters()


class _QuantisingCache(caches.LeafProxy):
    """A proxy of a cache leaf that quantises what is stored and dequantises what is fetched."""

    def __init__(self, leaf: Any, bits: int) -> None:
        # Not `bits`: mlx-lm takes a cache with that attribute for one of its own quantised caches.
        super().__init__(leaf, _bits=bits)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        bits = self._bits
        stored = self._leaf.update_and_fetch(_pack(keys, bits), _pack(values, bits))
        return _unpack(stored[0], keys, bits), _unpack(stored[1], values, bits)


def _group(array: mx.array, bits: int) -> int | None:
    width = array.shape[-1]
    return next((group for group in GROUPS[bits] if width and width % group == 0), None)


def _pack(array: mx.array, bits: int) -> mx.array:
    if (group := _group(array, bits)) is None:
        return array
    codes, scales, biases = mx.quantize(array, group, bits)
    return mx.concatenate([codes, mx.concatenate([scales, biases], -1).view(mx.uint32)], -1)


def _unpack(stored: Any, like: mx.array, bits: int) -> Any:
    if (group := _group(like, bits)) is None:
        return stored
    if isinstance(stored, ByRow):
        return replace(stored, parts=[_unpack(part, like, bits) for part in stored.parts])
    codes, rest = mx.split(stored, [like.shape[-1] * bits // 32], axis=-1)
    scales, biases = mx.split(rest.view(like.dtype), 2, axis=-1)
    return mx.dequantize(codes, scales, biases, group, bits)
