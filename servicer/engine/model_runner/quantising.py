"""KV cache quantisation to 8 or 4 bits.

Outside the decode batch, a token's codes, scales and biases are packed into one vector of 32-bit
words, and stored in an ordinary cache. So slicing and serialising need no special case, and prefill
attends to dequantised keys and values. A slot keeps the three apart, and is attended to as it is.
"""

from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from servicer.engine.model_runner import caches
from servicer.engine.model_runner.attention import InParts
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.forward_context import ForwardContext, LanguageModel

# By bits: the group sizes that share a scale and a bias. The first that divides a head is used.
GROUPS = {8: (64, 32), 4: (32,)}


@dataclass(frozen=True, slots=True)
class Codec:
    """The quantisation of one layer's keys, or of its values."""

    bits: int
    group_size: int
    width: int
    dtype: mx.Dtype

    def quantise(self, array: mx.array) -> list[mx.array]:
        return list(mx.quantize(array, self.group_size, self.bits))

    def dequantise(self, arrays: list[mx.array]) -> mx.array:
        codes, scales, biases = arrays
        return mx.dequantize(codes, scales, biases, self.group_size, self.bits)

    def pack(self, arrays: list[mx.array]) -> mx.array:
        return mx.concatenate([arrays[0], mx.concatenate(arrays[1:], -1).view(mx.uint32)], -1)

    def unpack(self, packed: mx.array) -> list[mx.array]:
        codes, rest = mx.split(packed, [self.width * self.bits // 32], axis=-1)
        return [codes, *mx.split(rest.view(self.dtype), 2, axis=-1)]


# By the index of a cache leaf: the codecs of its keys and its values. None is no quantisation.
Codecs = dict[int, tuple[Codec | None, Codec | None]]


def choose_codecs(sample: Cache, is_sliceable: list[bool], bits: int) -> Codecs:
    """Return codecs for the layers of full attention, from a cache that holds some tokens."""

    def codec(array: mx.array) -> Codec | None:
        width = array.shape[-1]
        group_size = next((size for size in GROUPS[bits] if width and width % size == 0), None)
        return Codec(bits, group_size, width, array.dtype) if group_size else None

    leaves = enumerate(caches.leaves(sample))
    return {n: (codec(leaf.keys), codec(leaf.values)) for n, leaf in leaves if is_sliceable[n]}


class QuantisingModel:
    """Wraps a model, so that some leaves of its cache store packed keys and values."""

    def __init__(self, model: LanguageModel, codecs: Codecs) -> None:
        self._model = model
        self._codecs = codecs

    def forward(self, context: ForwardContext) -> mx.array:
        if context.in_slots:
            return self._model.forward(context)
        proxies = (
            _QuantisingCache(leaf, _codecs=self._codecs[index]) if index in self._codecs else leaf
            for index, leaf in enumerate(caches.leaves(context.cache))
        )
        cache = caches.with_leaves(context.cache, proxies)
        return self._model.forward(replace(context, cache=cache))

    def make_cache(self) -> Cache:
        return self._model.make_cache()

    def parameters(self) -> Any:
        return self._model.parameters()


class _QuantisingCache(caches.LeafProxy):
    """A proxy of a cache leaf that quantises what is stored and dequantises what is fetched."""

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, ...]:
        pairs = zip((keys, values), self._codecs, strict=True)
        packed = (codec.pack(codec.quantise(new)) if codec else new for new, codec in pairs)
        return tuple(map(_expand, self._leaf.update_and_fetch(*packed), self._codecs))


def _expand(stored: Any, codec: Codec | None) -> Any:
    if codec is None:
        return stored
    if isinstance(stored, InParts):
        return replace(stored, parts=[_expand(part, codec) for part in stored.parts])
    return codec.dequantise(codec.unpack(stored))
