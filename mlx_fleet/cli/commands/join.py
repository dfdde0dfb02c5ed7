"""`mlx-fleet join`: adds this Mac to a fleet, and keeps it there."""

import getpass
import sys
from typing import Annotated, NamedTuple

import typer

from mlx_fleet.cli.commands import options
from mlx_fleet.cli.commands.up import head_address
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import network, tls, token_file
from mlx_fleet.cli.node.head import TokenError
from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.node.network import HostPort, Route, UnreachableError, find_route, parse_endpoint
from mlx_fleet.cli.node.ray_node import installed_release, offered_memory, temp_root
from mlx_fleet.cli.supervisor import invites
from mlx_fleet.cli.supervisor.invites import JoinCode
from mlx_fleet.cli.supervisor.options import SupervisorOptions
from mlx_fleet.cli.supervisor.peer_client import PeerMessage, exchange
from mlx_fleet.cli.supervisor.record_store import RecordStore
from servicer.addresses import is_own_address


class Admission(NamedTuple):
    """The fleet's token, and the route to one of its Macs, if one was asked."""

    token: str
    route: Route | None


def join(
    head: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CODE] [HOST[:PORT]]",
            help="A code from `mlx-fleet invite`, any Mac of the fleet, or both. "
            "A Mac that has joined before needs neither.",
        ),
    ] = None,
    memory: options.Memory = None,
    node_ip: options.NodeIp = None,
) -> None:
    """Add this Mac to a fleet, and serve until stopped."""
    memory = offered_memory(memory)
    if node_ip:
        network.check_own_address(node_ip)
    temp_root()
    token, route = get_admitted(head or [])
    store = RecordStore(fleet_id := tls.fleet_id(token))
    state = store.read()
    address = node_ip or _address_among(route, list(state.record.addresses))
    port = state.port
    try:
        network.check_free_ports({"": HostPort("0.0.0.0", port)})
    except CommandError:  # another node of this machine has it
        port = 0
    # Nor does it take the port of an `up` on this machine that has stopped for now.
    port = 0 if route and is_own_address(route.peer.host) else port
    is_pinned = bool(node_ip or (route and network.is_loopback(address)))
    launch = Launch(command="join", head="", config=store.config_copy, fleet=fleet_id)
    from mlx_fleet.cli.supervisor.loop import supervise

    supervise(
        SupervisorOptions(
            launch=launch, memory=memory, address=address, is_pinned=is_pinned, port=port
        ),
        token,
    )


def get_admitted(words: list[str]) -> Admission:
    """Get the token and the fleet's record, and store both. A member needs no other Mac."""
    codes = [code for word in words if (code := JoinCode.parse(word))]
    hosts = [parse_endpoint(w, options.DEFAULT_RAY_PORT) for w in words if not JoinCode.parse(w)]
    if len(codes) > 1 or len(hosts) > 1:
        raise CommandError("Give one code, one address, or one of each.")
    token = token_file.known_token()
    fleet = tls.fleet_id(token) if token else ""
    is_member = bool(token and RecordStore(fleet).read().record.config)
    if codes and not (is_member and codes[0].fleet == fleet):
        from mlx_fleet.cli.supervisor.discovery import search

        macs = [find_route(host).peer for host in hosts] or search(codes[0].fleet)
        token, mac = invites.redeem(codes[0], macs)
        token_file.store_token(token)  # first, since the code is now used up
        hosts, is_member = [mac], False
    if not hosts:
        if not is_member:
            raise CommandError("This Mac is in no fleet yet. Give a code from `mlx-fleet invite`.")
        return Admission(token, None)
    try:
        route = find_route(hosts[0])
        token, message = _authenticate(route.peer, token)
    except UnreachableError:
        if not is_member:
            raise
        return Admission(token, None)
    store = RecordStore(tls.fleet_id(token))
    # A member of another release is being upgraded, and serves apart until the others are.
    if not store.read().record.config:
        check_release(message)
    token_file.store_token(token)
    with store.editing() as state:
        state.record = state.record.merged(message.record).with_address(str(route.peer))
        state.port = route.peer.port
    return Admission(token, route)


def check_release(message: PeerMessage) -> None:
    if (theirs := message.state.release) != installed_release():
        raise CommandError(
            f"Versions differ: {message.state.name} has {theirs}, and this Mac has "
            f"{installed_release()}. Install the same release here, with "
            f"`uv tool install --python {theirs.rpartition(' ')[2]}`."
        )


def _authenticate(mac: HostPort, token: str) -> tuple[str, PeerMessage]:
    """Return a token that the Mac accepts, and its answer."""
    try:
        return token, exchange(mac, token)
    except TokenError:
        if typed := _read_token():
            return typed, exchange(mac, typed)
        if token:
            raise
        raise TokenError(
            "A code from `mlx-fleet invite` or the fleet's token is needed. Type the token at the "
            f"prompt, pipe it in, or set {token_file.VARIABLE}. It is in ~/.ray/auth_token there."
        ) from None


def _read_token() -> str:
    if not sys.stdin.isatty():
        return token_file.checked(sys.stdin.readline(4096))
    return token_file.checked(getpass.getpass("Paste the token (~/.ray/auth_token there): "))


def _address_among(route: Route | None, known: list[str]) -> str:
    """The address from which this Mac reaches the fleet, or else one that it has had in it."""
    if route:
        return route.local_address
    hosts = {parse_endpoint(address, 0).host for address in known}
    return next((own for own in network.local_addresses() if own in hosts), head_address())
