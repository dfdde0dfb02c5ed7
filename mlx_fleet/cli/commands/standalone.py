"""`mlx-fleet standalone`: serves the same APIs on one machine, without Ray."""

from pathlib import Path
from typing import Annotated

import typer

from mlx_fleet.cli.commands import options
from mlx_fleet.cli.config.config_file import Overrides, default_path, load_settings
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import macos


def standalone(
    config: Annotated[
        Path | None, typer.Argument(help="A config file. Default: the built-in one.")
    ] = None,
    model: options.Model = None,
    host: options.Host = None,
    http_port: options.HttpPort = None,
    grpc_port: options.GrpcPort = None,
    enable_request_statistics: options.RequestStatistics = False,
) -> None:
    """Serve on this machine alone, without Ray."""
    overrides = Overrides(model, host, http_port, grpc_port, enable_request_statistics)
    settings = load_settings(config or default_path(), overrides)
    if settings.uses_tls:
        raise CommandError(
            "The standalone server has no TLS. Remove ssl_certfile from http_options and "
            "put a proxy in front, or use `mlx-fleet up`."
        )
    macos.raise_open_file_limit()

    from servicer.standalone import serve_standalone

    with macos.kept_awake():
        serve_standalone(
            settings.fleet,
            host=settings.host,
            http_port=settings.http_port,
            grpc_port=settings.grpc_port,
        )
