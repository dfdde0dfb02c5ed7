"""Holds sequences, in fair order, until a worker has room for them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from deployments.ingress.claim import Claim
from deployments.ingress.link import Link
from deployments.router import policy
from servicer.protocol.backend import GenerateRequest
from servicer.protocol.fairness import fair_order

ROOM_FOR_OUTPUT = 4096
# Fewer tokens are not worth asking another worker for.
WORTH_FETCHING_TOKENS = 256


class Backlog:
    def __init__(
        self, able: Callable[[GenerateRequest], list[Link]], kv_peers: Callable[[], list[Link]]
    ) -> None:
        """`able` lists the serving workers that are large enough for a sequence."""
        self.waiting: list[Claim] = []
        self._able, self._kv_peers = able, kv_peers
        self._placed: dict[Claim, Link] = {}
        self._turns: dict[Claim, asyncio.Future[Link]] = {}

    @contextlib.contextmanager
    def claiming(self, claim: Claim) -> Iterator[asyncio.Future[Link]]:
        """The future gives the worker, on which the claim has a row until the block is left."""
        turn = self._turns[claim] = asyncio.get_running_loop().create_future()
        self.waiting.append(claim)
        try:
            self.dispatch()
            yield turn
        finally:
            del self._turns[claim]
            if link := self._placed.pop(claim, None):
                link.claims.remove(claim)
            else:
                self.waiting.remove(claim)
            if claim.prompt.carrier is claim:
                claim.prompt.carrier = None
            # Not at once, because the other choices of an aborted request are about to leave too.
            if self.waiting:
                asyncio.get_running_loop().call_soon(self.dispatch)

    def dispatch(self) -> None:
        """Call this whenever a worker may have more room, or a prompt has been read."""
        ready = [claim for claim in self.waiting if claim.prompt.carrier is None]
        shortest = min(ready, key=lambda claim: claim.length, default=None)
        links = self._able(replace(shortest.request, images=())) if shortest else []
        free = sum(link.max_rows - len(link.claims) for link in links)
        in_line = Counter[Link]()
        for claim in fair_order(ready, self._placed) if free else ():
            if claim.prompt.carrier or (link := self._choose(claim, in_line)) is None:
                continue
            if len(link.claims) >= link.max_rows:
                in_line[link] += 1
                continue
            self._place(claim, link)
            if not (free := free - 1):
                return

    def _choose(self, claim: Claim, in_line: Counter[Link]) -> Link | None:
        """The worker with the least expected wait, which may be a full one that has its cache."""
        request, links = claim.request, self._able(claim.request)
        links = [link for link in links if claim.prompt in link.prompts] or links
        # A worker whose memory would cut the answer short is the last resort.
        wanted = min(len(request.prompt) + request.max_tokens, claim.length + ROOM_FOR_OUTPUT)
        enough = min(wanted, max((link.room for link in links), default=0))
        links = [link for link in links if link.room >= enough]
        # One sequence may wait for memory inside a worker, which sees to it that its turn comes.
        links = [link for link in links if _has_memory(link, claim)] or [
            link for link in links if not any(other.awaits_memory for other in link.claims)
        ]
        if len(links) <= 1:
            return next(iter(links), None)
        candidates = [link.candidate(claim, in_line[link]) for link in links]
        return links[policy.choose(candidates, request.max_tokens)]

    def _place(self, claim: Claim, link: Link) -> None:
        claim.awaits_memory = not _has_memory(link, claim)
        if claim.prompt not in link.prompts:
            claim.prompt.carrier = claim
        link.expect(claim)
        self._find_kv_peer(claim, link)
        self.waiting.remove(claim)
        self._placed[claim] = link
        self._turns[claim].set_result(link)

    def _find_kv_peer(self, claim: Claim, link: Link) -> None:
        """The worker itself decides whether fetching is quicker."""
        others = [other for other in self._kv_peers() if other is not link]
        if claim.kv_peer not in others:
            most = claim.unanswered - WORTH_FETCHING_TOKENS
            # New requests must not keep a worker that is about to go.
            staying = (other for other in others if most >= 0 and not other.is_retired)
            lacking = {other: other.uncached(claim) for other in staying}
            better = (other for other in lacking if lacking[other] <= most)
            claim.kv_peer = min(better, key=lacking.__getitem__, default=None)
        if claim.kv_peer:
            claim.kv_peer.lend()


def _has_memory(link: Link, claim: Claim) -> bool:
    held = sum(other.length for other in link.claims if not other.awaits_memory)
    return not link.claims or held + claim.length <= link.capacity
