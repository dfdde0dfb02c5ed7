"""This machine's addresses and ports, and whether another machine can be reached."""

import contextlib
import errno
import ipaddress
import random
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import macos
from servicer.addresses import host_and_port, is_own_address, try_bind

LOOPBACK = "127.0.0.1"
CONNECT_TIMEOUT_S = 4
# The range that Tailscale uses, which `ipaddress` does not call private.
_CGNAT_RANGE = ipaddress.ip_network("100.64.0.0/10")


class UnreachableError(CommandError):
    """The other machine does not answer now. It may later."""


@dataclass(frozen=True, slots=True)
class HostPort:
    """A host name or IP address, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return host_and_port(self.host, self.port)


@dataclass(frozen=True, slots=True)
class Route:
    """A peer's resolved address, and the local address from which this machine reaches it."""

    local_address: str
    peer: HostPort


def parse_endpoint(text: str, default_port: int) -> HostPort:
    if "://" in text:
        raise CommandError(f"{text!r} is a URL. Give the HOST:PORT that `mlx-fleet up` printed.")
    try:
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and parts.port != 0 and not parts.username and parts.path in ("", "/"):
            parts.hostname.encode("idna")
            return HostPort(parts.hostname, parts.port or default_port)
    except ValueError:
        pass
    raise CommandError(f"{text!r} is not an address. Write HOST or HOST:PORT.")


def find_route(peer: HostPort) -> Route:
    """Connect to `peer`, to learn which of this machine's addresses reaches it."""
    try:
        found = socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_STREAM)
    except socket.gaierror:
        raise UnreachableError(f"The name {peer.host} is unknown. Use the IP address.") from None
    faults = []
    # IPv4 goes first: a .local name also gives link-local IPv6 addresses, which Ray cannot use.
    for family, kind, _, _, address in sorted(found, key=lambda entry: entry[0] != socket.AF_INET):
        try:
            with socket.socket(family, kind) as probe:
                probe.settimeout(CONNECT_TIMEOUT_S)
                probe.connect(address)
                return Route(probe.getsockname()[0], HostPort(str(address[0]), peer.port))
        except OSError as error:
            faults.append(error)
    raise UnreachableError(f"{peer} cannot be reached. {_remedy(faults[0])}")


def _remedy(error: OSError) -> str:
    if error.errno == errno.ECONNREFUSED:
        return "Nothing listens on that port. Check that mlx-fleet runs there."
    if error.errno == errno.EHOSTUNREACH and macos.is_mac():
        return (
            "If that Mac is awake, macOS is blocking the local network: allow your terminal in "
            "System Settings > Privacy & Security > Local Network, or use `mlx-fleet service`."
        )
    return (
        f"Check that it is awake, on this network, and not behind a firewall "
        f"({error.strerror or error})."
    )


def local_addresses() -> dict[str, str]:
    """The private IPv4 addresses and their interfaces, the likeliest to reach other Macs first."""
    states = psutil.net_if_stats()
    found = {}
    for interface, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == socket.AF_INET and interface in states and states[interface].isup:
                address = ipaddress.ip_address(entry.address)
                if not address.is_loopback and (address.is_private or address in _CGNAT_RANGE):
                    found[entry.address] = interface

    def rank(item: tuple[str, str]) -> tuple[bool, bool, str]:
        address, interface = item
        physical = interface.startswith(("en", "eth", "wl"))
        return ipaddress.ip_address(address).is_link_local, not physical, interface

    return dict(sorted(found.items(), key=rank))


def is_loopback(address: str) -> bool:
    return address == "localhost" or address.startswith("127.") or address == "::1"


def unused_port() -> int:
    """A free port below those that the system hands out, so that it stays free for a moment."""
    for port in random.SystemRandom().sample(range(12_000, 20_000), 100):
        with contextlib.suppress(OSError):
            try_bind("0.0.0.0", port)
            return port
    raise CommandError("No port from 12000 to 19999 is free for Ray's head.")


def check_own_address(address: str) -> None:
    if not is_own_address(address):
        choices = ", ".join([*local_addresses(), LOOPBACK])
        raise CommandError(f"{address} is not an address of this machine: try {choices}.")


def check_free_ports(endpoints: Mapping[str, HostPort]) -> None:
    """Raise CommandError unless every endpoint can be bound.

    `endpoints` is keyed by the option that changes each port.
    """
    options: dict[int, str] = {}
    for option, endpoint in endpoints.items():
        if (other := options.setdefault(endpoint.port, option)) != option:
            raise CommandError(f"{other} and {option} are both {endpoint.port}.")
        try:
            try_bind(endpoint.host, endpoint.port)
            if endpoint.host == "0.0.0.0":
                # macOS lets a socket on every address share its port with one on loopback.
                try_bind(LOOPBACK, endpoint.port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise CommandError(
                    f"Port {endpoint.port} is in use. Stop what uses it, or change {option}."
                ) from None
            raise CommandError(f"Cannot listen on {endpoint}: {error.strerror}.") from None
