"""Lays out a status report for a terminal. Every string goes in as Text, never as markup."""

import math
import time
from collections.abc import Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mlx_fleet.cli.terminal.display import (
    NOTHING,
    duration,
    layer_range,
    machine_names,
    machines_of,
    plural,
    printable,
    size,
    speed,
)
from servicer.model_names import short_name

Json = dict[str, Any]

COLOURS = {
    "serving": "green",
    "finished": "green",
    "downloading": "cyan",
    "loading": "cyan",
    "running": "cyan",
    "suspect": "yellow",
    "refused": "yellow",
    "failed": "red",
}
LEVELS = "▁▂▃▄▅▆▇"
RECENT_S = 10
EVENTS = 4
REQUESTS = 8
# Narrower terminals leave out the columns that matter least.
WIDE = 110
ELASTIC = ("Machine", "Chip", "Model", "Key", "Served by", "Event")


def report_view(report: Json, *, width: int, height: int | None = None) -> RenderableType:
    """With a height, the list of requests takes the lines that the rest leaves."""
    notes, events = _notes(report), report["events"][-EVENTS:]
    machines = _machines(report, wide=width >= WIDE)
    models = _text(", ".join(map(_model_name, report["models"])))
    parts: list[RenderableType] = [_headline(report), models, "", _plots(report["history"], width)]
    if machines.row_count:
        parts += ["", machines]
    if notes:
        parts += ["", *notes]
    callers = report.get("callers", [])
    caller_lines = len(callers) + 2 if any(caller["name"] for caller in callers) else 0
    if caller_lines:
        parts += ["", _callers(callers)]
    count = REQUESTS
    if height is not None:
        count = max(height - 12 - machines.row_count - len(notes) - len(events) - caller_lines, 1)
    if records := report["recent_requests"][:count]:
        several = len(report["models"]) > 1
        parts += ["", _requests(records, wide=width >= WIDE, has_several_models=several)]
    if events:
        parts += ["", _events(events)]
    return Group(*parts)


def unreachable_view(reason: str) -> RenderableType:
    return Group(Text.assemble(("mlx-fleet  ", "bold"), ("● unreachable", "red")), _text(reason))


def _headline(report: Json) -> Text:
    if report["serving"]:
        health = ("● partly serving", "yellow") if report["reason"] else ("● serving", "green")
    else:
        health = ("● not serving", "red" if report["failed"] else "yellow")
    names = {machine["name"] for worker in report["workers"] for machine in machines_of(worker)}
    facts = [
        plural(len(names) + len(report["idle_machines"]), "machine"),
        plural(report["active_requests"], "open request"),
        f"up {duration(max(report['uptime_s'], 1))}",
    ]
    return Text.assemble(("mlx-fleet  ", "bold"), health, ("  " + " · ".join(facts), "dim"))


