"""How other Macs find and reach this supervisor: its address, its port and its announcements."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import network
from mlx_fleet.cli.node.network import LOOPBACK, HostPort, parse_endpoint
from mlx_fleet.cli.supervisor import invites, peer_client
from mlx_fleet.cli.supervisor.discovery import Announcer
from mlx_fleet.cli.supervisor.gossip import Gossip
from mlx_fleet.cli.supervisor.options import SupervisorOptions
from mlx_fleet.cli.supervisor.peer_server import PeerServer
from mlx_fleet.cli.supervisor.record_store import RecordStore
from mlx_fleet.cli.supervisor.state import PeerState
from mlx_fleet.cli.terminal.command_log import CommandLog
from servicer.addresses import is_own_address

# An address that is gone for less than this may come back, as when Wi-Fi reconnects.
ADDRESS_GONE_S = 10.0


class Presence:
    """Answers the other supervisors, and follows the Mac to a new address."""

    def __init__(
        self, options: SupervisorOptions, token: str, gossip: Gossip, log: CommandLog
    ) -> None:
        self.address = options.address
        self.is_told_to_stop = False
        self._options, self._token, self._gossip, self._log = options, token, gossip, log
        self._store = RecordStore(options.launch.fleet)
        self._fitted_at = time.monotonic()
        host = "::" if ":" in self.address else "0.0.0.0"
        host = self.address if options.is_pinned and network.is_loopback(self.address) else host
        routes = {"/exchange": gossip.answer, "/stop": self._stop, "/use-up": self._use_up}
        self._server = PeerServer(
            HostPort(host, options.port), token, routes, {"/redeem": self._redeem}
        )
        self._announcer: Announcer | None = None

    @property
    def endpoint(self) -> HostPort:
        return HostPort(self.address, self._server.port)

    @property
    def discovered(self) -> list[str]:
        return (
            [str(mac) for mac in self._announcer.finder.found.values()] if self._announcer else []
        )

    def start(self) -> None:
        self._server.start()
        self._announce()

    def hold_name(self, wanted: tuple[str, int] | None) -> None:
        if self._announcer:
            self._announcer.hold_name(wanted)

    def follow_network(self) -> bool:
        """Take another address if this one is gone, or is loopback for want of a network.

        Return whether it has changed.
        """
        if self._options.is_pinned:
            return False
        now, choices = time.monotonic(), list(network.local_addresses())
        is_fallback = self.address == LOOPBACK and choices
        if is_own_address(self.address) and not is_fallback:
            self._fitted_at = now
        if now < self._fitted_at + ADDRESS_GONE_S:
            return False
        self.address, self._fitted_at = next(iter(choices), LOOPBACK), now
        self._announce()
        return True

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        if self._announcer:
            self._announcer.close()

    def _announce(self) -> None:
        if self._announcer:
            self._announcer.close()
        try:
            self._announcer = Announcer(self._options.launch.fleet, self._options.id, self.endpoint)
        except (OSError, RuntimeError) as error:
            self._announcer = None
            self._log.say(f"Multicast DNS is not available, so a join needs an address: {error}")

    def _stop(self, body: str) -> str:
        self.is_told_to_stop = True
        return "stopping"

    def _use_up(self, secret: str) -> str:
        return "valid" if invites.use_up(self._store, secret) else ""

    def _redeem(self, secret: str) -> str:
        """Give the token for a valid secret, whichever Mac has issued that."""
        if self._use_up(secret) or self._is_valid_at(self._gossip.peers, secret):
            self._log.say("A Mac has joined with a code.")
            return self._token
        return ""

    def _is_valid_at(self, peers: Sequence[PeerState], secret: str) -> bool:
        def ask(peer: PeerState) -> bool:
            with contextlib.suppress(CommandError):
                endpoint = parse_endpoint(peer.address, 0)
                return bool(peer_client.call(endpoint, self._token, "/use-up", secret))
            return False

        with ThreadPoolExecutor(8) as threads:
            return any(threads.map(ask, peers))
