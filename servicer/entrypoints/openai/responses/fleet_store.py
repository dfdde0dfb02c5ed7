"""The stored responses of all ingresses. Each keeps its own, and a miss asks the others."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from servicer.entrypoints.openai.responses.items import Item, read_item
from servicer.entrypoints.openai.responses.store import ResponseStore, StoredResponse
from servicer.serving.peers import PeerLink, Peers, Question


@dataclass(frozen=True)
class FindResponse(Question[StoredResponse]):
    """Asks for one of a caller's responses."""

    caller: str
    response_id: str


@dataclass(frozen=True)
class FindItems(Question[dict[str, Item]]):
    """Asks for those of a caller's items that have one of these ids."""

    caller: str
    ids: Collection[str]


@dataclass(frozen=True)
class DeleteResponse(Question[None]):
    """Deletes one of a caller's responses."""

    caller: str
    response_id: str


@dataclass(frozen=True)
class AdoptResponse(Question[bool]):
    """Gives a response to the ingress that succeeds this one, which may be of a later release."""

    caller: str
    response_id: str
    body: bytes
    # Each item as its client sent it, in JSON.
    originals: tuple[bytes, ...]


class FleetResponseStore:
    """Stores a response at this ingress, and finds or deletes it at any."""

    def __init__(self, peers: Peers) -> None:
        own = self._own = ResponseStore()
        self._peers = peers
        peers.answer_with(FindResponse, lambda q: own.get(q.caller, q.response_id))
        peers.answer_with(FindItems, lambda q: own.items(q.caller, q.ids))
        peers.answer_with(DeleteResponse, lambda q: own.delete(q.caller, q.response_id))
        peers.answer_with(AdoptResponse, self._adopt)

    def put(self, caller: str, response_id: str, body: bytes, items: Iterable[Item]) -> None:
        self._own.put(caller, response_id, body, items)

    async def get(self, caller: str, response_id: str) -> StoredResponse | None:
        if own := self._own.get(caller, response_id):
            return own
        found = await self._peers.ask(FindResponse(caller, response_id))
        # It may have been handed to this ingress while the others were asked.
        return next(iter(found), None) or self._own.get(caller, response_id)

    async def items(self, caller: str, ids: Collection[str]) -> dict[str, Item]:
        found = self._own.items(caller, ids)
        if missing := {*ids} - found.keys():
            for theirs in await self._peers.ask(FindItems(caller, missing)):
                found |= theirs
        return found

    async def delete(self, caller: str, response_id: str) -> None:
        await self._peers.ask(DeleteResponse(caller, response_id))
        self._own.delete(caller, response_id)

    async def move_to(self, successor: PeerLink) -> None:
        """Give the successor all that is stored here. This ends early if it does not answer."""
        for caller, id, stored in self._own.contents():
            if self._own.get(caller, id) is None:
                continue
            originals = tuple(item.original for item in stored.items)
            if not await successor.ask(AdoptResponse(caller, id, stored.body, originals)):
                return
            self._own.delete(caller, id)

    def _adopt(self, given: AdoptResponse) -> bool:
        items = [read_item(json.loads(original), "input") for original in given.originals]
        self._own.put(given.caller, given.response_id, given.body, items)
        return True
