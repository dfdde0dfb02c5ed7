"""Takes the rejected tokens of a verification pass back out of a cache's recurrent states.

Attention layers need nothing: a row's length simply does not count those tokens. A recurrent state
cannot be cut, so it is either replayed from the inputs that its layer recorded, or restored and
computed again by a second pass. The self-test finds out which of these a model allows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np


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
        self._leaves, self._length = leaves, length
        self._earlier = [list(leaf.cache) for leaf in leaves]
        if replays:
            for leaf, entries in zip(leaves, self._earlier, strict=True):
                entries[:] = [RecordingState(a) if a.ndim == 4 else a for a in entries]
                leaf.cache = list(entries)

    def replay(self, kept: list[int]) -> None:
        """Set each state to what it was after so many tokens of each row. This is lazy."""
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

    def rerun(self, kept: list[int], forward: Callable[[int], object]) -> None:
        """Restore the states, and have `forward` run the pass's first so many tokens again."""
        for leaf, entries in zip(self._leaves, self._earlier, strict=True):
            leaf.cache = entries
            if min(kept) < max(kept):
                leaf.prepare(lengths=kept)
        forward(max(kept))
        for leaf in self._leaves:
            leaf.finalize()
