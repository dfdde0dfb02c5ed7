"""Lets other code stand between a model and its layers."""

import functools
from collections.abc import Callable
from typing import Any

# From a layer's number, a function that runs it, and its arguments, to its output.
Hook = Callable[[int, Callable[[], Any], tuple[Any, ...]], Any]


def intercept(layers: list[Any], hook: Hook) -> None:
    """The model keeps its layer objects, whose attributes it reads. A later hook replaces this."""
    for number, layer in enumerate(layers):
        kind = getattr(type(layer), "unhooked", type(layer))
        members = {"unhooked": kind, "__call__": _hooked_call(kind, number, hook)}
        object.__setattr__(layer, "__class__", type(kind.__name__, (kind,), members))


def hidden_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def _hooked_call(kind: Any, number: int, hook: Hook) -> Callable[..., Any]:
    def call(layer: Any, *arguments: Any, **options: Any) -> Any:
        run = functools.partial(kind.__call__, layer, *arguments, **options)
        return hook(number, run, (*arguments, *options.values()))

    return call
