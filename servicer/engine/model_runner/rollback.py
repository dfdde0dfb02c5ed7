"""Takes the rejected tokens of a verification pass back out of a cache's recurrent states.

Attention layers need nothing: a row's length simply does not count those tokens. A recurrent state
cannot be cut, so it is either replayed from the inputs that its layer recorded, or restored and
computed again by a second pass. mlx-vlm's caches have their own way to do the first. The self-test
finds out which of these a model allows.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from servicer.engine.model_runner.caches import is_opaque

# mlx-vlm takes a different number of tokens from each row of a cache that has one of these.
_ROLLS_BACK_ROWS = ("keys", "trim_right", "start_speculation")


@dataclass(slots=True)
class RecordingState:
    """Stands in for the state of a gated delta rule, which `patches.py` has record its inputs."""

    state: mx.array
    # The state after those tokens that a mask allows.
    replay: Callable[[mx.array], mx.array] | None = None

    def run(self, rule: Callable[..., Any], inputs: tuple[mx.array, ...], mask: Any) -> Any:
        state = self.state
        self.replay = lambda kept: rule(*inputs, state, kept)[1]
        return rule(*inputs, state, mask)


class StateRecorder:
    """The stacked leaves of a cache during one verification pass of `length` tokens a row."""

    def __init__(self, leaves: list[Any], length: int, *, replays: bool) -> None:
        # A forward hook adds the input of each convolution, which is its state and the new tokens.
        self.convolution_inputs: list[mx.array] = []
        self._length, self._replays = length, replays
        self._leaves = [leaf for leaf in leaves if not is_opaque(leaf)]
        self._opaque = list(filter(is_opaque, leaves))
        self._earlier = [list(leaf.cache) for leaf in self._leaves]
        self._transaction: Any = None
        self._copies = [] if replays else copy.deepcopy(self._opaque)
        if replays:
            for leaf, entries in zip(self._leaves, self._earlier, strict=True):
                entries[:] = [RecordingState(a) if a.ndim == 4 else a for a in entries]
                leaf.cache = list(entries)
        if replays and self._opaque:
            from mlx_vlm.speculative.cache_state import start_speculative_cache

            self._transaction = start_speculative_cache(self._opaque, length)

    def keep(self, kept: list[int], forward: Callable[[int], object]) -> None:
        """Set each state to what it was after so many tokens of each row. This is lazy.

        `forward` runs the pass's first so many tokens again.
        """
        if self._transaction:
            self._transaction.commit(kept)
            # It passes over the shorter rows of a batch cache that wraps another, such as Qwen4's.
            for leaf in self._opaque if min(kept) < max(kept) else ():
                if not any(hasattr(leaf, name) for name in _ROLLS_BACK_ROWS):
                    leaf.prepare(right_padding=[max(kept) - count for count in kept])
                    leaf.finalize()
        if min(kept) < self._length and self._replays:
            self._replay(kept)
        elif min(kept) < self._length:
            self._rerun(kept, forward)

    def _replay(self, kept: list[int]) -> None:
        counts = np.array(kept, np.int32)[:, None]
        mask = mx.array([[n < count for n in range(self._length)] for count in kept])
        inputs = iter(self.convolution_inputs)
        for leaf, entries in zip(self._leaves, self._earlier, strict=True):
            for number, entry in enumerate(entries):
                if isinstance(entry, RecordingState):
                    assert entry.replay
                    leaf.cache[number] = entry.replay(mask)
                    continue
                rows, width, channels = entry.shape
                whole = next(inputs)
                assert whole.shape == (rows, width + self._length, channels)
                places = mx.array(counts + np.arange(width, dtype=np.int32))
                leaf.cache[number] = mx.take_along_axis(whole, places[..., None], axis=1)

    def _rerun(self, kept: list[int], forward: Callable[[int], object]) -> None:
        for leaf, entries in zip(self._leaves, self._earlier, strict=True):
            leaf.cache = entries
        for leaf, earlier in zip(self._opaque, self._copies, strict=True):
            leaf.__dict__ = earlier.__dict__
        padded = [*self._leaves, *self._opaque] if min(kept) < max(kept) else []
        for leaf in padded:
            leaf.prepare(lengths=kept, right_padding=[max(kept) - count for count in kept])
        forward(max(kept))
        for leaf in padded:
            leaf.finalize()
