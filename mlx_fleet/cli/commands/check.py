"""`mlx-fleet check`."""

import re
from collections.abc import Callable
from typing import Annotated

import typer

from mlx_fleet.cli.check.probe import Json, Probe, Verdict
from mlx_fleet.cli.check.trials import Trial, trials_for
from mlx_fleet.cli.terminal.display import machines_of, place_of, printable, size
from mlx_fleet.cli.terminal.http_client import (
    DEFAULT_URL,
    EndpointError,
    Url,
    check_served,
    connected,
    fetch_report,
)

# Folders hold their owner's name, and addresses tell of the network.
_FOLDERS = re.compile(r"(?<![\w/])(?!/v\d/)(?:/[^/\n:;,|]+)+/")
_ADDRESSES = re.compile(r"\w+://\S+")


def check(
    url: Url = DEFAULT_URL,
    model: Annotated[list[str] | None, typer.Option(help="Default: every one served.")] = None,
) -> None:
    """Try the fleet's models, and print tables for a bug report. Exits with 1 if a trial fails."""
    with connected(url) as client:
        report = fetch_report(client)
        served = {entry["name"]: entry for entry in report["models"]}
        for name in model or ():
            check_served(name, served)
        machines = _machines(report)
        say = _row_writer(list(machines))
        _head(say, "Machine", "Chip", "Memory", "Versions")
        for name, machine in machines.items():
            say(name, machine["chip"], size(machine["memory_bytes"]), machine.get("versions", ""))
        typer.echo()
        _head(say, "Model", "Trial", "Result", "Detail")
        levels = set()
        for name in model or served:
            probe = Probe(client, name)
            for title, trial in trials_for(served[name]).items():
                verdict = _attempt(trial, probe)
                levels.add(verdict.level)
                say(name, title, verdict.level, verdict.detail)
            for worker in (w for w in fetch_report(client)["workers"] if w["model"] == name):
                say(name, f"on {place_of(worker)}", worker["state"], worker["detail"])
    raise typer.Exit(int("fail" in levels))


def _attempt(trial: Trial, probe: Probe) -> Verdict:
    try:
        return trial(probe)
    except EndpointError as error:
        return Verdict("fail", str(error))
    except (ValueError, LookupError) as error:
        return Verdict("fail", f"its reply cannot be read ({type(error).__name__})")


def _machines(report: Json) -> dict[str, Json]:
    busy = (machine for worker in report["workers"] for machine in machines_of(worker))
    return {machine["name"]: machine for machine in (*busy, *report["idle_machines"])}


def _head(say: Callable[..., None], *titles: str) -> None:
    say(*titles)
    typer.echo("|---" * len(titles) + "|")


def _row_writer(machines: list[str]) -> Callable[..., None]:
    """It writes a row of Markdown, in which a machine goes by a number."""
    longest_first = "|".join(map(re.escape, sorted(machines, key=len, reverse=True))) or "(?!)"
    names = re.compile(rf"(?<![\w.-])({longest_first})(?![\w-])")

    def public(text: str) -> str:
        text = _FOLDERS.sub("…/", _ADDRESSES.sub("its address", text))
        text = names.sub(lambda found: f"#{machines.index(found[1]) + 1}", text)
        return " ".join(printable(text).split()).replace("|", "\\|")

    return lambda *cells: typer.echo(f"| {' | '.join(map(public, cells))} |")
