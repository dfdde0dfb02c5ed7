"""What serve_config.yaml names.

The imports are late so that a client needs neither their time nor the name `deployments`.
"""

from collections.abc import Mapping
from typing import Any


def build_app(args: Mapping[str, Any]) -> Any:
    """The Ray Serve application for the `args` of serve_config.yaml."""
    from deployments.ray.application import build_application
    from deployments.ray.internals import blank_out_of_serves_log
    from servicer.config import parse_config
    from servicer.config_values import as_list

    # First, because a config that is refused has been logged too.
    blank_out_of_serves_log([key for key in as_list(args.get("api_keys")) if isinstance(key, str)])
    return build_application(parse_config(args))


def add_grpc_services(servicer: Any, server: Any) -> None:
    """For `grpc_options.grpc_servicer_functions`."""
    from deployments.ray.grpc_binding import add_to_proxy

    add_to_proxy(server)
