"""M-RoPE: positions that differ from a token's index in its cache, in and after Qwen's images.

mlx-lm's attention calls its `rope` module with the cache's offset. A wrapper of that module adds
each row's position shift, or applies three positions to each token. The caches are not involved.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from servicer.protocol.prefix_keys import Tokens


class _Pass(threading.local):
    # A shift for each entry of the batch axis, or a position for each axis and token of a single
    # row.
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
    """Wrap the model's `rope` modules. `sections` has the number of frequencies for each axis."""
    axis_of = np.repeat(range(3), sections)
    if interleaves:
        numbers = np.arange(len(axis_of))
        axis_of = np.where(numbers // 3 < np.take(sections, numbers % 3), numbers % 3, 0)
    for module in model.modules():
        if (rope := module.pop("rope", None)) is not None:
            module.rope = _MultimodalRope(rope, np.tile(axis_of, 2))


class _MultimodalRope:
    def __init__(self, rope: Any, axis_of: Any) -> None:
        self._rope = rope
        self._axis_of = axis_of

    def __call__(self, heads: mx.array, offset: Any = 0) -> Any:
        if (axes := _pass.axes) is None:
            return self._rope(
                heads, offset=offset if _pass.shifts is None else offset + _pass.shifts
            )
        # With the tokens on the batch axis, the model's own module can rotate each by any position.
        rotated = mx.stack(
            [self._rope(heads.swapaxes(0, 2), offset=axis) for axis in axes], axis=-1
        )
        axis_of = np.pad(self._axis_of, (0, heads.shape[-1] - len(self._axis_of)))
        chosen = mx.take_along_axis(rotated, mx.array(axis_of).reshape(1, 1, 1, -1, 1), axis=-1)
        return chosen[..., 0].swapaxes(0, 2)
