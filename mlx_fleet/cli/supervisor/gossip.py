"""Exchanges this supervisor's state and record with each other Mac's, once a second."""

import contextlib
import threading
import time
from collections.abc import Iterable

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node.network import parse_endpoint
from mlx_fleet.cli.supervisor.peer_client import PeerMessage, exchange
from mlx_fleet.cli.supervisor.record import FleetRecord
from mlx_fleet.cli.supervisor.state import PeerState

INTERVAL_S = 1.0
# A Mac that has been silent for this long is unreachable.
SILENCE_S = 8.0
# A Mac whose wall clock has gone on for this long without it has slept. A Mac's monotonic clock
# does not count sleep.
ASLEEP_S = 12.0


class Gossip:
    """What the other Macs have lately said. Each exchange runs in a thread of its own."""

    def __init__(self, token: str, own: PeerMessage) -> None:
        self.own, self._own_at = own, time.time()
        # When the latest exchange that this Mac began, and that was answered, began.
        self.asked_at = 0.0
        self._token, self._lock = token, threading.Lock()
        self._heard: dict[str, tuple[PeerState, float]] = {}
        self._record = FleetRecord()
        # By address: when to call it again. Infinite while a call runs.
        self._due: dict[str, float] = {}

    @property
    def peers(self) -> list[PeerState]:
        since = time.monotonic() - SILENCE_S
        with self._lock:
            self._heard = {id: own for id, own in self._heard.items() if own[1] > since}
            latest = sorted((s for s, _ in self._heard.values()), key=lambda s: s.started_at)
        # A supervisor that has restarted has taken the address of its earlier life.
        return list({state.address: state for state in latest}.values())

    @property
    def record(self) -> FleetRecord:
        """All that the others' records have had."""
        return self._record

    def share(self, own: PeerMessage, known_at: float) -> None:
        """Say this from now on. It rests on what was known at that time."""
        self.own, self._own_at = own, known_at

    def forget_peers(self) -> None:
        with self._lock:
            self._heard.clear()

    def call(self, addresses: Iterable[str]) -> None:
        """Start an exchange with each of these that is due."""
        if time.time() > self._own_at + ASLEEP_S:
            return
        for address in {*addresses} - {self.own.state.address}:
            if time.monotonic() >= self._due.get(address, 0):
                self._due[address] = float("inf")
                threading.Thread(target=self._exchange, args=(address,), daemon=True).start()

    def answer(self, body: str) -> str:
        if body and time.time() > self._own_at + ASLEEP_S:
            return ""  # it would claim a cluster that the others have left meanwhile
        if body:
            self._hear(PeerMessage.model_validate_json(body))
            return self.own.model_dump_json()
        return self.own.model_copy(update={"reached": tuple(self.peers)}).model_dump_json()

    def _exchange(self, address: str) -> None:
        began, began_at = time.monotonic(), time.time()
        try:
            with contextlib.suppress(CommandError):
                answer = exchange(parse_endpoint(address, 0), self._token, self.own)
                if time.time() < began_at + SILENCE_S and self._hear(answer):
                    self.asked_at = max(self.asked_at, began_at)
        finally:
            self._due[address] = began + INTERVAL_S

    def _hear(self, message: PeerMessage) -> bool:
        if message.state.id == self.own.state.id:
            return False
        with self._lock:
            self._record = self._record.merged(message.record)
            self._heard[message.state.id] = message.state, time.monotonic()
        return True
