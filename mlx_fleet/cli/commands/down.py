"""`mlx-fleet down`."""

import time
from collections.abc import Callable

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import launchd, macos
from mlx_fleet.cli.node.connection import connected, say
from mlx_fleet.cli.node.launch import Launch

PATIENCE_S = 180


def down() -> None:
    """Stop the `up` or `join` on this Mac, once running requests have ended or moved."""
    if macos.is_mac() and launchd.stop_job():
        say("Stopped the service. It starts again at boot, or with `mlx-fleet service install`.")
    elif (launch := Launch.find()) and (process := launch.process):
        say(f"Stopping `mlx-fleet {launch.command}` once running requests end.")
        process.terminate()
        _wait_until(lambda: launch.process is None)
        say("Stopped." if launch.command == "up" else "This Mac has left the fleet.")
    else:
        _remove_application()


def _remove_application() -> None:
    """Stop a fleet that `serve run` or `serve deploy` started."""
    with connected() as fleet:
        from ray import serve

        from deployments.ray import internals

        say("Stopping once running requests end.")
        names = {fleet.application, *fleet.routing_table().spec.replicas}
        internals.delete_application(fleet.application)
        _wait_until(lambda: not names & serve.status().applications.keys())
    say("Stopped. Ray itself runs until the command that started it is ended.")


def _wait_until(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not is_done():
        if time.monotonic() > deadline:
            raise CommandError(f"It has not stopped after {PATIENCE_S} s. See `mlx-fleet logs`.")
        time.sleep(0.3)
