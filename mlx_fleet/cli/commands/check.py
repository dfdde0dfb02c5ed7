"""`mlx-fleet check`: smoke-tests a running fleet, and prints a report that is safe to share."""

import re
from collections.abc import Callable
from typing import Annotated

import typer

from mlx_fleet.cli.check.probe import Json, Probe, Verdict
from mlx_fleet.cli.check.smoke_tests import SmokeTest, smoke_tests_for
from mlx_fleet.cli.terminal.display import machine_names, machines_of, printable, size
from mlx_fleet.cli.terminal.http_client import (
    DEFAULT_URL,
    FleetHttpError,
    Url,
    connected,
    fetch_report,
    served_name,
)

# These are redacted: a folder's path may hold its owner's name, and a URL reveals the network.
_FOLDERS = re.compile(r"(?<![\w/])(?!/v\d/)(?:/[^/\n:;,|]+)+/")
_ADDRESSES = re.compile(r"\w+://\S+")


def check(
    url: Url = DEFAULT_URL,
    model: Annotated[list[str] | None, typer.Option(help="Default: every one served.")] = None,
) -> None:
    """Test the fleet's models, and print tables for a bug report. Exits with 1 if a test fails."""
    with connected(url) as client:
        report = fetch_report(client)
        served = {entry["name"]: entry for entry in report["models"]}
        names = [served_name(client, name) for name in model] if model else list(served)
        machines = _machines(report)
        print_row = _row_printer(list(machines))
        _print_header(print_row, "Machine", "Chip", "Memory", "Versions")
        for name, machine in machines.items():
            print_row(
                name, machine["chip"], size(machine["memory_bytes"]), machine.get("versions", "")
            )
        typer.echo()
        _print_header(print_row, "Model", "Test", "Result", "Detail")
        levels = set()
        for name in names:
            probe = Probe(client, name)
            for title, test in smoke_tests_for(served[name]).items():
                verdict = _run_test(test, probe)
                levels.add(verdict.level)
                print_row(name, title, verdict.level, verdict.detail)
            for worker in fetch_report(client)["workers"]:
                if worker["model"] == name:
                    print_row(
                        name, f"on {machine_names(worker)}", worker["state"], worker["detail"]
                    )
    raise typer.Exit(1 if "fail" in levels else 0)


def _run_test(test: SmokeTest, probe: Probe) -> Verdict:
    try:
        return test(probe)
    except FleetHttpError as error:
        return Verdict("fail", str(error))
    except (ValueError, LookupError) as error:
        return Verdict("fail", f"its reply cannot be read ({type(error).__name__})")


def _machines(report: Json) -> dict[str, Json]:
    busy = (machine for worker in report["workers"] for machine in machines_of(worker))
    return {machine["name"]: machine for machine in (*busy, *report["idle_machines"])}


def _print_header(print_row: Callable[..., None], *titles: str) -> None:
    print_row(*titles)
    typer.echo("|---" * len(titles) + "|")


def _row_printer(machines: list[str]) -> Callable[..., None]:
    """A function that prints one row of a Markdown table.

    It redacts folders and URLs, and replaces each machine's name with a number.
    """
    longest_first = "|".join(map(re.escape, sorted(machines, key=len, reverse=True))) or "(?!)"
    names = re.compile(rf"(?<![\w.-])({longest_first})(?![\w-])")

    def redact(text: str) -> str:
        text = _FOLDERS.sub("…/", _ADDRESSES.sub("its address", text))
        text = names.sub(lambda found: f"#{machines.index(found[1]) + 1}", text)
        return " ".join(printable(text).split()).replace("|", "\\|")

    def print_row(*cells: str) -> None:
        typer.echo(f"| {' | '.join(map(redact, cells))} |")

    return print_row
