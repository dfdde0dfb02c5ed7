"""Finds strings in text that arrives in pieces."""

import bisect
import re
from collections.abc import Iterable


class Scanner:
    """Holds back only what could begin a needle. How the text is split changes nothing."""

    def __init__(self, needles: Iterable[str]) -> None:
        self._needles = sorted(set(needles))
        initials = "".join(sorted({re.escape(needle[0]) for needle in self._needles}))
        self._initial = re.compile(f"[{initials}]" if initials else "(?!)")
        self._held = ""

    def feed(self, piece: str) -> tuple[str, str | None, str]:
        """Return the text that is clear, the needle that follows it if any, and what is left.

        The needle that ends first wins, and of those that end together the longest.
        """
        text, self._held = self._held + piece, ""
        if not self._initial.search(text):
            return text, None, ""
        found = [(at + len(n), at, n) for n in self._needles if (at := text.find(n)) >= 0]
        if found:
            end, start, needle = min(found)
            return text[:start], needle, text[end:]
        for initial in self._initial.finditer(text):
            if self._begins_needle(tail := text[initial.start() :]):
                self._held = tail
                return text[: initial.start()], None, ""
        return text, None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_needle(self, text: str) -> bool:
        place = bisect.bisect_left(self._needles, text)
        return place < len(self._needles) and self._needles[place].startswith(text)
