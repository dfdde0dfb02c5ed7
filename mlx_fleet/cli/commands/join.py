"""`mlx-fleet join`: keeps this Mac in a cluster."""

import getpass
import sys
import time
from typing import Annotated

import typer

from mlx_fleet.cli.commands import options
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import macos, token_file
from mlx_fleet.cli.node.head import Cluster, TokenError, ask_head, check_versions
from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.node.network import (
    HostPort,
    Route,
    UnreachableError,
    check_own_address,
    find_route,
    parse_endpoint,
)
from mlx_fleet.cli.node.ray_node import (
    START_TIMEOUT_S,
    RunningNode,
    node_environment,
    offered_memory,
    running_node,
)
from mlx_fleet.cli.node.run import Run, running

POLL_S = 2
# A head that cannot call back drops a new node within about 20 s.
SHORT_STAY_S = 45


def join(
    head: Annotated[str, typer.Argument(help="The HOST or HOST:PORT that `up` printed.")],
    memory: options.Memory = None,
    node_ip: options.NodeIp = None,
) -> None:
    """Add this Mac to a cluster, and rejoin after sleep or a restart of the head."""
    endpoint = parse_endpoint(head, options.DEFAULT_RAY_PORT)
    memory = offered_memory(memory)
    if node_ip:
        check_own_address(node_ip)
    environment = node_environment(token_file.token_path())
    token = gain_entry(endpoint)

    with running("join") as run, Launch(command="join", head=str(endpoint)).noted():
        has_joined = False
        while route := _wait_for_head(run, endpoint, token):
            address = node_ip or route.local_address
            run.journal.say(
                f"Joining {route.peer} as {address}, with {memory / macos.GIB:.1f} GiB for models."
            )
            with running_node(
                run,
                head=route.peer,
                is_head=False,
                address=address,
                memory=memory,
                token=token,
                environment=environment,
            ) as node:
                if cluster := _wait_for_entry(run, node, route.peer, token):
                    has_joined = True
                    _stay(run, node, cluster, route.peer, token)
                if run.stopping:
                    run.journal.say("Leaving once requests have moved. Ctrl-C again leaves now.")
                    break
                # The cluster has no place for this node, so there is nothing to drain.
                node.process.stop(grace_s=0)
            if not has_joined:
                raise CommandError(f"Ray could not join the cluster:\n{run.journal.last_lines()}")
            run.pause(POLL_S)
        run.journal.say("Stopped.")


def gain_entry(head: HostPort) -> str:
    """Check that the head is reachable and alike, and return a token that it accepts."""
    peer = find_route(head).peer
    token = token_file.known_token()
    try:
        cluster = ask_head(peer, token)
    except TokenError:
        if not (typed := _read_token()):
            if token:
                raise
            raise TokenError(
                "The head's token is needed. Type it at the prompt, pipe it in, or set "
                f"{token_file.VARIABLE}. It is in ~/.ray/auth_token on the head."
            ) from None
        token, cluster = typed, ask_head(peer, typed)
    check_versions(cluster)
    token_file.store_token(token)
    return token


def _read_token() -> str:
    if not sys.stdin.isatty():
        return token_file.checked(sys.stdin.readline(4096))
    return token_file.checked(getpass.getpass("Paste the head's token (~/.ray/auth_token there): "))


def _wait_for_head(run: Run, head: HostPort, token: str) -> Route | None:
    """The route is found anew each time, since a Mac may wake with another address."""
    said = ""
    while not run.stopping:
        try:
            peer = find_route(head).peer
            check_versions(cluster := ask_head(peer, token))
            route = find_route(cluster.control_store(peer))
        except UnreachableError as error:
            if str(error) != said:
                run.journal.say(f"Waiting for the head. {(said := str(error))}")
            run.pause(POLL_S)
        else:
            return route
    return None


def _wait_for_entry(run: Run, node: RunningNode, head: HostPort, token: str) -> Cluster | None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while node.process.is_running() and not run.stopping and time.monotonic() < deadline:
        if (cluster := _look(head, token)) and cluster.has(node.launch):
            count = len(cluster.members)
            run.journal.say(f"Joined. The cluster has {count} nodes. Log: {run.journal.path}")
            return cluster
        run.pause(0.5)
    return None


def _stay(run: Run, node: RunningNode, joined: Cluster, head: HostPort, token: str) -> None:
    """Return when told to stop, or when this node is no longer one of the cluster."""
    # The wall clock counts sleep, which a Mac's monotonic clock does not.
    joined_at = time.time()
    while not run.stopping:
        # A silent head may be only a gap in the network, which the node can ride out.
        cluster = _look(head, token)
        if cluster and cluster.head != joined.head:
            run.journal.say("The head restarted. Rejoining.")
            return
        if cluster and not cluster.has(node.launch):
            run.journal.say("The head dropped this Mac, as it does after sleep. Rejoining.")
            if time.time() - joined_at < SHORT_STAY_S:
                run.journal.say(
                    "If this repeats, the head cannot call this Mac: check the firewall here, "
                    "Local Network permission on the head, and --node-ip."
                )
            return
        if not node.process.is_running():
            run.journal.say("Ray stopped on this Mac. Rejoining.")
            return
        run.pause(POLL_S)


def _look(head: HostPort, token: str) -> Cluster | None:
    try:
        return ask_head(head, token)
    except UnreachableError:
        return None
