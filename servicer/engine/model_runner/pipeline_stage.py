"""A model of which only some layers are here.

The model's own code runs on every shard, so its masks and positions are as ever. A layer that is
elsewhere passes its input on, and the one before this shard's first gives what has arrived. MLX is
lazy, so nothing else that is foreign is ever computed.
"""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache

from servicer.engine.model_runner import caches, hooks, layer_graph
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.layer_graph import NoChainError

# From the output of the first shard's layers to that of the model's last layer.
Onward = Callable[[mx.array], mx.array]


class _HandedOn(Exception):
    """Leaves the model's code once this shard's layers have run."""


class PipelineStage:
    """To the executor it is a model, whose cache has only the layers that are here."""

    def __init__(self, model: Any, layers: range, count: int) -> None:
        """The model's weights are still unread. Those of other shards are dropped."""
        every = list(getattr(model, "layers", ()))
        if len(every) != count:
            raise NoChainError(f"its files have {count} layers, and mlx-lm makes {len(every)}")
        found = layer_graph.trace(model)
        # What a call does. Until the shard has joined its group, it runs by itself.
        self.run: Callable[[mx.array, Cache], mx.array] = self._alone
        self._model, self._layers, self._outputs = model, layers, found.outputs
        self._is_own = [owner in layers for owner in found.owners]
        self._weights = _keep_own(model, every, layers)
        self._whole = make_prompt_cache(model)
        self._stand_ins = _stand_ins(self._whole, self._is_own)
        self._before = (layers.start - 1) % count
        self._arrived: Any = None
        self._leaving: Any = None
        self._onward: Any = None
        hooks.intercept(every, self._on_layer)

    def __call__(self, inputs: mx.array, cache: Cache) -> mx.array:
        return self.run(inputs, cache)

    def parameters(self) -> list[mx.array]:
        return self._weights

    def make_cache(self) -> Cache:
        pairs = zip(make_prompt_cache(self._model), self._is_own, strict=True)
        return [entry for entry, is_own in pairs if is_own]

    def lead(self, inputs: mx.array, cache: Cache, onward: Onward) -> mx.array:
        """For the first shard, from the tokens to the logits."""
        self._onward = onward
        return self._through(inputs, cache)

    def follow(self, inputs: mx.array, cache: Cache, hidden: mx.array) -> mx.array:
        """For another, from the hidden state before its layers to that after them."""
        self._arrived = hidden
        return self._through(inputs, cache)

    def check(self, tokens: mx.array) -> None:
        """Run the layers by themselves, to show that they need nothing else that is elsewhere."""
        which = f"layers {self._layers[0]} to {self._layers[-1]}"
        pairs = zip(caches.leaves(self._whole), self._stand_ins, strict=True)
        blanks = [leaf for leaf, own in pairs if own is None and hasattr(leaf, "offset")]
        outputs = []
        for position in (tokens.size, 0) if blanks else (0,):
            self._alone(tokens, cache := self.make_cache())
            for leaf in blanks:
                leaf.offset = position
            outputs.append(self._alone(tokens, cache))
            for leaf in blanks:
                leaf.offset = 0
        if mx.isnan(outputs[0]).any():
            raise NoChainError(f"{which} use weights that another Mac would hold")
        if not mx.array_equal(outputs[0], outputs[-1]):
            raise NoChainError(f"{which} take their position from a layer on another Mac")

    def _alone(self, inputs: mx.array, cache: Cache) -> mx.array:
        """For the trial. Each token brings a state of its own, made up from its id."""
        form = self._outputs[self._before]
        if not self._layers.start:
            return self.lead(inputs, cache, lambda hidden: hidden.astype(form.dtype))
        waves = mx.sin((inputs[..., None] + 0.5) * mx.arange(math.prod(form.shape)))
        hidden = waves.reshape(*inputs.shape, *form.shape).astype(form.dtype)
        return self.follow(inputs, cache, hidden).flatten(2)

    def _through(self, inputs: mx.array, cache: Cache) -> mx.array:
        own = list(caches.leaves(cache))
        pairs = zip(caches.leaves(self._whole), self._stand_ins, strict=True)
        whole = caches.with_leaves(self._whole, (b if n is None else own[n] for b, n in pairs))
        try:
            logits: mx.array = self._model(inputs, cache=whole)
        except _HandedOn:
            logits = self._leaving
        finally:
            self._arrived = self._leaving = self._onward = None
        return logits

    def _on_layer(self, number: int, run: Callable[[], Any], arguments: tuple[Any, ...]) -> Any:
        if number in self._layers:
            self._leaving = hooks.hidden_of(output := run())
            if self._layers.start and number == self._layers[-1]:
                raise _HandedOn
            return output
        hidden = arguments[0]
        if number == self._before:
            hidden = self._arrived if self._layers.start else self._onward(self._leaving)
        return self._outputs[number].of(hidden)


def _keep_own(model: Any, every: list[Any], layers: range) -> list[mx.array]:
    """Each other weight becomes NaN, so that a use of it cannot go unnoticed."""
    own = {id(array) for number in layers for array in layer_graph.arrays_of(every[number])}
    within = {id(array) for layer in every for array in layer_graph.arrays_of(layer)}
    kept = []

    def choose(array: mx.array) -> mx.array:
        if id(array) in own or (layers.start == 0 and id(array) not in within):
            kept.append(array)
            return array
        value = math.nan if mx.issubdtype(array.dtype, mx.floating) else 0
        return mx.broadcast_to(mx.array(value, array.dtype), array.shape)

    model.update(tree_map(choose, model.parameters()))
    return kept


def _stand_ins(whole: Cache, is_own: list[bool]) -> list[int | None]:
    """For each leaf of the whole cache, the number of the leaf here that takes its place.

    A model asks one layer's cache for the mask and the position of all layers of that kind. A leaf
    here of the same kind has the same answers. If there is none, no layer here needs that mask.
    """
    pairs = zip(whole, is_own, strict=True)
    flagged = [(leaf, own) for entry, own in pairs for leaf in caches.leaves([entry])]
    here = [leaf for leaf, own in flagged if own]

    def likeness(leaf: Any, other: Any) -> tuple[bool, ...]:
        same_window = getattr(leaf, "max_size", None) == getattr(other, "max_size", None)
        return leaf is other, type(leaf) is type(other), same_window

    def stand_in(leaf: Any) -> int | None:
        attends = hasattr(leaf, "offset")
        able = [n for n, other in enumerate(here) if hasattr(other, "offset") == attends]
        return max(able, key=lambda n: likeness(leaf, here[n]), default=None)

    return [stand_in(leaf) for leaf, _ in flagged]
