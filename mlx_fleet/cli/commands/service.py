"""`mlx-fleet service`: runs `up` or `join` under launchd."""

import os
import sys
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from mlx_fleet.cli.commands.join import get_admitted
from mlx_fleet.cli.commands.up import (
    check_ports,
    check_settings,
    head_address,
    join_instructions,
)
from mlx_fleet.cli.config.config_file import Overrides, load_settings
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import launchd, macos, tls, token_file
from mlx_fleet.cli.node.network import HostPort, check_own_address
from mlx_fleet.cli.node.ray_node import offered_memory
from mlx_fleet.cli.supervisor.invites import JoinCode
from mlx_fleet.cli.supervisor.record_store import RecordStore
from servicer.keys import KEYS_VARIABLE

app = typer.Typer(help="Run `up` or `join` from boot, under launchd.", no_args_is_help=True)

_PROTECTED_FOLDERS = ("Desktop", "Documents", "Downloads")
_SECRET_VARIABLES = {KEYS_VARIABLE: "use api_keys_file", "HF_TOKEN": "run `hf auth login`"}


class Role(StrEnum):
    """The command that the service runs."""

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
    """Start the command now and at each boot, as in `service install join CODE`."""
    # Parse the remaining arguments as the command itself would.
    commands: Any = context.find_root().command
    params = commands.commands[command.value].make_context(command.value, list(context.args)).params
    # A code works only once, and a Mac that has joined needs none.
    words = [word for word in context.args if command is Role.UP or not JoinCode.parse(word)]
    content = launchd.job_file([command.value, *words])
    if print_only:
        typer.echo(content.decode(), nl=False)
        return
    _check_machine()

    # Fail now on anything that would otherwise fail at every boot, with nobody watching.
    offered_memory(params["memory"])
    if params["node_ip"]:
        check_own_address(params["node_ip"])
    paths = [Path.cwd(), Path(sys.prefix)]
    if command is Role.UP:
        paths += _prepare_head(params)
    else:
        get_admitted(list(params["head"] or []))
    _warn(paths)
    with RecordStore(tls.fleet_id(token_file.known_token())).editing() as state:
        state.stopped_in_boot = 0

    launchd.install_job(content)
    typer.echo(f"Installed {launchd.PLIST}. Logs are in {macos.log_folder()}.")
    if command is Role.UP:
        typer.echo(
            join_instructions(HostPort(params["node_ip"] or head_address(), params["ray_port"]))
        )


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


def _prepare_head(params: Mapping[str, Any]) -> list[Path]:
    """Check the head's config and ports, and create its token. Return the paths it will read."""
    overrides = Overrides(params["model"], params["host"], params["http_port"], params["grpc_port"])
    settings = load_settings(Path(params["config"]) if params["config"] else None, overrides)
    check_settings(settings)
    if not launchd.is_loaded():
        check_ports(settings, params["ray_port"])
    token_file.head_token()
    return [settings.path, *(Path(model.model) for model in settings.fleet.models)]


def _warn(paths: list[Path]) -> None:
    """Warn about folders and environment variables that the service will not have access to."""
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
