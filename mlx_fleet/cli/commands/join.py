"""`mlx-fleet join`: runs a Ray node on this Mac, and keeps it in a cluster."""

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
# A head that cannot connect back to a new node drops it within about 20 s. A membership shorter
# than this suggests that cause.
SHORT_MEMBERSHIP_S = 45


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
    token = authenticate_with_head(endpoint)

    with running("join") as run, Launch(command="join", head=str(endpoint)).noted():
        has_joined = False
        while route := _wait_for_head(run, endpoint, token):
            address = node_ip or route.local_address
            run.log.say(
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
                if cluster := _wait_until_joined(run, node, route.peer, token):
                    has_joined = True
                    _watch_membership(run, node, cluster, route.peer, token)
                if run.stopping:
                    run.log.say("Leaving once requests have moved. Ctrl-C again leaves now.")
                    break
                # The node is no longer in the cluster, so there is nothing to drain.
                node.process.stop(grace_s=0)
            if not has_joined:
                raise CommandError(f"Ray could not join the cluster:\n{run.log.last_lines()}")
            run.pause(POLL_S)
        run.log.say("Stopped.")


def authenticate_with_head(head: HostPort) -> str:
    """Check that the head is reachable and has the same versions.

    Return a token that it accepts.
    """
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
        token = typed
        cluster = ask_head(peer, token)
    check_versions(cluster)
    token_file.store_token(token)
    return token


def _read_token() -> str:
    if not sys.stdin.isatty():
        return token_file.checked(sys.stdin.readline(4096))
    return token_file.checked(getpass.getpass("Paste the head's token (~/.ray/auth_token there): "))


def _wait_for_head(run: Run, head: HostPort, token: str) -> Route | None:
    """Wait until the head answers, and return the route to it. None if told to stop.

    The route is looked up on every attempt, since a Mac may wake with another address.
    """
    last_error = ""
    while not run.stopping:
        try:
            peer = find_route(head).peer
            cluster = ask_head(peer, token)
            check_versions(cluster)
            route = find_route(cluster.head_address(peer))
        except UnreachableError as error:
            if str(error) != last_error:
                last_error = str(error)
                run.log.say(f"Waiting for the head. {last_error}")
            run.pause(POLL_S)
        else:
            return route
    return None


def _wait_until_joined(run: Run, node: RunningNode, head: HostPort, token: str) -> Cluster | None:
    """Wait until the head lists this node, and return the cluster. None if it never does."""
    deadline = time.monotonic() + START_TIMEOUT_S
    while node.process.is_running() and not run.stopping and time.monotonic() < deadline:
        cluster = _poll_head(head, token)
        if cluster and cluster.has(node.launch):
            count = len(cluster.members)
            run.log.say(f"Joined. The cluster has {count} nodes. Log: {run.log.path}")
            return cluster
        run.pause(0.5)
    return None


def _watch_membership(
    run: Run, node: RunningNode, joined: Cluster, head: HostPort, token: str
) -> None:
    """Poll the head until told to stop, or until this node is no longer in the cluster."""
    # The wall clock counts sleep, which a Mac's monotonic clock does not.
    joined_at = time.time()
    while not run.stopping:
        # A head that does not answer may be a brief network outage, which the node can survive.
        cluster = _poll_head(head, token)
        if cluster and cluster.head != joined.head:
            run.log.say("The head restarted. Rejoining.")
            return
        if cluster and not cluster.has(node.launch):
            run.log.say("The head dropped this Mac, as it does after sleep. Rejoining.")
            if time.time() - joined_at < SHORT_MEMBERSHIP_S:
                run.log.say(
                    "If this repeats, the head cannot call this Mac: check the firewall here, "
                    "Local Network permission on the head, and --node-ip."
                )
            return
        if not node.process.is_running():
            run.log.say("Ray stopped on this Mac. Rejoining.")
            return
        run.pause(POLL_S)


def _poll_head(head: HostPort, token: str) -> Cluster | None:
    """The cluster as the head describes it, or None if the head is unreachable."""
    try:
        return ask_head(head, token)
    except UnreachableError:
        return None
