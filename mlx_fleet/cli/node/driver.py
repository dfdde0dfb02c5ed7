"""Prepares this process to join a cluster as a Ray driver, over TLS where the cluster has it."""

import contextlib
import os

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import tls, token_file
from mlx_fleet.cli.node.head import answers_in_clear, ask_head, control_store
from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.node.network import UnreachableError, parse_endpoint
from mlx_fleet.cli.supervisor.peer_client import exchange

_set_by_us: list[str] = []


def prepare_driver(address: str) -> str:
    """Set Ray's TLS variables for the cluster at `address`, and return the address for `ray.init`.

    Clear text is used only for a cluster that was started on this machine in another way than by
    `up` or `join`. A fault is raised at once, where Ray would keep trying.
    """
    while _set_by_us:  # for an earlier connection
        os.environ.pop(_set_by_us.pop(), None)
    launch = Launch.find()
    if launch and address == "auto":
        if not (address := launch.head):
            raise UnreachableError("This Mac is in no cluster just now. Try again in a minute.")
    elif ":" in address and "://" not in address:
        address = _head_behind(address)
    address, local_heads = control_store.find_head(address)
    if address == "local" or "://" in address:
        return address
    head = parse_endpoint(address, 0)
    is_launched_here = launch is not None and launch.head.endswith(f":{head.port}")
    has_node_here = head.port in {parse_endpoint(a, 0).port for a in local_heads}
    has_certificates = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    if is_launched_here or not (has_certificates or (has_node_here and answers_in_clear(head))):
        # With TLS, Ray's gRPC reports its own slow shutdown as an error at every exit.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        token = token_file.known_token()
        cluster = ask_head(head, token)
        variables = tls.tls_environment(token, (m.endpoint.host for m in cluster.members))
        os.environ.update(variables)
        _set_by_us.extend(variables)
        address = str(cluster.head_address(head))
    control_store.reread_environment()
    return address


def _head_behind(address: str) -> str:
    """Ray's head, if the address is that of a Mac's `up` or `join`. Or else the address."""
    with contextlib.suppress(CommandError):
        if cluster := exchange(parse_endpoint(address, 0), token_file.known_token()).cluster:
            return cluster.address
    return address
