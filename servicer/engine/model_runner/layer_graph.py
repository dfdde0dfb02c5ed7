"""Checks that a model can be split for pipeline parallelism.

That needs a plain chain of layers, which pass on only the hidden state. The check reads the lazy
graph of a forward pass that is never evaluated.
"""

import copy
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from servicer.engine.model_runner import caches
from servicer.engine.model_runner.hooks import hidden_of, intercept

# Some models evaluate a pass of only a few tokens while they build it.
_TOKENS = (1, 17)
_READ = re.compile(r'"(weight|layer)(\d+)" ->')


class NoChainError(Exception):
    """The model is not a plain chain of layers. The message says what else would cross ranks."""


@dataclass(frozen=True, slots=True)
class LayerOutput:
    """The form of a layer's output: a hidden state, and any extras that no other layer reads."""

    # The shape of one token's hidden state.
    shape: tuple[int, ...]
    dtype: mx.Dtype
    # The number of further items in the tuple, or None if the output is not a tuple.
    extras: int | None

    def of(self, hidden: mx.array) -> Any:
        """Wrap a hidden state in the form that the layer returns."""
        return hidden if self.extras is None else (hidden, *[None] * self.extras)


@dataclass(frozen=True, slots=True)
class LayerGraph:
    """What a trace found out about a model's layers."""

    outputs: list[LayerOutput]
    # For each entry of the model's cache, the number of the layer that uses it.
    owners: list[int]


def arrays_of(module: Any) -> list[mx.array]:
    flat: Any = tree_flatten(module.parameters())
    return [array for _, array in flat]


def trace(model: Any) -> LayerGraph:
    """Trace a forward pass, or raise NoChainError.

    Each layer's output is replaced by a marker array, so that the graph shows which layers' outputs
    each later layer reads.
    """
    layers = list(model.layers)
    cache = make_prompt_cache(model)
    within = {id(array) for layer in layers for array in arrays_of(layer)}
    outside = [array for array in arrays_of(model) if id(array) not in within]
    named = {f"weight{number}": array for number, array in enumerate(outside)}
    outputs: list[LayerOutput] = []
    argument_ids: list[set[int]] = []

    def record(number: int, run: Callable[[], Any], arguments: tuple[Any, ...]) -> Any:
        if number != len(outputs) or not isinstance(arguments[0], mx.array):
            raise NoChainError("its layers do not run one after another")
        output = run()
        hidden = hidden_of(output)
        if not isinstance(hidden, mx.array) or hidden.shape[:2] != _TOKENS:
            raise NoChainError("its layers hand on more than one state for each token")
        weights, markers = _dependencies(hidden + 0, named)  # a layer may return its input
        if number and (weights or markers != {number - 1}):
            source = "the embeddings" if weights else "a layer before the last"
            raise NoChainError(f"layer {number} reads from {source}")
        extras = output[1:] if isinstance(output, tuple) else None
        outputs.append(
            LayerOutput(hidden.shape[2:], hidden.dtype, None if extras is None else len(extras))
        )
        # A CacheList of either library has its leaves as `caches`.
        given = (leaf for own in arguments for leaf in getattr(own, "caches", [own]))
        argument_ids.append(set(map(id, given)))
        marker = mx.zeros_like(hidden)
        # A second handle on the same node, because the model may write to the array in place.
        named[f"layer{number}"] = copy.copy(marker)
        return marker if extras is None else (marker, *extras)

    intercept(layers, record)
    logits = model(mx.zeros(_TOKENS, mx.int32), cache=cache)
    if _dependencies(logits, named)[1] != {len(layers) - 1}:
        raise NoChainError("its output does not come from its last layer alone")
    owners = []
    for entry in cache:
        leaf_ids = set(map(id, caches.leaves([entry])))
        users = [number for number, arguments in enumerate(argument_ids) if leaf_ids & arguments]
        if len(users) != 1:
            raise NoChainError("it has a cache that does not belong to one layer")
        owners += users
    return LayerGraph(outputs, owners)


def _dependencies(array: mx.array, named: dict[str, mx.array]) -> tuple[bool, set[int]]:
    """Return whether the array depends on a weight outside the layers, and on which layers."""
    graph = io.StringIO()
    mx.export_to_dot(graph, array, **named)
    found = _READ.findall(graph.getvalue())
    markers = {int(number) for kind, number in found if kind == "layer"}
    return any(kind == "weight" for kind, _ in found), markers