def _plots(history: Json, width: int) -> Table:
    rates, waits = history["tokens_per_s"], history["time_to_first_token_s"]
    recent = rates[-RECENT_S // history["step_s"] :]
    rate = sum(recent) / len(recent)
    latest = next((wait for wait in reversed(waits) if wait is not None), None)
    columns = min(max(width - 34, 10), len(rates) // 2)
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim")
    grid.add_column(style="bold", justify="right")
    span = Text(duration(len(rates) * history["step_s"]), "dim")
    throughput = f"{speed(rate) if rate else 0} tok/s"
    grid.add_row("Throughput", throughput, _spark(rates, columns, "blue"), span)
    grid.add_row("First token", duration(latest), _spark(waits, columns, "magenta"), span)
    return grid


def _spark(values: Sequence[float | None], columns: int, colour: str) -> Text:
    """The whole history in `columns` characters, each the mean of its share."""
    means = []
    for column in range(columns):
        share = values[column * len(values) // columns : (column + 1) * len(values) // columns]
        known = [value for value in share if value is not None]
        means.append(sum(known) / len(known) if known else 0)
    top = max(means)
    line = Text(no_wrap=True)
    for mean in means:
        if mean:
            line.append(LEVELS[math.ceil(mean / top * len(LEVELS)) - 1], colour)
        else:
            line.append("·", "dim")
    return line


def _machines(report: Json, *, wide: bool) -> Table:
    rows = [row for worker in report["workers"] for row in _worker_rows(worker)]
    rows += [_machine_cells(m) | {"State": _text("idle", "dim")} for m in report["idle_machines"]]
    if wide:
        return _table(
            rows, ["Machine", "Chip", "Model", "State"], ["Run", "Wait", "Tok/s", "Prefill", "KV"]
        )
    second = "Model" if len(report["models"]) > 1 else "Chip"
    return _table(rows, ["Machine", second, "State"], ["Run", "Wait", "Tok/s", "KV"])


def _machine_cells(machine: Json) -> dict[str, Text]:
    return {
        "Machine": _text(machine["name"], "bold"),
        "Chip": _text(f"{machine['chip'].removeprefix('Apple ')}, {size(machine['memory_bytes'])}"),
    }


def _worker_rows(worker: Json) -> list[dict[str, Text]]:
    """A split model has a row for the whole, and one for each of its Macs."""
    row = _worker_row(worker)
    if not (shards := worker.get("shards")):
        return [row]
    rows = [
        row
        | {
            "Machine": _text(machine_names(worker), "bold"),
            "Chip": _text(plural(len(shards), "Mac")),
        }
    ]
    for shard in shards:
        cells = _machine_cells(shard["machine"])
        name, layers = Text("  ") + cells["Machine"], _text(layer_range(shard["layers"]), "dim")
        rows.append(cells | {"Machine": name, "State": layers})
    return rows


def _worker_row(worker: Json) -> dict[str, Text]:
    state, progress, load = worker["state"], worker["progress"], worker["load"]
    label = state if progress is None else f"{state} {int(100 * progress)}%"
    row = _machine_cells(worker["machine"]) | {
        "Model": _text(short_name(worker["model"])),
        "State": _text(label, COLOURS.get(state, "dim")),
    }
    if state not in ("serving", "suspect", "draining"):
        return row
    budget = load["kv_budget_bytes"]
    return row | {
        "Run": _text(str(load["running"])),
        "Wait": _text(str(load["waiting"])),
        "Tok/s": _text(speed(load["decode_tokens_per_s"])),
        "Prefill": _text(speed(load["prefill_tokens_per_s"])),
        "KV": _text(f"{load['kv_bytes'] / budget:.0%}" if budget else NOTHING),
    }


def _model_name(model: Json) -> str:
    return f"{model['name']} ({model['format']} format)" if model.get("format") else model["name"]


def _notes(report: Json) -> list[Text]:
    """Why a model or a worker is not serving, or not serving well."""
    notes = [
        _text(f"{model['name']}: {model['reason']}", "red" if model["failed"] else "yellow")
        for model in report["models"]
        if not model["serving"]
    ]
    notes += [
        _text(f"{model['name']}: {model['warning']}", "yellow")
        for model in report["models"]
        if model.get("warning")
    ]
    notes += [_text(f"{name} is drained", "dim") for name in report.get("drained", ())]
    notes += [_text(f"{name} has left", "yellow") for name in report.get("absent", ())]
    return notes + [
        _text(
            f"{machine_names(worker)}: {worker['detail']}",
            "red" if worker["state"] == "failed" else "yellow",
        )
        for worker in report["workers"]
        if worker["detail"]
    ]


def _requests(records: Sequence[Json], *, wide: bool, has_several_models: bool) -> Table:
    rows = [
        {
            "Time": _clock(record["request_received_timestamp_s"]),
            "Request": _text(record["request_id"][:8]),
            "Key": _text(record.get("caller") or NOTHING),
            "Model": _text(short_name(record["model"]) or NOTHING),
            "Entrypoint": _text(record["front"]),
            "Outcome": _text(record["outcome"], COLOURS.get(record["outcome"], "dim")),
            "Served by": _text(
                (" → " if record["failovers"] else ", ").join(record["nodes"])
                or record["error"]
                or NOTHING
            ),
            "Prompt": _text(f"{record['prompt_tokens']:,}"),
            "Cached": _text(f"{int(100 * record['cache_hit_rate'])}%"),
            "Output": _text(f"{record['completion_tokens']:,}"),
            "Queued": _text(duration(record["queued_s"])),
            "First": _text(duration(record["time_to_first_token_s"])),
            "Tok/s": _text(speed(record["decode_tokens_per_s"])),
        }
        for record in records
    ]
    # A column that would say the same in every row is left out.
    who = ["Key"] if any(record.get("caller") for record in records) else []
    who += ["Model"] if has_several_models else []
    if wide:
        figures = ["Prompt", "Cached", "Output", "Queued", "First", "Tok/s"]
        return _table(
            rows, ["Time", "Request", *who, "Entrypoint", "Outcome", "Served by"], figures
        )
    words = ["Time", *who, "Outcome", "Served by"]
    return _table(rows, words, ["Prompt", "Cached", "Output", "First"])


def _callers(callers: Sequence[Json]) -> Table:
    rows = [
        {
            "Key": _text(caller["name"] or "No name", "" if caller["name"] else "dim"),
            "Requests": _text(f"{sum(caller['requests'].values()):,}"),
            "Failed": _text(f"{caller['requests']['failed'] + caller['requests']['refused']:,}"),
            "Prompt": _text(f"{caller['prompt_tokens']:,}"),
            "Output": _text(f"{caller['completion_tokens']:,}"),
        }
        for caller in callers
    ]
    return _table(rows, ["Key"], ["Requests", "Failed", "Prompt", "Output"])


def _events(events: Sequence[Json]) -> Table:
    rows = [
        {"Time": _clock(event["timestamp_s"]), "Event": _text(event["message"])}
        for event in reversed(events)
    ]
    return _table(rows, ["Time", "Event"], [])


def _table(rows: Sequence[dict[str, Text]], words: list[str], figures: list[str]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in words:
        # When the table is too wide, rich takes the room from the columns that may wrap.
        table.add_column(name, no_wrap=name not in ELASTIC)
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True)
    for row in rows:
        cells = [row.get(name, Text()) for name in words + figures]
        for name, cell in zip(words, cells, strict=False):
            cell.no_wrap = name != "Event"
        table.add_row(*cells)
    return table


def _clock(timestamp_s: float) -> Text:
    return Text(time.strftime("%H:%M:%S", time.localtime(timestamp_s)), "dim")


def _text(text: str, style: str = "") -> Text:
    return Text(printable(" ".join(text.split())), style)
