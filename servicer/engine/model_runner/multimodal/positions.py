"""M-RoPE: positions that differ from a token's index in its cache, in and after Qwen's images.

mlx-lm's attention calls its `rope` module with the cache's offset. A wrapper of that module applies
the ForwardContext's positions: a shift for each row, or three positions for each token. The caches
are not involved.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from servicer.engine.model_runner.forward_context import ContextSlot, MlxModel


def install(model: MlxModel, sections: Sequence[int], *, mrope_interleaved: bool) -> None:
    """Wrap the model's `rope` modules. `sections` has the number of frequencies for each axis."""
    axis_of = np.repeat(range(3), sections)
    if mrope_interleaved:
        numbers = np.arange(len(axis_of))
        axis_of = np.where(numbers // 3 < np.take(sections, numbers % 3), numbers % 3, 0)
    for module in model.module.modules():
        if (rope := module.pop("rope", None)) is not None:
            module.rope = _MultimodalRope(rope, np.tile(axis_of, 2), model.slot)


class _MultimodalRope:
    def __init__(self, rope: Any, axis_of: Any, slot: ContextSlot) -> None:
        self._rope = rope
        self._axis_of = axis_of
        self._slot = slot

    def __call__(self, heads: mx.array, offset: Any = 0) -> Any:
        context = self._slot.get()
        axes = context.mrope_positions
        if axes is None:
            shifts = context.batch_shifts
            return self._rope(heads, offset=offset if shifts is None else offset + shifts)
        # With the tokens on the batch axis, the model's own module can rotate each by any position.
        rotated = mx.stack(
            [self._rope(heads.swapaxes(0, 2), offset=axis) for axis in axes], axis=-1
        )
        axis_of = np.pad(self._axis_of, (0, heads.shape[-1] - len(self._axis_of)))
        chosen = mx.take_along_axis(rotated, mx.array(axis_of).reshape(1, 1, 1, -1, 1), axis=-1)
        return chosen[..., 0].swapaxes(0, 2)
