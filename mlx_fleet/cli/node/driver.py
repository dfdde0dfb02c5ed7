"""Prepares this process to join a cluster as a Ray driver, over TLS where the cluster has it."""

import os
from pathlib import Path
from typing import Any

from mlx_fleet.cli.node import tls, token_file
from mlx_fleet.cli.node.head import answers_in_clear, ask_head
from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.node.network import parse_endpoint


def prepare_driver(address: str) -> str:
    """Set Ray's TLS variables for the cluster at `address`, and return the address for `ray.init`.

    The cluster of this Mac's `up` or `join` is never tried without TLS. Any other may be one from
    `serve run`, so its head is asked. A fault is raised at once, where Ray would keep trying.
    """
    from ray import _raylet
    from ray._private import services

    if tls.tls_folder() in Path(os.environ.get("RAY_TLS_CA_CERT", "")).parents:
        os.environ["RAY_USE_TLS"] = "0"  # it was set for an earlier connection
    launch = Launch.find()
    if launch and address == "auto":
        address = launch.head
    address = services.get_ray_address_from_environment(address, None)
    if address == "local" or "://" in address:
        return address
    head = parse_endpoint(address, 0)
    is_launched_here = launch is not None and parse_endpoint(launch.head, 0).port == head.port
    has_own_certificates = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    if is_launched_here or not (has_own_certificates or answers_in_clear(head)):
        # With TLS, Ray's gRPC reports its own slow shutdown as an error at every exit.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        token = token_file.known_token()
        cluster = ask_head(head, token)
        os.environ.update(tls.tls_environment(token, (m.endpoint.host for m in cluster.members)))
        address = str(cluster.control_store(head))
    raylet: Any = _raylet
    raylet.Config.initialize("")  # Ray read its variables when it was imported
    return address
