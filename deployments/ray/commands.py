"""Runs Ray's own commands, patched so that they ask no public or cloud metadata address.

Usage: python -m deployments.ray.commands ray start ADDRESS [OPTIONS OF ray start]
       python -m deployments.ray.commands serve run [OPTIONS OF serve run]
"""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from subprocess import PIPE
from typing import IO, Any

import psutil
from ray._private import node, ray_constants, services

from deployments.ray import head_relay
from servicer import spawning

# All but UsageStatsHead, which asks cloud metadata addresses even when usage statistics are off.
DASHBOARD_MODULES = (
    *("DataHead", "EventHead", "JobHead", "MetricsHead", "NodeHead"),
    *("ReportHead", "ServeHead", "StateHead", "TaskEventsHead", "TrainHead"),
)
LAST_EXITS_S = 10


def start_node(address: str, options: list[str]) -> None:
    """Run `ray start` at that address, until standard input closes.

    A line on standard input cuts the node off from the head that `--address` names.
    """
    from ray.scripts import scripts

    relay = None
    for number, option in enumerate(options):
        if option.startswith("--address="):
            host, _, port = option.removeprefix("--address=").rpartition(":")
            command = [sys.executable, "-I", "-S", head_relay.__file__, host.strip("[]"), port]
            started = spawning.start_detached(command, stdin=PIPE, stdout=PIPE, bufsize=0)
            assert started.stdout
            options[number], relay = (
                f"--address={started.stdout.readline().decode().strip()}",
                started.stdin,
            )
    threading.Thread(target=_obey_input, args=(_take_input(), relay), daemon=True).start()
    # On macOS, Ray joins no cluster without this. Setting RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER
    # instead would have each of Ray's helpers seek its address toward a public DNS server.
    ray_constants.ENABLE_RAY_CLUSTER = True
    patched: Any = services
    patched.node_ip_address_from_perspective = lambda _=None: address
    patched.resolve_ip_for_localhost = lambda host: host
    # Even a disabled dashboard runs. Ray Client is one more open port, and has no streams.
    patched = node.Node
    patched.start_api_server = patched.start_ray_client_server = lambda *args, **options: None
    scripts.start.main([f"--node-ip-address={address}", "--block", *options])


def run_serve(arguments: list[str]) -> None:
    """Run Ray's `serve` command, with a dashboard that has only DASHBOARD_MODULES."""
    from ray.serve import scripts

    start_process = services.start_ray_process

    def start(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [*command, f"--modules-to-load={','.join(DASHBOARD_MODULES)}"]
        return start_process(command, process_type, *args, **options)

    services.start_ray_process = start
    scripts.cli.main(arguments, prog_name="serve")


def _take_input() -> int:
    """Move standard input to a descriptor that Ray's processes do not inherit."""
    private = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return private


def _obey_input(descriptor: int, relay: IO[bytes] | None) -> None:
    while os.read(descriptor, 1024):
        if relay:
            relay.write(b"cut\n")
    # A process that waits for a lost head may never end by itself, and an ingress holds the ports.
    descendants = psutil.Process().children(recursive=True)
    atexit.register(_kill, descendants)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(float(os.environ.get("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", 30)) + LAST_EXITS_S)
    _kill([*descendants, psutil.Process()])


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    if sys.argv[1] == "ray":
        start_node(sys.argv[3], sys.argv[4:])
    else:
        run_serve(sys.argv[2:])
