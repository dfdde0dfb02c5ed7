"""Keeps responses in memory, so that a later request can continue one or refer to its items."""

import asyncio
import sys
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from servicer.entrypoints.openai.responses.items import ITEM_BYTES, Item
from servicer.protocol import limits

SWEEP_EVERY_S = 60


@dataclass(slots=True)
class StoredResponse:
    """A response's encoded body, its conversation and the time of its last use."""

    body: bytes
    # The whole conversation, output included, so that it survives the deletion of earlier
    # responses.
    items: tuple[Item, ...]
    used_at: float

    @property
    def nbytes(self) -> int:
        return ITEM_BYTES + len(self.body) + sys.getsizeof(self.items)


class _CallerResponses:
    """One caller's responses, least recently used first.

    An item that is in several responses is stored once, with a reference count.
    """

    def __init__(self) -> None:
        self.responses = OrderedDict[str, StoredResponse]()
        self.items_by_id: dict[str, Item] = {}
        self.nbytes = 0
        self._items: dict[Item, Item] = {}
        self._reference_counts = Counter[int]()

    def put(self, response_id: str, body: bytes, items: Iterable[Item], now: float) -> None:
        stored = StoredResponse(body, tuple(map(self._retain, items)), now)
        self.remove(response_id)
        self.responses[response_id] = stored
        self.nbytes += stored.nbytes

    def remove(self, response_id: str) -> None:
        if stored := self.responses.pop(response_id, None):
            self.nbytes -= stored.nbytes
            for item in stored.items:
                self._release(item)

    def _retain(self, item: Item) -> Item:
        item = self._items.setdefault(item, item)
        self._reference_counts[id(item)] += 1
        if self._reference_counts[id(item)] == 1:
            self.nbytes += item.nbytes
        if item.id:
            self.items_by_id[item.id] = item
        return item

    def _release(self, item: Item) -> None:
        self._reference_counts[id(item)] -= 1
        if not self._reference_counts[id(item)]:
            del self._reference_counts[id(item)], self._items[item]
            self.nbytes -= item.nbytes
            if self.items_by_id.get(item.id) is item:
                del self.items_by_id[item.id]


class ResponseStore:
    """The stored responses, bounded in total size and in age.

    A caller sees only its own responses. Change the store only on the event loop.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._by_caller: dict[str, _CallerResponses] = {}
        self._sweep: asyncio.TimerHandle | None = None

    @property
    def nbytes(self) -> int:
        return sum(owned.nbytes for owned in self._by_caller.values())

    def put(self, caller: str, response_id: str, body: bytes, items: Iterable[Item]) -> None:
        self._by_caller.setdefault(caller, _CallerResponses()).put(
            response_id, body, items, self._clock()
        )
        excess = self.nbytes - limits.STORED_RESPONSES_BYTES
        while excess > 0:
            # Evict from the caller that stores the most, so that it cannot push out a smaller one.
            largest = max(self._by_caller.values(), key=lambda owned: owned.nbytes)
            before = largest.nbytes
            largest.remove(next(iter(largest.responses)))
            excess -= before - largest.nbytes
        if self._sweep is None:
            self._expire()

    def get(self, caller: str, response_id: str) -> StoredResponse | None:
        owned = self._unexpired(caller)
        if stored := owned.responses.get(response_id):
            stored.used_at = self._clock()
            owned.responses.move_to_end(response_id)
        return stored

    def items(self, caller: str, ids: Iterable[str]) -> dict[str, Item]:
        """Those of the caller's items that have one of these ids."""
        known = self._unexpired(caller).items_by_id
        return {id: known[id] for id in ids if id in known}

    def delete(self, caller: str, response_id: str) -> None:
        self._unexpired(caller).remove(response_id)

    def contents(self) -> list[tuple[str, str, StoredResponse]]:
        """Each caller, id and response, with a caller's least recently used first."""
        return [
            (caller, id, stored)
            for caller, owned in self._by_caller.items()
            for id, stored in owned.responses.items()
        ]

    def _expire(self) -> None:
        """Drop expired responses, and schedule the next sweep.

        Without the timer, an idle server would hold its users' text for ever.
        """
        for caller in list(self._by_caller):
            if not self._unexpired(caller).responses:
                del self._by_caller[caller]
        loop = asyncio.get_running_loop()
        self._sweep = loop.call_later(SWEEP_EVERY_S, self._expire) if self._by_caller else None

    def _unexpired(self, caller: str) -> _CallerResponses:
        """The caller's responses, after dropping the expired ones."""
        owned = self._by_caller.get(caller) or _CallerResponses()
        cutoff = self._clock() - limits.STORED_RESPONSE_S
        while (oldest := next(iter(owned.responses), None)) is not None:
            if owned.responses[oldest].used_at > cutoff:
                break
            owned.remove(oldest)
        return owned
