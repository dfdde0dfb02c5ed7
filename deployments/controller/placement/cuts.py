"""Divides a model's layers among Macs. These are pure functions."""

import bisect
import functools

from servicer.models.footprint import LayerFootprint

Layers = tuple[int, int]
# The search for the most even division tells this many degrees of fullness apart.
FINENESS = 1 << 16


@functools.lru_cache(maxsize=1024)
def cut(division: LayerFootprint, rooms: tuple[int, ...], count: int | None) -> tuple[Layers, ...]:
    """The start and end of the layers for the first of these rooms, which are largest first.

    Without a count it takes the fewest that hold the model. It is empty if they do not.
    """
    for macs in _counts(division, len(rooms), count):
        if layers := _divide(division, rooms[:macs]):
            return layers
    return ()


def missing_bytes(
    division: LayerFootprint, rooms: tuple[int, ...], count: int | None
) -> int | None:
    """At the least, since a layer is never split. None if there are too few Macs or layers."""
    counts = _counts(division, len(rooms), count)
    return min((division.least(macs) - sum(rooms[:macs]) for macs in counts), default=None)


def _counts(division: LayerFootprint, macs: int, count: int | None) -> list[int]:
    return [n for n in range(2, min(macs, division.layer_count) + 1) if count in (None, n)]


def _divide(division: LayerFootprint, rooms: tuple[int, ...]) -> tuple[Layers, ...]:
    """Each Mac fills the same share of its room, so that their caches run out together."""

    def fill(degree: int) -> tuple[Layers, ...]:
        layers, start = [], 0
        for number, room in enumerate(rooms):
            fixed = division.fixed_bytes(is_first=not number)
            limit = fixed + (room - fixed) * degree // FINENESS
            # Each gets a layer, and leaves one for each that follows.
            ends = range(start + 1, division.layer_count - len(rooms) + number + 2)
            sizes = functools.partial(_least, division, start)
            end = ends[max(0, bisect.bisect_right(ends, limit, key=sizes) - 1)]
            layers.append((start, end))
            start = end
        return tuple(layers) if start == division.layer_count else ()

    layers = fill(bisect.bisect_left(range(FINENESS), True, key=lambda degree: bool(fill(degree))))
    fits = all(_least(division, *own) <= room for own, room in zip(layers, rooms, strict=False))
    return layers if fits else ()


def _least(division: LayerFootprint, start: int, end: int) -> int:
    return division.part(start, end).least
