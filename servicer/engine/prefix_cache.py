"""Remembers the model's state after token sequences, least recently used first out."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

State = TypeVar("State")
Tokens = NDArray[np.int32]

# A look-up reads every entry.
MAX_ENTRIES = 512


def common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    position = int(differs.argmax()) if length else 0
    return position if length and differs[position] else length


@dataclass(frozen=True, slots=True, eq=False)
class Entry(Generic[State]):
    tokens: Tokens
    state: State
    nbytes: int


class PrefixCache(Generic[State]):
    """A state that can be rewound serves any prefix of its tokens. Others serve only the whole."""

    def __init__(self, *, rewindable: bool) -> None:
        self.rewindable = rewindable
        self.nbytes = 0
        self._entries: list[Entry[State]] = []  # oldest first

    def usable_tokens(self, stored: Tokens, wanted: Tokens) -> int:
        shared = common_prefix(stored, wanted)
        return shared if self.rewindable or shared == len(stored) else 0

    def peek(self, tokens: Tokens) -> int:
        """How many of `tokens` a look-up would serve."""
        return self._best(tokens)[1]

    def branch_point(self, tokens: Tokens) -> int:
        """How far `tokens` agree with any entry, whether or not that entry can serve them."""
        return max((common_prefix(entry.tokens, tokens) for entry in self._entries), default=0)

    def look_up(self, tokens: Tokens) -> tuple[State | None, int]:
        entry, length = self._best(tokens)
        if entry is None:
            return None, 0
        self._entries.remove(entry)
        self._entries.append(entry)
        return entry.state, length

    def store(self, entry: Entry[State], *, limit_bytes: int) -> None:
        if entry.nbytes > limit_bytes:
            return
        for old in list(self._entries):
            if self.usable_tokens(entry.tokens, old.tokens) == len(old.tokens):
                self._remove(old)
        self.shrink(limit_bytes - entry.nbytes)
        if len(self._entries) == MAX_ENTRIES:
            self._remove(self._entries[0])
        self._entries.append(entry)
        self.nbytes += entry.nbytes

    def shrink(self, limit_bytes: int) -> int:
        """Evict down to the limit, and return the bytes freed."""
        before = self.nbytes
        while self._entries and self.nbytes > limit_bytes:
            self._remove(self._entries[0])
        return before - self.nbytes

    def _best(self, tokens: Tokens) -> tuple[Entry[State] | None, int]:
        best, longest = None, 0
        # The newest wins a tie, so that a shared opening keeps no stale entry alive.
        for entry in reversed(self._entries):
            if (length := self.usable_tokens(entry.tokens, tokens)) > longest:
                best, longest = entry, length
        return best, longest

    def _remove(self, entry: Entry[State]) -> None:
        self._entries.remove(entry)
        self.nbytes -= entry.nbytes
