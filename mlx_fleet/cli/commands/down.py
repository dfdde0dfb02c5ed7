"""`mlx-fleet down`."""

import time
from collections.abc import Callable
from typing import Annotated

import typer

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import launchd, macos, token_file
from mlx_fleet.cli.node.connection import connected, say
from mlx_fleet.cli.node.launch import Launch
from mlx_fleet.cli.node.network import HostPort, UnreachableError, parse_endpoint
from mlx_fleet.cli.supervisor.peer_client import call, exchange

PATIENCE_S = 240


def down(
    whole_fleet: Annotated[bool, typer.Option("--all", help="Stop every Mac.")] = False,
) -> None:
    """Stop the `up` or `join` on this Mac, once running requests have ended or moved."""
    if whole_fleet and (launch := Launch.find()) and launch.address:
        _stop_every_mac(launch)
        return
    if macos.is_mac() and launchd.stop_job():
        say("Stopped the service. It starts again at boot, or with `mlx-fleet service install`.")
    elif (launch := Launch.find()) and (process := launch.process):
        say(f"Stopping `mlx-fleet {launch.command}` once running requests end.")
        process.terminate()
        _wait_until(lambda: launch.process is None)
        say("Stopped. Any other Macs of the fleet go on serving.")
    else:
        _remove_application()


def _stop_every_mac(launch: Launch) -> None:
    token = token_file.known_token()
    message = exchange(parse_endpoint(launch.address, 0), token)
    macs = {parse_endpoint(s.address, 0): s.name for s in (*message.reached, message.state)}
    say(f"Stopping {', '.join(macs.values())} once running requests end.")
    missed = []
    for mac, name in macs.items():
        try:
            call(mac, token, "/stop")
        except UnreachableError:
            missed.append(name)

    def has_stopped(mac: HostPort) -> bool:
        try:
            return exchange(mac, token).state.has_stopped
        except UnreachableError:
            return True

    _wait_until(lambda: all(map(has_stopped, macs)))
    if missed:
        raise CommandError(f"{', '.join(missed)} did not answer. Run `mlx-fleet down` there.")
    say("Stopped. A Mac that is asleep or off the network now goes on when it is back.")


def _remove_application() -> None:
    """Stop a fleet that `serve run` or `serve deploy` started."""
    with connected() as fleet:
        from ray import serve

        from deployments.ray import internals

        say("Stopping once running requests end.")
        table = fleet.routing_table()
        names = {fleet.application, *table.spec.replicas, *table.ingresses}
        internals.delete_application(fleet.application)
        _wait_until(lambda: not names & serve.status().applications.keys())
    say("Stopped. Ray itself runs until the command that started it is ended.")


def _wait_until(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not is_done():
        if time.monotonic() > deadline:
            raise CommandError(f"It has not stopped after {PATIENCE_S} s. See `mlx-fleet logs`.")
        time.sleep(0.3)
