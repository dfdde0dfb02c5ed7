"""`mlx-fleet usage`: shows who has used which model, and how much."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from mlx_fleet.cli.terminal.display import printable
from mlx_fleet.cli.terminal.http_client import DEFAULT_URL, Url, call, connected, fetch_report

TITLES = {
    "requests": "Requests",
    "prompt_tokens": "Prompt",
    "cached_tokens": "Cached",
    "completion_tokens": "Output",
}
NO_NAME = "(no name)"


def usage(
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="A day (2026-12-01), a month (2026-12) or a number of days (7d). "
            "Default: the start of the month.",
        ),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="The last day or month. Default: today.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a row for each day, key and model, as JSON.")
    ] = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Show the requests and tokens of each key and model, over all Macs."""
    period = {
        name: value for name, value in (("since", since), ("until", until)) if value is not None
    }
    with connected(url) as client:
        fetch_report(client)
        with call(client, "GET", "v1/usage", params=period) as response:
            report = json.loads(response.read())
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    elif report["data"]:
        typer.echo(f"Usage from {report['since']} to {report['until']}. Prompt includes Cached.")
        Console().print(_table(report))
    else:
        typer.echo(f"No usage from {report['since']} to {report['until']}.")


def _table(report: dict[str, Any]) -> Table:
    sums = defaultdict[tuple[str, str], Counter[str]](Counter)
    for row in report["data"]:
        sums[row["caller"] or NO_NAME, row["model"]].update({name: row[name] for name in TITLES})
    names = (Column(title, overflow="fold") for title in ("Key", "Model"))
    numbers = (Column(title, justify="right", no_wrap=True) for title in TITLES.values())
    table = Table(*names, *numbers, box=None, pad_edge=False)

    def add_row(labels: tuple[str, str], counts: Mapping[str, int], style: str = "") -> None:
        cells = (Text(printable(label)) for label in labels)
        table.add_row(*cells, *(f"{counts[name]:,}" for name in TITLES), style=style)

    for labels, counts in sorted(sums.items()):
        add_row(labels, counts)
    add_row(("Total", ""), report["total"], "bold")
    return table
