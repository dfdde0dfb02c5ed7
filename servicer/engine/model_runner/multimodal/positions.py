"""Positions that are not a token's place in its cache, as in and after one of Qwen's images.

mlx-lm's attention asks its `rope` to turn a row by the cache's offset. A stand-in for that module
adds each row's shift, or takes three positions for each token. The caches know nothing of it.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from servicer.protocol.prefix_keys import Tokens


class _Pass(threading.local):
    # For each line of the input, or for each axis and each token of its only line.
    shifts: mx.array | None = None
    axes: mx.array | None = None


_pass = _Pass()


@contextlib.contextmanager
def shifted(shifts: Sequence[int]) -> Iterator[None]:
    _pass.shifts = mx.array(list(shifts), mx.int32) if any(shifts) else None
    try:
        yield
    finally:
        _pass.shifts = None


@contextlib.contextmanager
def placed(axes: Tokens) -> Iterator[None]:
    _pass.axes = mx.array(axes)
    try:
        yield
    finally:
        _pass.axes = None


def install(model: Any, sections: Sequence[int], *, interleaves: bool) -> None:
    """`sections` has the number of frequencies that follow each axis."""
    axis_of = np.repeat(range(3), sections)
    if interleaves:
        numbers = np.arange(len(axis_of))
        axis_of = numbers % 3 * (numbers // 3 < np.take(sections, numbers % 3))
    for module in model.modules():
        if (rope := module.pop("rope", None)) is not None:
            module.rope = _Rope(rope, np.tile(axis_of, 2))


class _Rope:
    def __init__(self, rope: Any, axis_of: Any) -> None:
        self._rope, self._axis_of = rope, axis_of

    def __call__(self, heads: mx.array, offset: Any = 0) -> Any:
        if (axes := _pass.axes) is None:
            return self._rope(
                heads, offset=offset if _pass.shifts is None else offset + _pass.shifts
            )
        # With each token as a line of its own, the model's own module can turn it by any position.
        turned = mx.stack([self._rope(heads.swapaxes(0, 2), offset=own) for own in axes], axis=-1)
        axis_of = np.pad(self._axis_of, (0, heads.shape[-1] - len(self._axis_of)))
        chosen = mx.take_along_axis(turned, mx.array(axis_of).reshape(1, 1, 1, -1, 1), axis=-1)
        return chosen[..., 0].swapaxes(0, 2)
