"""Forward hooks on the layers of a loaded model."""

import functools
from collections.abc import Callable
from typing import Any

# Takes a layer's number, a function that runs the layer, and its arguments. Returns its output.
Hook = Callable[[int, Callable[[], Any], tuple[Any, ...]], Any]


def intercept(layers: list[Any], hook: Hook) -> None:
    """Send each call of these layers through `hook`, which replaces any earlier hook.

    Each layer's class is swapped, because the model reads attributes of its layer objects.
    """
    for number, layer in enumerate(layers):
        kind = getattr(type(layer), "unhooked", type(layer))
        members = {"unhooked": kind, "__call__": _hooked_call(kind, number, hook)}
        object.__setattr__(layer, "__class__", type(kind.__name__, (kind,), members))


def map_input(layer: Any, method: str, transform: Callable[[Any], Any]) -> None:
    """Send the one argument of a layer's method through `transform`."""
    original = getattr(type(layer), method)
    override(layer, method, lambda self, argument: original(self, transform(argument)))


def map_options(layer: Any, transform: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Send the keyword arguments of a layer's call through `transform`."""
    original = type(layer).__call__
    override(layer, "__call__", lambda self, *own, **more: original(self, *own, **transform(more)))


def watch_output(layer: Any, watch: Callable[[Any], None]) -> None:
    """Show `watch` each output of a layer."""
    original = type(layer).__call__

    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        watch(output := original(self, *arguments, **options))
        return output

    override(layer, "__call__", call)


def override(layer: Any, method: str, function: Callable[..., Any]) -> None:
    """Replace a method of this one layer."""
    kind = type(layer)
    object.__setattr__(layer, "__class__", type(kind.__name__, (kind,), {method: function}))


def hidden_of(output: Any) -> Any:
    """Return the hidden state of a layer's output, which may be a tuple."""
    return output[0] if isinstance(output, tuple) else output


def _hooked_call(kind: Any, number: int, hook: Hook) -> Callable[..., Any]:
    def call(layer: Any, *arguments: Any, **options: Any) -> Any:
        run = functools.partial(kind.__call__, layer, *arguments, **options)
        return hook(number, run, (*arguments, *options.values()))

    return call
