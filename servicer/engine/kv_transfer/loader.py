"""Brings a sequence its opening from the disk, or from another worker if that beats computing."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from servicer.engine.core_thread import EngineCoreThread, call_soon
from servicer.engine.kv_transfer.store import TieredKVStore
from servicer.engine.scheduler.sequence import PendingKVLoad, Sequence
from servicer.engine.scheduler.speed import prefill_seconds
from servicer.protocol.kv_transfer import KVChunk, KVPeer, Prefix

logger = logging.getLogger(__name__)

# A worker answers between two steps. A supplier has stalled after this and the time at that rate.
ANSWER_S = 3.0
STALLED_BYTES_PER_S = 10e6
# A smaller piece says more of the wait for a step than of the link.
MEASURED_BYTES = 4 << 20
# A link that was too slow is tried again after this long.
REMEMBER_S = 120.0
# From each source, one piece is read while another is taken. More would only share the link.
KV_CHUNKS_AT_ONCE = 2


@dataclass(frozen=True, slots=True)
class Leg:
    """A stretch of a restore, which ends at a whole state."""

    prefix: Prefix
    # None for the disk.
    kv_peer: KVPeer | None


class LinkSpeeds:
    def __init__(self) -> None:
        self._measured: dict[str, tuple[float, float]] = {}

    def bytes_per_s(self, name: str) -> float:
        """Without a recent measure, the link is worth a try."""
        rate, when = self._measured.get(name, (math.inf, 0))
        return rate if time.monotonic() < when + REMEMBER_S else math.inf

    def record(self, name: str, rate: float) -> None:
        earlier, now = self.bytes_per_s(name), time.monotonic()
        self._measured = {n: m for n, m in self._measured.items() if now < m[1] + REMEMBER_S}
        self._measured[name] = (rate + earlier) / 2 if rate and earlier < math.inf else rate, now


class KVLoader:
    def __init__(self, kv_store: TieredKVStore, thread: EngineCoreThread) -> None:
        self.tokens_from_disk = self.tokens_from_workers = 0
        self._kv_store, self._thread, self._cost = kv_store, thread, kv_store.capabilities.cost
        self._speeds = LinkSpeeds()
        self._turns = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(KV_CHUNKS_AT_ONCE)
        )

    async def find(self, prefix: Prefix, reply_start: int, kv_peer: KVPeer | None) -> list[Leg]:
        """First what the disk has, and then what more the donor has."""
        legs: list[Leg] = []
        asks = [(prefix, None), *[(prefix, kv_peer)] * bool(kv_peer)]
        # A moved stream's next turn may write the reply in another way, and needs this checkpoint.
        if kv_peer and not self._kv_store.capabilities.rewindable and reply_start < len(prefix):
            asks.insert(-1, (prefix.cut(reply_start), kv_peer))
        for wanted, source in asks:
            known = len(legs[-1].prefix) if legs else 0
            connector = source.connector if source else self._kv_store.disk
            if connector and known < len(wanted) and self._pays(Leg(wanted, source), known, known):
                async with self._trying(source, ANSWER_S):
                    length = await connector.reach(wanted)
                    legs += [Leg(prefix.cut(length), source)] * (length > known)
        return legs

    @contextlib.contextmanager
    def supplying(self, sequence: Sequence, legs: list[Leg]) -> Iterator[None]:
        """The pieces come once the scheduler has room for them, and asks."""
        ordered: asyncio.Queue[int] = asyncio.Queue()
        order = functools.partial(call_soon, asyncio.get_running_loop(), ordered.put_nowait)

        async def deliver() -> None:
            place = settled = await ordered.get()
            for leg in legs:
                while place < len(leg.prefix) and sequence.supply is supply:
                    if (kv_chunk := await self._bring(leg, place, settled, supply)) is None:
                        break
                    place = kv_chunk.end
                    settles = self._kv_store.capabilities.rewindable or kv_chunk.has_snapshot
                    settled = place if settles else settled
            self._thread.call(lambda loop: setattr(supply, "has_ended", True))

        sequence.supply = supply = PendingKVLoad(len(legs[-1].prefix) if legs else 0, order)
        delivering = asyncio.create_task(deliver())
        try:
            yield
        finally:
            delivering.cancel()

    async def _bring(
        self, leg: Leg, place: int, settled: int, supply: PendingKVLoad
    ) -> KVChunk | None:
        """The turn is held until the engine has the piece, which bounds the pieces in memory."""
        turn = self._turns[leg.kv_peer.name if leg.kv_peer else ""]
        with contextlib.ExitStack() as held:
            await turn.acquire()
            held.callback(turn.release)
            if (kv_chunk := await self._read(leg, place, settled)) is None:
                return None
            taking = asyncio.wrap_future(
                self._thread.call(lambda _: supply.arrived.append(kv_chunk))
            )
            taking.add_done_callback(lambda _: turn.release())
            held.pop_all()
        self.tokens_from_workers += (kv_chunk.end - place) * bool(leg.kv_peer)
        self.tokens_from_disk += (kv_chunk.end - place) * (not leg.kv_peer)
        return kv_chunk

    async def _read(self, leg: Leg, place: int, settled: int) -> KVChunk | None:
        kv_peer, end = leg.kv_peer, len(leg.prefix)
        connector = kv_peer.connector if kv_peer else self._kv_store.disk
        if not (connector and self._pays(leg, place, settled)):
            return None
        largest = self._cost.state_bytes(place, min(place + self._kv_store.kv_chunk_tokens, end))
        patience_s = min(largest / STALLED_BYTES_PER_S, self._computing_s(settled, end))
        started = time.monotonic()
        async with self._trying(kv_peer, ANSWER_S + patience_s):
            kv_chunk = await connector.read(leg.prefix, place)
            if kv_peer and kv_chunk and kv_chunk.nbytes >= MEASURED_BYTES:
                self._speeds.record(kv_peer.name, kv_chunk.nbytes / (time.monotonic() - started))
            return kv_chunk if kv_chunk and kv_chunk.start <= place < kv_chunk.end else None
        return None

    def _computing_s(self, start: int, end: int) -> float:
        return prefill_seconds(self._thread.load.prefill_tokens_per_s, start, end)

    def _pays(self, leg: Leg, place: int, settled: int) -> bool:
        """Fetching would go on from `place`, and computing from the last whole state."""
        end = len(leg.prefix)
        rate = self._speeds.bytes_per_s(leg.kv_peer.name) if leg.kv_peer else math.inf
        return self._cost.state_bytes(place, end) < self._computing_s(settled, end) * rate

    @contextlib.asynccontextmanager
    async def _trying(self, kv_peer: KVPeer | None, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except Exception as error:
            cause = "it stalled" if isinstance(error, TimeoutError) else str(error)[-200:]
            source = kv_peer.name if kv_peer else "the disk"
            logger.warning("A prompt is computed again, as %s did not give it: %s", source, cause)
            if kv_peer:
                self._speeds.record(kv_peer.name, 0)
