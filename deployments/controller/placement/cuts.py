"""Divides a model's layers among Macs. These are pure functions."""

import bisect
import functools

from servicer.models.footprint import LayerFootprint

Layers = tuple[int, int]
# The search for the most even division tells this many degrees of fullness apart.
FINENESS = 1 << 16


@functools.lru_cache(maxsize=1024)
def cut(
    layer_footprint: LayerFootprint, capacities: tuple[int, ...], count: int | None
) -> tuple[Layers, ...]:
    """The start and end of the layers for the first of these capacities, which are largest first.

    Without a count it takes the fewest that hold the model. It is empty if they do not.
    """
    for macs in _counts(layer_footprint, len(capacities), count):
        if layers := _divide(layer_footprint, capacities[:macs]):
            return layers
    return ()


def missing_bytes(
    layer_footprint: LayerFootprint, capacities: tuple[int, ...], count: int | None
) -> int | None:
    """A lower bound on the bytes that are missing, or None with too few Macs or layers."""
    counts = _counts(layer_footprint, len(capacities), count)
    return min(
        (layer_footprint.minimum(macs) - sum(capacities[:macs]) for macs in counts), default=None
    )


def _counts(layer_footprint: LayerFootprint, macs: int, count: int | None) -> list[int]:
    return [n for n in range(2, min(macs, layer_footprint.layer_count) + 1) if count in (None, n)]


def _divide(layer_footprint: LayerFootprint, capacities: tuple[int, ...]) -> tuple[Layers, ...]:
    """The cut that fills the same share of each Mac, so that their KV caches run out together."""

    def fill(degree: int) -> tuple[Layers, ...]:
        layers, start = [], 0
        for number, capacity in enumerate(capacities):
            fixed = layer_footprint.fixed_bytes(is_first=not number)
            limit = fixed + (capacity - fixed) * degree // FINENESS
            # Each gets a layer, and leaves one for each that follows.
            ends = range(start + 1, layer_footprint.layer_count - len(capacities) + number + 2)
            sizes = functools.partial(_least, layer_footprint, start)
            end = ends[max(0, bisect.bisect_right(ends, limit, key=sizes) - 1)]
            layers.append((start, end))
            start = end
        return tuple(layers) if start == layer_footprint.layer_count else ()

    layers = fill(bisect.bisect_left(range(FINENESS), True, key=lambda degree: bool(fill(degree))))
    fits = all(
        _least(layer_footprint, *own) <= capacity
        for own, capacity in zip(layers, capacities, strict=False)
    )
    return layers if fits else ()


def _least(layer_footprint: LayerFootprint, start: int, end: int) -> int:
    return layer_footprint.part(start, end).minimum
