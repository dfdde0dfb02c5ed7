"""The parts of a request that had no effect. The response lists them for the client."""

from collections.abc import Iterable
from dataclasses import dataclass, field

MAX_LOCATIONS_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Ignored:
    """One part of a request that was accepted but had no effect."""

    # A field, a kind of media or tool, or a schema's keyword.
    what: str
    # The location in the request. It is not compared, because a content block is still the same
    # block when a later request sends it at another index.
    location: str = field(default="", compare=False)


def describe_ignored(ignored: Iterable[Ignored]) -> list[str]:
    """Return one line per kind of entry, so that a hundred screenshots do not hide one keyword."""
    locations_by_kind: dict[str, dict[str, None]] = {}
    for entry in ignored:
        locations_by_kind.setdefault(entry.what[:80], {})[entry.location[:160]] = None
    entries = []
    for what, locations in locations_by_kind.items():
        shown = list(filter(None, locations))
        if (more := len(shown) - MAX_LOCATIONS_SHOWN) > 0:
            shown[MAX_LOCATIONS_SHOWN:] = [f"and {more} more"]
        entries.append(f"{what} ({'; '.join(shown)})" if shown else what)
    return entries
