"""Finds whether a model is a plain chain of layers, from the graph of a pass that never runs."""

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

_TOKENS = (1, 3)
_READ = re.compile(r'"(weight|layer)(\d+)" ->')


class NoChainError(Exception):
    """The message says what would have to cross a cut besides the hidden state."""


@dataclass(frozen=True, slots=True)
class LayerOutput:
    """What a layer returns: a hidden state, and perhaps more that no other layer reads."""

    # Of one token.
    shape: tuple[int, ...]
    dtype: mx.Dtype
    # None if it is no tuple.
    extras: int | None

    def of(self, hidden: mx.array) -> Any:
        return hidden if self.extras is None else (hidden, *[None] * self.extras)


@dataclass(frozen=True, slots=True)
class LayerGraph:
    outputs: list[LayerOutput]
    # For each entry of the model's cache, the layer that it is for.
    owners: list[int]


def arrays_of(module: Any) -> list[mx.array]:
    flat: Any = tree_flatten(module.parameters())
    return [array for _, array in flat]


def trace(model: Any) -> LayerGraph:
    """Each layer's output is replaced by a mark, so the graph shows which marks the rest reads."""
    layers, cache = list(model.layers), make_prompt_cache(model)
    within = {id(array) for layer in layers for array in arrays_of(layer)}
    outside = [array for array in arrays_of(model) if id(array) not in within]
    named = {f"weight{number}": array for number, array in enumerate(outside)}
    outputs: list[LayerOutput] = []
    given: list[set[int]] = []

    def note(number: int, run: Callable[[], Any], arguments: tuple[Any, ...]) -> Any:
        if number != len(outputs) or not isinstance(arguments[0], mx.array):
            raise NoChainError("its layers do not run one after another")
        hidden = hidden_of(output := run())
        if not isinstance(hidden, mx.array) or hidden.shape[:2] != _TOKENS:
            raise NoChainError("its layers hand on more than one state for each token")
        weights, marks = _read_by(hidden, named)
        if number and (weights or marks != {number - 1}):
            source = "the embeddings" if weights else "a layer before the last"
            raise NoChainError(f"layer {number} reads from {source}")
        extras = output[1:] if isinstance(output, tuple) else None
        outputs.append(
            LayerOutput(hidden.shape[2:], hidden.dtype, None if extras is None else len(extras))
        )
        given.append(set(map(id, caches.leaves(arguments))))
        mark = named[f"layer{number}"] = mx.zeros_like(hidden)
        # The model may write to what it is given.
        return mark + 0 if extras is None else (mark + 0, *extras)

    intercept(layers, note)
    logits = model(mx.zeros(_TOKENS, mx.int32), cache=cache)
    if _read_by(logits, named)[1] != {len(layers) - 1}:
        raise NoChainError("its output does not come from its last layer alone")
    owners = []
    for entry in cache:
        own = set(map(id, caches.leaves([entry])))
        users = [number for number, arguments in enumerate(given) if own & arguments]
        if len(users) != 1:
            raise NoChainError("it has a cache that does not belong to one layer")
        owners += users
    return LayerGraph(outputs, owners)


def _read_by(array: mx.array, named: dict[str, mx.array]) -> tuple[bool, set[int]]:
    """Whether it is computed from a weight outside the layers, and from which layers' marks."""
    mx.export_to_dot(graph := io.StringIO(), array, **named)
    found = _READ.findall(graph.getvalue())
    marks = {int(number) for kind, number in found if kind == "layer"}
    return any(kind == "weight" for kind, _ in found), marks
