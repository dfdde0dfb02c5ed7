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

from servicer.engine.core_thread import EngineThread, call_soon
from servicer.engine.kv_transfer.store import Stock
from servicer.engine.scheduler.sequence import Sequence, Supply
from servicer.engine.scheduler.speed import prefill_seconds
from servicer.protocol.kv_transfer import Donor, Opening, Piece

logger = logging.getLogger(__name__)

# A worker answers between two steps. A supplier has stalled after this and the time at that rate.
ANSWER_S = 3.0
STALLED_BYTES_PER_S = 10e6
# A smaller piece says more of the wait for a step than of the link.
MEASURED_BYTES = 4 << 20
# A link that was too slow is tried again after this long.
REMEMBER_S = 120.0
# From each source, one piece is read while another is taken. More would only share the link.
PIECES_AT_ONCE = 2


@dataclass(frozen=True, slots=True)
class Leg:
    """A stretch of a restore, which ends at a whole state."""

    opening: Opening
    # None for the disk.
    donor: Donor | None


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


class Fetcher:
    def __init__(self, stock: Stock, thread: EngineThread) -> None:
        self.tokens_from_disk = self.tokens_from_workers = 0
        self._stock, self._thread, self._cost = stock, thread, stock.traits.cost
        self._speeds = LinkSpeeds()
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(PIECES_AT_ONCE))

    async def find(self, opening: Opening, reply_start: int, donor: Donor | None) -> list[Leg]:
        """First what the disk has, and then what more the donor has."""
        legs: list[Leg] = []
        asks = [(opening, None), *[(opening, donor)] * bool(donor)]
        # A moved stream's next turn may write the reply in another way, and needs this checkpoint.
        if donor and not self._stock.traits.rewindable and reply_start < len(opening):
            asks.insert(-1, (opening.cut(reply_start), donor))
        for wanted, source in asks:
            known = len(legs[-1].opening) if legs else 0
            supplier = source.supplier if source else self._stock.disk
            if supplier and known < len(wanted) and self._pays(Leg(wanted, source), known, known):
                async with self._trying(source, ANSWER_S):
                    length = await supplier.reach(wanted)
                    legs += [Leg(opening.cut(length), source)] * (length > known)
        return legs

    @contextlib.contextmanager
    def supplying(self, sequence: Sequence, legs: list[Leg]) -> Iterator[None]:
        """The pieces come once the scheduler has room for them, and asks."""
        ordered: asyncio.Queue[int] = asyncio.Queue()
        order = functools.partial(call_soon, asyncio.get_running_loop(), ordered.put_nowait)

        async def deliver() -> None:
            place = settled = await ordered.get()
            for leg in legs:
                while place < len(leg.opening) and sequence.supply is supply:
                    if (piece := await self._bring(leg, place, settled, supply)) is None:
                        break
                    place = piece.end
                    settles = self._stock.traits.rewindable or piece.has_checkpoint
                    settled = place if settles else settled
            self._thread.call(lambda loop: setattr(supply, "has_ended", True))

        sequence.supply = supply = Supply(len(legs[-1].opening) if legs else 0, order)
        delivering = asyncio.create_task(deliver())
        try:
            yield
        finally:
            delivering.cancel()

    async def _bring(self, leg: Leg, place: int, settled: int, supply: Supply) -> Piece | None:
        """The turn is held until the engine has the piece, which bounds the pieces in memory."""
        turn = self._turns[leg.donor.name if leg.donor else ""]
        with contextlib.ExitStack() as held:
            await turn.acquire()
            held.callback(turn.release)
            if (piece := await self._read(leg, place, settled)) is None:
                return None
            taking = asyncio.wrap_future(self._thread.call(lambda _: supply.arrived.append(piece)))
            taking.add_done_callback(lambda _: turn.release())
            held.pop_all()
        self.tokens_from_workers += (piece.end - place) * bool(leg.donor)
        self.tokens_from_disk += (piece.end - place) * (not leg.donor)
        return piece

    async def _read(self, leg: Leg, place: int, settled: int) -> Piece | None:
        donor, end = leg.donor, len(leg.opening)
        supplier = donor.supplier if donor else self._stock.disk
        if not (supplier and self._pays(leg, place, settled)):
            return None
        largest = self._cost.state_bytes(place, min(place + self._stock.piece_tokens, end))
        patience_s = min(largest / STALLED_BYTES_PER_S, self._computing_s(settled, end))
        started = time.monotonic()
        async with self._trying(donor, ANSWER_S + patience_s):
            piece = await supplier.read(leg.opening, place)
            if donor and piece and piece.nbytes >= MEASURED_BYTES:
                self._speeds.record(donor.name, piece.nbytes / (time.monotonic() - started))
            return piece if piece and piece.start <= place < piece.end else None
        return None

    def _computing_s(self, start: int, end: int) -> float:
        return prefill_seconds(self._thread.load.prefill_tokens_per_s, start, end)

    def _pays(self, leg: Leg, place: int, settled: int) -> bool:
        """Fetching would go on from `place`, and computing from the last whole state."""
        end = len(leg.opening)
        rate = self._speeds.bytes_per_s(leg.donor.name) if leg.donor else math.inf
        return self._cost.state_bytes(place, end) < self._computing_s(settled, end) * rate

    @contextlib.asynccontextmanager
    async def _trying(self, donor: Donor | None, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except Exception as error:
            cause = "it stalled" if isinstance(error, TimeoutError) else str(error)[-200:]
            source = donor.name if donor else "the disk"
            logger.warning("A prompt is computed again, as %s did not give it: %s", source, cause)
            if donor:
                self._speeds.record(donor.name, 0)
