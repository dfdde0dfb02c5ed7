"""Multicast DNS: a fleet's Macs find each other by it, and one of them announces NAME.local."""

import contextlib
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from zeroconf import ServiceBrowser, ServiceInfo, ServiceStateChange, Zeroconf

from mlx_fleet.cli.node.network import LOOPBACK, HostPort, local_addresses

SERVICE = "_mlx-fleet._tcp.local."
SEARCH_S = 8
# How long others may cache NAME.local. A Mac that takes the name over also has them forget it.
NAME_TTL_S = 10


class MacFinder:
    """Collects the supervisors of one fleet that announce themselves on these interfaces."""

    def __init__(self, fleet: str, interfaces: list[str]) -> None:
        self.zeroconf, self._fleet = Zeroconf(interfaces), fleet
        # By the service's name. Each change replaces the whole mapping.
        self.found: dict[str, HostPort] = {}
        self._browser = ServiceBrowser(self.zeroconf, SERVICE, [self._on_change])

    def _on_change(
        self, zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange
    ) -> None:
        if not name.startswith(self._fleet):
            return
        found = {other: mac for other, mac in self.found.items() if other != name}
        is_there = state_change is not ServiceStateChange.Removed
        info = zeroconf.get_service_info(service_type, name) if is_there else None
        if info and info.port and (addresses := info.parsed_addresses()):
            found[name] = HostPort(addresses[0], info.port)
        self.found = found


def search(fleet: str) -> Iterator[HostPort]:
    """Yield each Mac of the fleet that is found within a few seconds."""
    finder, seen = MacFinder(fleet, [*local_addresses(), LOOPBACK]), set[HostPort]()
    with contextlib.closing(finder.zeroconf):
        deadline = time.monotonic() + SEARCH_S
        while time.monotonic() < deadline:
            new = {*finder.found.values()} - seen
            seen |= new
            yield from new
            time.sleep(0.1)


class Announcer:
    """Announces one supervisor, on the interface of its address alone, and finds the others."""

    def __init__(self, fleet: str, supervisor: str, endpoint: HostPort) -> None:
        self.endpoint = endpoint
        self.finder = MacFinder(fleet, [endpoint.host])
        # Announcing and withdrawing each take a second, and must keep their order.
        self._thread = ThreadPoolExecutor(1)
        self._name: ServiceInfo | None = None
        self._wanted: tuple[str, int] | None = None
        self._register(SERVICE, f"{fleet}-{supervisor}", endpoint.port)

    def hold_name(self, wanted: tuple[str, int] | None) -> None:
        """Announce this name and HTTP port, or withdraw the one that is announced."""
        own_host = socket.gethostname().partition(".")[0].lower()
        if wanted == self._wanted or (wanted and wanted[0] == own_host):
            return
        if self._name:
            self._thread.submit(self.finder.zeroconf.unregister_service, self._name)
        self._wanted = wanted
        self._name = self._register("_http._tcp.local.", *wanted) if wanted else None

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self.finder.zeroconf.close()

    def _register(self, service: str, name: str, port: int) -> ServiceInfo:
        info = ServiceInfo(
            service,
            f"{name}.{service}",
            port=port,
            server=f"{name}.local.",
            parsed_addresses=[self.endpoint.host],
            host_ttl=NAME_TTL_S,
        )
        # Others may still have cached the name's last holder, which is no conflict.
        self._thread.submit(
            self.finder.zeroconf.register_service, info, cooperating_responders=True
        )
        return info
