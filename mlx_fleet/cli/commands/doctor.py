"""`mlx-fleet doctor`: finds what would go wrong, and says what to do about it."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from mlx_fleet.cli.commands import options
from mlx_fleet.cli.commands.join import check_release
from mlx_fleet.cli.commands.up import head_address
from mlx_fleet.cli.config.config_file import Overrides, load_settings
from mlx_fleet.cli.doctor.config_checks import check_config
from mlx_fleet.cli.doctor.finding import Finding
from mlx_fleet.cli.doctor.machine_checks import check_machine
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import token_file
from mlx_fleet.cli.node.head import Member, TokenError, ask_head
from mlx_fleet.cli.node.network import HostPort, UnreachableError, find_route, parse_endpoint
from mlx_fleet.cli.node.ray_node import offered_memory
from mlx_fleet.cli.supervisor.peer_client import exchange
from mlx_fleet.cli.terminal.command_log import plain
from servicer.config import ConfigError
from servicer.machine import machine_name

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


def doctor(
    config: options.Config = None,
    model: options.Model = None,
    memory: options.Memory = None,
    head: Annotated[
        str | None,
        typer.Option(help="Also check that this Mac's fleet answers, and the models fit."),
    ] = None,
) -> None:
    """Check the config, the memory and this Mac. Exit with 1 if something would fail."""
    endpoint = parse_endpoint(head, options.DEFAULT_RAY_PORT) if head else None
    failed = False
    for finding in _run_checks(config, model, offered_memory(memory), endpoint):
        level = typer.style(f"{finding.level:<4}", fg=_COLOURS[finding.level])
        typer.echo(f"{level}  {finding.topic:<12}  {plain(finding.message)}")
        if finding.remedy:
            typer.echo(f"{'':20}{finding.remedy}")
        failed = failed or finding.level == "fail"
    raise typer.Exit(1 if failed else 0)


def _run_checks(
    config: Path | None, model: str | None, memory: int, head: HostPort | None
) -> Iterator[Finding]:
    address = head_address()
    node_memory = []
    if head:
        try:
            route = find_route(head)
        except UnreachableError as error:
            yield Finding("fail", "Head", str(error))
        else:
            address = route.local_address
            members = yield from _check_cluster(route.peer)
            node_memory = [(member.name, member.memory) for member in members]
    if all(name != machine_name() for name, _ in node_memory):
        node_memory.append((machine_name(), memory))
    yield from check_machine(address)
    try:
        settings = load_settings(config, Overrides(model))
    except ConfigError as error:
        yield Finding("fail", "Config", str(error))
    else:
        yield from check_config(settings, node_memory, as_head=head is None)


def _check_cluster(head: HostPort) -> Generator[Finding, None, tuple[Member, ...]]:
    """Yield the findings about a head and its nodes, and return the cluster's members."""
    try:
        message = exchange(head, token := token_file.known_token())
        check_release(message)
        if message.cluster is None:
            raise CommandError(f"{head} is in no cluster just now. Try again in a minute.")
        cluster = ask_head(parse_endpoint(message.cluster.address, 0), token)
    except TokenError as error:
        yield Finding("fail", "Head", str(error), "`mlx-fleet join` asks for it, and keeps it.")
        return ()
    except CommandError as error:
        yield Finding("fail", "Head", str(error))
        return ()
    yield Finding("ok", "Head", f"{head} answers, accepts the token, and has the same versions.")
    with ThreadPoolExecutor(16) as pool:
        yield from pool.map(_check_node, cluster.members)
    return cluster.members


def _check_node(member: Member) -> Finding:
    try:
        find_route(member.endpoint)
    except UnreachableError as error:
        return Finding("fail", "Node", str(error))
    return Finding("ok", "Node", f"{member.endpoint} can be reached from here.")
