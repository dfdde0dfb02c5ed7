"""`mlx-fleet models`: what is served, and what is on each Mac's disk."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated

import typer

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node.connection import connected, say
from mlx_fleet.cli.terminal.display import place_of, size
from mlx_fleet.cli.terminal.journal import plain
from servicer.config import FleetConfig, ModelConfig, parse_config
from servicer.protocol.errors import UnavailableError

if TYPE_CHECKING:
    from deployments.controller.placement import NodeCapacity

app = typer.Typer(help="List, fetch and delete the models on the Macs.", no_args_is_help=True)

Model = Annotated[str, typer.Argument(help="A served name, a Hugging Face id or a folder.")]
Nodes = Annotated[
    list[str] | None, typer.Option("--node", help="Only this Mac. It may be given again.")
]


@app.command("list")
def list_models() -> None:
    """Show where each model runs, and what each Mac has on its disk."""
    with connected() as fleet:
        from deployments import disks

        overview, status = fleet.overview(), fleet.call("status")
        say("Served")
        for model in status["models"]:
            places = [
                f"{place_of(worker)} ({worker['state']})"
                for worker in status["workers"]
                if worker["model"] == model["name"]
            ]
            say(f"  {model['name']}: {model['reason'] or ', '.join(places) or 'starts when asked'}")

        def describe(node: "NodeCapacity") -> str:
            found = disks.list_on(node.id, _parts(overview.config.models))
            lines = [f"\n  {size(s.size):>9}  {s.kind:<12}  {s.model}" for s in found]
            return f"On the disk of {node.name}{''.join(lines) or ': nothing'}"

        _on_each(overview.nodes, describe)


@app.command()
def pull(model: Model, nodes: Nodes = None) -> None:
    """Fetch a model ahead of time, to each Mac that may run it."""
    with connected() as fleet:
        from deployments import disks

        config = _config_of(model, fleet.overview().config)

        def fetch(node: "NodeCapacity") -> str:
            shown = None
            for progress in (p for part in config.parts for p in disks.pull_on(node.id, part)):
                if shown != (shown := int(progress * 10) * 10):
                    say(f"{node.name}: {shown}%")
            return f"{node.name} has {config.model}."

        _on_each(fleet.nodes(nodes or config.nodes), fetch)


@app.command()
def delete(model: Model, nodes: Nodes = None) -> None:
    """Free the disk that a model takes, wherever it is not in use. Your own folders stay."""
    with connected() as fleet:
        from deployments import disks
        from deployments.nodes import head_node_id

        overview, head, seen = fleet.overview(), head_node_id(), []
        wanted = _config_of(model, overview.config).model

        def free(node: "NodeCapacity") -> str:
            found = [
                s
                for s in disks.list_on(node.id, _parts(overview.config.models))
                if s.model == wanted
            ]
            found = [stored for stored in found if stored.kind != "folder"]
            seen.extend(found)
            users = _parts([a.config for a in overview.assignments if node.id in a.nodes])
            # The head reads the tokenizer of every model in the config.
            users += overview.config.models if node.id == head else []
            if found and (names := {user.name for user in users if user.model == wanted}):
                raise UnavailableError(f"It is in use, by {' and '.join(sorted(names))}.")
            for stored in found:
                disks.delete_on(node.id, stored)
            return f"{node.name}: freed {size(sum(s.size for s in found))}." if found else ""

        _on_each(fleet.nodes(nodes), free)
        if not seen:
            raise CommandError(
                plain(f"No copy of {wanted} was found. See `mlx-fleet models list`.")
            )


def _config_of(name: str, config: FleetConfig) -> ModelConfig:
    served = (model for model in config.models if name in (model.name, model.model))
    return next(served, None) or parse_config({"models": [name]}).models[0]


def _parts(configs: list[ModelConfig]) -> list[ModelConfig]:
    return [part for config in configs for part in config.parts]


def _on_each(nodes: list["NodeCapacity"], job: Callable[["NodeCapacity"], str]) -> None:
    """One Mac's failure holds up no other."""
    faults = []
    threads = ThreadPoolExecutor(16)
    for node, outcome in [(node, threads.submit(job, node)) for node in nodes]:
        try:
            if text := outcome.result():
                say(text)
        except UnavailableError as error:
            faults.append(plain(f"{node.name}: {error}"))
    if faults:
        raise CommandError("\n".join(faults))
