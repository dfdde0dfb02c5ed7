"""`mlx-fleet service`: runs `up` or `join` under launchd."""

import os
import sys
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from mlx_fleet.cli.commands import options
from mlx_fleet.cli.commands.join import gain_entry
from mlx_fleet.cli.commands.up import (
    check_model_folders,
    head_address,
    join_instructions,
    listening_endpoints,
)
from mlx_fleet.cli.config.config_file import Overrides, load_settings
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import launchd, macos, token_file
from mlx_fleet.cli.node.network import HostPort, check_free_ports, check_own_address, parse_endpoint
from mlx_fleet.cli.node.ray_node import offered_memory
from servicer.keys import KEYS_VARIABLE, configured_keys

app = typer.Typer(help="Run `up` or `join` from boot, under launchd.", no_args_is_help=True)

_PROTECTED_FOLDERS = ("Desktop", "Documents", "Downloads")
_SECRET_VARIABLES = {KEYS_VARIABLE: "use api_keys_file", "HF_TOKEN": "run `hf auth login`"}


class Role(StrEnum):
    UP = "up"
    JOIN = "join"


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def install(
    context: typer.Context,
    command: Annotated[Role, typer.Argument(help="The command, followed by its own arguments.")],
    print_only: Annotated[
        bool, typer.Option("--print", help="Print the launchd file, and install nothing.")
    ] = False,
) -> None:
    """Start the command now and at each boot, as in `service install join 192.168.1.20`."""
    commands: Any = context.find_root().command
    given = commands.commands[command.value].make_context(command.value, list(context.args)).params
    pinned = []
    if command is Role.UP and not given["node_ip"]:
        # At boot there may be no network yet. A head with a named address fails and is retried,
        # where one left to choose would settle for loopback.
        given["node_ip"] = head_address()
        pinned = [f"--node-ip={given['node_ip']}"]
    content = launchd.job_file([command.value, *pinned, *context.args])
    if print_only:
        typer.echo(content.decode(), nl=False)
        return
    _check_machine()

    # What would fail at every boot, with nobody watching, fails here instead.
    offered_memory(given["memory"])
    if given["node_ip"]:
        check_own_address(given["node_ip"])
    paths = [Path.cwd(), Path(sys.prefix)]
    if command is Role.UP:
        paths += _prepare_head(given)
    else:
        gain_entry(parse_endpoint(given["head"], options.DEFAULT_RAY_PORT))
    _warn(paths)

    launchd.install_job(content)
    typer.echo(f"Installed {launchd.PLIST}. Logs are in {macos.log_folder()}.")
    if command is Role.UP:
        typer.echo(join_instructions(HostPort(given["node_ip"], given["ray_port"])))


@app.command()
def uninstall() -> None:
    """Stop the service and remove it."""
    _check_machine()
    typer.echo("Removed the service." if launchd.uninstall_job() else "No service is installed.")


def _check_machine() -> None:
    if not macos.is_mac():
        raise CommandError(
            "The service needs macOS's launchd. Elsewhere, run `mlx-fleet up` or "
            "`mlx-fleet join` under the system's own supervisor."
        )
    if os.environ.get("SUDO_USER") and os.geteuid() == 0:
        raise CommandError("Run this without sudo, so that the service runs as you. It will ask.")


def _prepare_head(given: Mapping[str, Any]) -> list[Path]:
    """Return the paths that the head will read."""
    overrides = Overrides(given["model"], given["host"], given["http_port"], given["grpc_port"])
    settings = load_settings(Path(given["config"]) if given["config"] else None, overrides)
    configured_keys(settings.fleet)
    check_model_folders(settings)
    if not launchd.is_loaded():
        check_free_ports(listening_endpoints(settings, given["ray_port"]))
    token_file.head_token()
    return [settings.path, *(Path(model.model) for model in settings.fleet.models)]


def _warn(paths: list[Path]) -> None:
    for name in _PROTECTED_FOLDERS:
        if any(path.is_relative_to(Path.home() / name) for path in paths):
            typer.echo(
                f"Warning: macOS may keep a service out of ~/{name}. Keep the installation, "
                "the config and models elsewhere, and run this from elsewhere.",
                err=True,
            )
    for variable, remedy in _SECRET_VARIABLES.items():
        if os.environ.get(variable):
            typer.echo(f"Warning: the service does not get {variable}; {remedy}.", err=True)
