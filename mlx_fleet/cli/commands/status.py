"""`mlx-fleet status`: shows the fleet's /status report, once or continuously."""

import contextlib
import json
from collections.abc import Iterator
from time import sleep
from typing import Annotated, Any

import httpx
import typer
from rich.console import Console
from rich.live import Live

from mlx_fleet.cli.terminal.http_client import (
    DEFAULT_URL,
    FleetHttpError,
    Url,
    connected,
    fetch_report,
    print_error,
)
from mlx_fleet.cli.terminal.status_view import report_view, unreachable_view

REFRESH_S = 1.0


def status(
    url: Url = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the report as JSON; one a line with --watch.")
    ] = False,
) -> None:
    """Show the machines, their load, and recent requests. Exits with 1 unless it is serving."""
    console = Console()
    with connected(url) as client:
        report = fetch_report(client)
        if watch:
            with contextlib.suppress(KeyboardInterrupt):
                if as_json:
                    _watch_json(_reports(client, report))
                else:
                    _watch(_reports(client, report), console)
            return
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        console.print(report_view(report, width=console.width))
    if not report["serving"]:
        raise typer.Exit(1)


Reports = Iterator[dict[str, Any] | FleetHttpError]


def _reports(client: httpx.Client, first: dict[str, Any]) -> Reports:
    """Yield a report every REFRESH_S.

    An error is yielded and not raised, so that `--watch` survives a restart of the fleet.
    """
    yield first
    while True:
        sleep(REFRESH_S)
        try:
            yield fetch_report(client)
        except FleetHttpError as error:
            yield error


def _watch_json(reports: Reports) -> None:
    for report in reports:
        if isinstance(report, FleetHttpError):
            print_error(report)
        else:
            typer.echo(json.dumps(report))


def _watch(reports: Reports, console: Console) -> None:
    views = (
        unreachable_view(str(report))
        if isinstance(report, FleetHttpError)
        else report_view(report, width=console.width, height=console.height)
        for report in reports
    )
    if not console.is_terminal or console.is_dumb_terminal:
        for view in views:
            console.print(view, "")
        return
    with Live(console=console, screen=True, auto_refresh=False) as live:
        for view in views:
            live.update(view, refresh=True)
