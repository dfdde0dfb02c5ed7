"""`mlx-fleet launch`: starts a coding agent against the fleet."""

import enum
import os
import shutil
from typing import Annotated

import httpx
import typer

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node.network import is_loopback
from mlx_fleet.cli.terminal.display import printable
from mlx_fleet.cli.terminal.http_client import (
    DEFAULT_URL,
    FleetHttpError,
    Url,
    address_of,
    connected,
    fetch_report,
    served_name,
)
from servicer.agents import AGENTS, KEY_VARIABLE, NO_KEY, AgentTarget

AgentName = enum.StrEnum("AgentName", list(AGENTS))  # type: ignore[misc]


def launch(
    agent: Annotated[AgentName, typer.Argument(help="The agent to start.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The agent's own arguments, after --.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Default: the first chat model.")] = None,
    only_print: Annotated[
        bool, typer.Option("--print", help="Print a command to paste, and start nothing.")
    ] = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Start Claude Code, Codex or OpenCode against the fleet. No settings file is changed."""
    with connected(url) as client:
        target, is_local = _target(client, model), is_loopback(client.base_url.host)
    chosen = AGENTS[agent]
    invocation = chosen.invocation(target)
    invocation.arguments.extend(arguments or ())
    if warning := chosen.warning(target):
        _note(f"Warning: {warning}")
    if only_print:
        typer.echo(printable(invocation.script()))
        if is_local:
            _note("For another machine, give the address that it would call with --url.")
        _note(f"If the fleet asks for a key, first run: export {KEY_VARIABLE}=KEY")
        return
    if (program := shutil.which(invocation.arguments[0])) is None:
        raise CommandError(
            f"{chosen.title} is not on the PATH. Install it: npm install -g {chosen.npm_package}"
        )
    key = os.environ.get(KEY_VARIABLE, "").strip() or NO_KEY
    os.execve(
        program, invocation.arguments, os.environ | invocation.environment | {KEY_VARIABLE: key}
    )


def _target(client: httpx.Client, model: str | None) -> AgentTarget:
    models = fetch_report(client)["models"]
    if model:
        name = served_name(client, model)
        models = [entry for entry in models if entry["name"] == name]
    # A model whose files have not been read may be the one that is meant.
    entry = next((own for own in models if own["format"] or own["task"] is None), None)
    if entry is None:
        subject = f"{model} is not a" if model else "The fleet has no"
        raise FleetHttpError(f"{subject} chat model. Add one with `mlx-fleet models add`.")
    if not entry.get("context_length"):
        cause = entry["reason"] or "the fleet runs an older release"
        raise FleetHttpError(f"The context length of {entry['name']} is not known: {cause}.")
    takes_images = "image" in entry["input_modalities"]
    return AgentTarget(address_of(client), entry["name"], entry["context_length"], takes_images)


def _note(text: str) -> None:
    typer.echo(printable(text), err=True)
