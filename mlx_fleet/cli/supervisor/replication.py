"""Merges what the other Macs know into this Mac's record, and derives its settings from that."""

import time
from collections.abc import Sequence

from deployments.supervision import KEYS_LEASE_S, coarse_time
from mlx_fleet.cli.supervisor import publishing
from mlx_fleet.cli.supervisor.gossip import Gossip
from mlx_fleet.cli.supervisor.keys_sync import sync_keys, valid_keys
from mlx_fleet.cli.supervisor.record import present
from mlx_fleet.cli.supervisor.record_store import RecordStore
from mlx_fleet.cli.supervisor.state import PeerState
from mlx_fleet.cli.terminal.command_log import CommandLog
from servicer.config import ConfigError
from servicer.protocol.listening import ListenOptions


class Replication:
    """The record as this Mac has it, with the keys and the ports that follow from it."""

    def __init__(self, store: RecordStore, log: CommandLog) -> None:
        state = store.read()
        self.record, self.knows_others = state.record, state.knows_others
        self.listening: ListenOptions | None = None
        self.keys: dict[str, str] = {}
        # Whether the others have been asked since the Mac woke, and when that was last true.
        self.is_current = False
        self.keys_checked_at = 0.0
        self.lacks_keys_file = False
        self._store, self._log = store, log
        self._version, self._fault = 0, ""
        self._woke_at = time.time()

    @property
    def drained(self) -> tuple[str, ...]:
        return tuple(sorted(present(self.record.drained)))

    def note_waking(self) -> None:
        self.is_current, self.keys_checked_at = False, 0.0
        self._woke_at = time.time()

    def count_term(self) -> int:
        """Raise the term, for a cluster that this Mac founds."""
        with self._store.editing() as state:
            self.record = state.record = state.record.model_copy(
                update={"term": state.record.term + 1}
            )
        return self.record.term

    def sync(self, gossip: Gossip, peers: Sequence[PeerState], now: float) -> None:
        """`now` is a wall time at which this Mac was known not to have just woken."""
        own = gossip.own.state.address
        # A Mac that was away admits no key until another has answered, or none seems to be there.
        has_asked = gossip.asked_at >= self._woke_at or not self.knows_others
        self.is_current = has_asked or now > self._woke_at + KEYS_LEASE_S
        fault, self.lacks_keys_file = "", False
        try:
            with self._store.editing() as state:
                state.record = state.record.merged(gossip.record).with_address(own)
                known = {*state.own_addresses, own} & state.record.addresses.keys()
                state.own_addresses = sorted(known)
                try:
                    sync_keys(self._store, state)
                except ConfigError as error:
                    fault = f"{error}. Its keys are refused until it can be."
                    self.lacks_keys_file = True
                except OSError as error:
                    fault = f"The keys file cannot be brought up to date: {error}"
                self.record, self.knows_others = state.record, state.knows_others
            self._follow_config()
        except OSError as error:  # a full disk must not stop the serving
            self.record = self.record.merged(gossip.record)
            fault = f"The fleet's record cannot be saved: {error}"
        if fault and fault != self._fault:
            self._log.say(fault)
        self._fault = fault
        is_refused = self.lacks_keys_file or any(peer.lacks_keys_file for peer in peers)
        self.keys = valid_keys(self.record, with_file=not is_refused)
        if self.is_current:
            self.keys_checked_at = coarse_time(now)

    def _follow_config(self) -> None:
        if (config := self.record.config) and config.version != self._version:
            self.listening = publishing.listen_options(self._store, config)
            publishing.write_copy(self._store, config)
            self._version = config.version
