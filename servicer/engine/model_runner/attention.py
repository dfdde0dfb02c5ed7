"""Attention over keys and values that are not one plain array.

A model passes what its cache returns straight to `mx.fast.scaled_dot_product_attention`, which
`patches.py` routes here. A model that inspects its keys or values fails the self-test of these
forms, and is given plain arrays instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx


class Partition(Protocol):
    """How a pass's queries are divided among the parts of its KV cache."""

    def split_queries(self, queries: mx.array) -> list[mx.array]: ...

    def join_outputs(self, outputs: list[mx.array]) -> mx.array: ...


@dataclass(slots=True)
class InParts:
    """Keys, values or masks as a list with an entry for each bucket, or for each packed prompt."""

    parts: list[Any]
    partition: Partition


@dataclass(slots=True)
class QuantisedArray:
    """Keys or values as `mx.quantize` gives them: codes, scales and biases."""

    arrays: list[mx.array]
    group_size: int
    bits: int

    def multiply(self, left: mx.array, *, transpose: bool) -> mx.array:
        codes, scales, biases = self.arrays
        return mx.quantized_matmul(
            left, codes, scales, biases, transpose, self.group_size, self.bits
        )


def attend(
    plain: Callable[..., mx.array], q: mx.array, k: Any, v: Any, mask: Any = None, **options: Any
) -> mx.array:
    """Attention over any of these forms. `plain` is MLX's own."""
    if isinstance(k, QuantisedArray):
        return _attend_quantised(q, k, v, mask, **options)
    if not isinstance(k, InParts):
        return plain(q, k, v, mask=mask, **options)
    if not isinstance(mask, InParts):
        raise TypeError("the model makes its own attention mask")
    parts = zip(k.partition.split_queries(q), k.parts, v.parts, mask.parts, strict=True)
    return k.partition.join_outputs([attend(plain, *part, **options) for part in parts])


def _attend_quantised(
    q: mx.array,
    k: QuantisedArray,
    v: QuantisedArray,
    mask: mx.array | None,
    *,
    scale: float,
    sinks: mx.array | None = None,
) -> mx.array:
    """Attention that reads the codes directly. It builds all scores, so it suits few queries."""
    rows, heads, length, _ = q.shape
    # The heads that share keys count as further queries, so that the keys are read once.
    grouped = (rows, k.arrays[0].shape[1], heads // k.arrays[0].shape[1] * length, -1)
    scores = k.multiply((q * scale).reshape(grouped), transpose=True).reshape(
        rows, heads, length, -1
    )
    if mask is not None:
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
    if sinks is None:
        weights = mx.softmax(scores, axis=-1, precise=True)
    else:
        column = mx.broadcast_to(sinks[:, None, None].astype(q.dtype), (rows, heads, length, 1))
        weights = mx.softmax(mx.concatenate([column, scores], -1), axis=-1, precise=True)[..., 1:]
    return v.multiply(weights.reshape(grouped), transpose=False).reshape(rows, heads, length, -1)
