"""What a request held that had no effect. Its reply names all of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

PLACES_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Ignored:
    # A field, a kind of media or tool, or a schema's keyword.
    what: str
    # A block is the same block when a later request sends it at another place.
    place: str = field(default="", compare=False)


def describe_ignored(ignored: Iterable[Ignored]) -> list[str]:
    """An entry for each kind, so that a hundred screenshots do not hide one keyword."""
    places: dict[str, dict[str, None]] = {}
    for entry in ignored:
        places.setdefault(entry.what[:80], {})[entry.place[:160]] = None
    entries = []
    for what, all_places in places.items():
        shown = list(filter(None, all_places))
        if (more := len(shown) - PLACES_SHOWN) > 0:
            shown[PLACES_SHOWN:] = [f"and {more} more"]
        entries.append(f"{what} ({'; '.join(shown)})" if shown else what)
    return entries
