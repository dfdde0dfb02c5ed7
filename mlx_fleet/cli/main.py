"""The entry point. Commands import Ray and MLX only when they run, so that help is quick."""

import os
from importlib import metadata
from typing import Annotated

import typer

from mlx_fleet.cli.commands import keys, models, service
from mlx_fleet.cli.commands.bench import bench
from mlx_fleet.cli.commands.chat import chat
from mlx_fleet.cli.commands.check import check
from mlx_fleet.cli.commands.doctor import doctor
from mlx_fleet.cli.commands.down import down
from mlx_fleet.cli.commands.drain import drain, resume
from mlx_fleet.cli.commands.invite import invite
from mlx_fleet.cli.commands.join import join
from mlx_fleet.cli.commands.launch import launch
from mlx_fleet.cli.commands.logs import logs
from mlx_fleet.cli.commands.reload import reload
from mlx_fleet.cli.commands.standalone import standalone
from mlx_fleet.cli.commands.status import status
from mlx_fleet.cli.commands.up import up
from mlx_fleet.cli.commands.usage import usage
from mlx_fleet.cli.errors import exiting_on_errors
from servicer.libraries import keep_open_file_limit

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    up,
    invite,
    join,
    down,
    reload,
    drain,
    resume,
    status,
    usage,
    logs,
    chat,
    launch,
    check,
    bench,
    doctor,
    standalone,
):
    app.command()(command)
app.add_typer(models.app, name="models")
app.add_typer(keys.app, name="keys")
app.add_typer(service.app, name="service")


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"mlx-fleet {metadata.version('mlx-fleet')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Turn a group of Apple Silicon Macs into one LLM endpoint."""


def main() -> None:
    keep_open_file_limit()
    # gRPC would print each failed TLS handshake beside our own message about it.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with exiting_on_errors():
        app(prog_name="mlx-fleet")


if __name__ == "__main__":
    main()
