"""Keeps responses in memory, so that a later request can go on from one or name its items."""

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
    body: bytes
    # The whole conversation, output included, so that it outlives the responses before it.
    items: tuple[Item, ...]
    used_at: float

    @property
    def nbytes(self) -> int:
        return ITEM_BYTES + len(self.body) + sys.getsizeof(self.items)


class _Shelf:
    """One caller's responses, least recently used first. An item in several is held once."""

    def __init__(self) -> None:
        self.responses = OrderedDict[str, StoredResponse]()
        self.items_by_id: dict[str, Item] = {}
        self.nbytes = 0
        self._items: dict[Item, Item] = {}
        self._holders = Counter[int]()

    def put(self, response_id: str, body: bytes, items: Iterable[Item], now: float) -> None:
        stored = StoredResponse(body, tuple(map(self._hold, items)), now)
        self.remove(response_id)
        self.responses[response_id] = stored
        self.nbytes += stored.nbytes

    def remove(self, response_id: str) -> None:
        if stored := self.responses.pop(response_id, None):
            self.nbytes -= stored.nbytes
            for item in stored.items:
                self._release(item)

    def _hold(self, item: Item) -> Item:
        item = self._items.setdefault(item, item)
        self._holders[id(item)] += 1
        if self._holders[id(item)] == 1:
            self.nbytes += item.nbytes
        if item.id:
            self.items_by_id[item.id] = item
        return item

    def _release(self, item: Item) -> None:
        self._holders[id(item)] -= 1
        if not self._holders[id(item)]:
            del self._holders[id(item)], self._items[item]
            self.nbytes -= item.nbytes
            if self.items_by_id.get(item.id) is item:
                del self.items_by_id[item.id]


class ResponseStore:
    """A caller sees only its own responses. It is changed on the event loop only."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._shelves: dict[str, _Shelf] = {}
        self._sweep: asyncio.TimerHandle | None = None

    @property
    def nbytes(self) -> int:
        return sum(shelf.nbytes for shelf in self._shelves.values())

    def put(self, caller: str, response_id: str, body: bytes, items: Iterable[Item]) -> None:
        self._shelves.setdefault(caller, _Shelf()).put(response_id, body, items, self._clock())
        excess = self.nbytes - limits.STORED_RESPONSES_BYTES
        while excess > 0:
            # So that no caller can push out another who holds less.
            largest = max(self._shelves.values(), key=lambda shelf: shelf.nbytes)
            before = largest.nbytes
            largest.remove(next(iter(largest.responses)))
            excess -= before - largest.nbytes
        if self._sweep is None:
            self._expire()

    def get(self, caller: str, response_id: str) -> StoredResponse | None:
        shelf = self._shelf(caller)
        if stored := shelf.responses.get(response_id):
            stored.used_at = self._clock()
            shelf.responses.move_to_end(response_id)
        return stored

    def item_finder(self, caller: str) -> Callable[[str], Item | None]:
        """A look-up by id, which any thread may use."""
        return self._shelf(caller).items_by_id.get

    def delete(self, caller: str, response_id: str) -> None:
        self._shelf(caller).remove(response_id)

    def _expire(self) -> None:
        """An idle server would otherwise hold its users' text for ever."""
        self._shelves = {c: shelf for c in self._shelves if (shelf := self._shelf(c)).responses}
        loop = asyncio.get_running_loop()
        self._sweep = loop.call_later(SWEEP_EVERY_S, self._expire) if self._shelves else None

    def _shelf(self, caller: str) -> _Shelf:
        shelf = self._shelves.get(caller) or _Shelf()
        since = self._clock() - limits.STORED_RESPONSE_S
        while (oldest := next(iter(shelf.responses), None)) is not None:
            if shelf.responses[oldest].used_at > since:
                break
            shelf.remove(oldest)
        return shelf
