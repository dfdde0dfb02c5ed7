"""`mlx-fleet bench`: times the engine beside mlx-lm's generator, on this Mac."""

from pathlib import Path
from typing import Annotated

import typer

from mlx_fleet.cli.config.config_file import Overrides, load_settings
from mlx_fleet.cli.node import macos
from mlx_fleet.cli.terminal.display import printable, size
from servicer.machine import this_machine
from servicer.model_names import ModelNames
from servicer.models.source import is_folder


def bench(
    model: Annotated[
        str | None,
        typer.Option(
            help="A model of the config, a Hugging Face id or a folder. Default: the first."
        ),
    ] = None,
) -> None:
    """Measure the engine beside mlx-lm's generator, and print a table for a report."""
    configs = load_settings(None, Overrides()).fleet.models
    meant = ModelNames(configs).find(model) if model else configs[0].name
    named = [config for config in configs if meant == config.name or model == config.model]
    config = (named or load_settings(None, Overrides(model=model)).fleet.models)[0]
    from mlx_fleet.cli.bench.run import run_bench

    with macos.kept_awake():
        results = run_bench(config, lambda line: typer.echo(printable(line), err=True))
    machine = this_machine()
    # A folder's path may hold its owner's name.
    name = Path(config.model).name if is_folder(config.model) else config.model
    facts = f"{name} on {machine.chip} with {size(machine.memory_bytes)}. {machine.versions}."
    for line in ("", f"{facts} {results.note}".strip(), "", *results.table()):
        typer.echo(printable(line))
