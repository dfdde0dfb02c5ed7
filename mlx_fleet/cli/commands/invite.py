"""`mlx-fleet invite`."""

import typer

from mlx_fleet.cli.commands.up import join_target
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.node.network import parse_endpoint
from mlx_fleet.cli.supervisor import invites


def invite() -> None:
    """Print the line with which one more Mac joins. It works once, for ten minutes."""
    if not ((launch := Launch.find()) and launch.fleet and launch.address):
        raise CommandError("Run this on a Mac where `mlx-fleet up` or `join` is running.")
    code, own = invites.issue(launch.fleet), join_target(parse_endpoint(launch.address, 0))
    typer.echo("Run this on the new Mac within ten minutes. It works once:", err=True)
    typer.echo(f"mlx-fleet join {code}")
    typer.echo(f"If the network passes no multicast, as Tailscale does not, add: {own}", err=True)
