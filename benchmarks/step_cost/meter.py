"""Counts the kernel launches, the stalls and the Python time of each forward pass.

Launches are a lower bound, read from MLX's graph: a view needs none, a concatenation one for each
input, and a long sort several. What is one fused kernel on Metal is made one primitive here, which
changes the numbers that a model computes. A stall is a read that needs the newest queued work, and
so leaves a GPU idle.
"""

import contextlib
import io
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_lm.models import gated_delta

from servicer.engine.model_runner.caches import arrays_of
from servicer.engine.model_runner.patches import install_patches

VIEWS = {"AsStrided", "Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze"}
VIEWS |= {"StopGradient", "Transpose", "Unflatten", "View"}
SORTS = ("sort", "argsort", "partition", "argpartition", "topk")
# Metal sorts this many values in one kernel. It merges longer rows in rounds of two kernels.
SORTED_AT_ONCE = 2048
# MLX's pool of freed buffers. If it overflowed, the system's unmapping would count as Python time.
POOL_BYTES = 8 << 30


@dataclass
class Pass:
    """All that happens from the start of one forward pass to the start of the next."""

    rows: int = 0
    tokens: int = 0
    launches: int = 0
    stalls: int = 0
    python_s: float = 0.0


class Meter:
    """Measures what one thread does with MLX. It runs queued work only when more is queued."""

    def __init__(self) -> None:
        self.passes = [Pass()]
        self._queued: list[mx.array] = []
        self._evaluate = mx.eval
        self._resumed_at = time.thread_time()

    @contextlib.contextmanager
    def installed(self, model_class: type) -> Iterator[None]:
        """Measure the passes of that class's models."""
        install_patches()
        forward = model_class.__call__

        def begin_pass(model: Any, inputs: mx.array, *arguments: Any, **options: Any) -> Any:
            with self._paused():
                self.passes.append(Pass(len(inputs), inputs.size))
            return forward(model, inputs, *arguments, **options)

        replaced = [
            (model_class, "__call__", begin_pass),
            (mx, "async_eval", self._queue),
            (mx, "eval", self._read),
            (np, "array", self._reading(np.array)),
            *(
                (mx.array, name, self._reading(getattr(mx.array, name)))
                for name in ("item", "tolist")
            ),
            *((mx, name, self._sorting(getattr(mx, name))) for name in SORTS),
            (mx.fast, "rms_norm", lambda x, *_, **__: mx.tanh(x)),
            (mx.fast, "rope", lambda x, *_, offset, **__: _after(x, offset)),
            (mx.fast.scaled_dot_product_attention, "original", _attention),
            (gated_delta.gated_delta_ops, "original", _delta_rule),
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(mx.set_cache_limit, mx.set_cache_limit(POOL_BYTES))
            for owner, name, new in replaced:
                stack.enter_context(mock.patch.object(owner, name, new))
            yield
            self._submit([])

    def _queue(self, *trees: Any) -> None:
        with self._paused():
            self._submit(arrays_of(trees))

    def _read(self, *trees: Any) -> None:
        with self._paused():
            if _nodes(arrays := arrays_of(trees)):
                self.passes[-1].stalls += 1
                self._submit(arrays)
                self._submit([])

    def _reading(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def read(value: Any, *arguments: Any, **options: Any) -> Any:
            if isinstance(value, mx.array):
                self._read(value)
            return function(value, *arguments, **options)

        return read

    def _sorting(self, function: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def sort(values: mx.array, *arguments: Any, **options: Any) -> mx.array:
            if (rounds := math.ceil(math.log2(values.shape[-1] / SORTED_AT_ONCE))) > 0:
                self.passes[-1].launches += 1 + 2 * rounds
            return function(values, *arguments, **options)

        return sort

    def _submit(self, arrays: list[mx.array]) -> None:
        self._evaluate(self._queued)
        self._queued = arrays
        for name, inputs in _nodes(arrays):
            self.passes[-1].launches += inputs if name == "Concatenate" else name not in VIEWS

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self.passes[-1].python_s += time.thread_time() - self._resumed_at
        yield
        self._resumed_at = time.thread_time()


def _nodes(arrays: list[mx.array]) -> list[tuple[str, int]]:
    """The name and the number of inputs of each primitive that these arrays still need."""
    mx.export_to_dot(text := io.StringIO(), *arrays)
    inputs = Counter(re.findall(r'" -> (\d+)', text.getvalue()))
    return [(n, inputs[node]) for node, n in re.findall(r'(\d+) \[label ="(\w+)', text.getvalue())]


def _after(result: Any, *others: Any) -> Any:
    """One primitive that gives `result`, and needs those of the others that are arrays."""
    return mx.depends(result, [other for other in others if isinstance(other, mx.array)])


def _attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    return _after(q[..., : v.shape[-1]], k, v, *options.values())


def _delta_rule(*inputs: Any) -> tuple[mx.array, mx.array]:
    _, _, values, _, _, state, _ = inputs
    output, later = _after([values, state], *inputs)
    return output, later
