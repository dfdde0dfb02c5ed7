"""Starts and stops this machine's Ray node, with the settings that Macs on a home network need."""

import contextlib
import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import macos, tls
from mlx_fleet.cli.node.child import ChildProcess
from mlx_fleet.cli.node.network import HostPort
from mlx_fleet.cli.node.run import Run
from servicer.machine import machine_name

VERSION_LABEL = "mlx-fleet/version"
LAUNCH_LABEL = "mlx-fleet/launch"
CLUSTER_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

START_TIMEOUT_S = 180
DRAIN_S = 30
MAX_SOCKET_PATH_BYTES = 103
_LONGEST_SOCKET = "/ray2/session_2000-01-01_00-00-00_000000_0000000/sockets/plasma_store.9"

# The user's own environment overrides these.
DEFAULTS = {
    # A sleeping Mac leaves the cluster after about 15 s instead of 60.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "5",
    "RAY_worker_niceness": "0",
    "RAY_ROTATION_MAX_BYTES": str(10 * 1024**2),
    "RAY_ROTATION_BACKUP_COUNT": "3",
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
    # Wi-Fi misses the default of 0.1 s, and requests then stall.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_SERVE_MAX_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "4",
    # Serve's actors each have their own environment, and so never use a spare worker.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Ray's own metrics are one more port with no guard. The fleet has /metrics.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray would take two request_stats events for repeats of one line.
    "RAY_DEDUP_LOGS": "0",
    # Serve's own channels would otherwise go through the user's http_proxy.
    "grpc_proxy": "",
}


@dataclass(frozen=True, slots=True)
class RunningNode:
    """This machine's Ray node, while it runs."""

    process: ChildProcess
    # Tells this node from others in the head's list, and from its own earlier lives.
    launch: str
    environment: dict[str, str]
    # An empty folder. Ray puts the working folder first on every worker's import path.
    folder: Path


def fleet_version() -> str:
    """This installation's version, in the characters that a Ray label may hold."""
    return re.sub(r"[^\w.-]", "-", metadata.version("mlx-fleet"))


def temp_root() -> Path:
    """Where Ray keeps sockets and logs. A Mac's own $TMPDIR is too long for a socket's path."""
    root = Path(os.environ.get("RAY_TMPDIR") or "/tmp").absolute()
    room = MAX_SOCKET_PATH_BYTES - len(_LONGEST_SOCKET)
    if len(os.fsencode(root)) > room:
        raise CommandError(
            f"RAY_TMPDIR ({root}) is too long for the sockets that Ray puts below it. "
            f"Unset it, or choose a path of at most {room} bytes."
        )
    return root


def node_environment(token_file: Path) -> dict[str, str]:
    dropped = ("RAY_ADDRESS", "RAY_AUTH_TOKEN")
    return {
        **DEFAULTS,
        **{name: value for name, value in os.environ.items() if name not in dropped},
        "RAY_TMPDIR": str(temp_root()),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token_file),
        # deployments.ray.commands allows a cluster in the one process that asks.
        CLUSTER_VARIABLE: "0",
    }


def offered_memory(asked: int | None) -> int:
    if asked is not None and asked > (total := macos.total_memory()):
        raise CommandError(f"--memory is more than this machine's {total / macos.GIB:.1f} GiB.")
    if asked is not None:
        return asked
    from servicer.engine.model_runner.device import model_memory

    return model_memory()


@contextlib.contextmanager
def running_node(
    run: Run,
    *,
    head: HostPort,
    is_head: bool,
    address: str,
    memory: int,
    token: str,
    environment: Mapping[str, str],
) -> Iterator[RunningNode]:
    certificates = tls.tls_environment(token, [address])
    tls.write_shell_script(certificates)
    environment = {**environment, **certificates}
    launch = secrets.token_hex(8)
    # Two nodes in one folder would each relay the other's logs.
    beside_head = not is_head and address == head.host
    temp = Path(environment["RAY_TMPDIR"]) / ("ray2" if beside_head else "ray")
    # By the time that the head stops, Serve has already drained.
    drain = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0" if is_head else str(DRAIN_S)}
    role = ["--head", f"--port={head.port}", "--no-monitor"] if is_head else [f"--address={head}"]
    arguments = [
        *("ray", "start", address),
        *role,
        f"--memory={memory}",
        f"--node-name={machine_name()}",
        # Ray would reserve up to 2 GiB for objects, and tokens need little.
        f"--object-store-memory={macos.GIB // 2}",
        f"--temp-dir={temp}",
        f"--labels={VERSION_LABEL}={fleet_version()},{LAUNCH_LABEL}={launch}",
        # Ports of the system's choice never clash with the entrypoints or with another node.
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--dashboard-agent-listen-port=0",
    ]
    with tempfile.TemporaryDirectory(prefix="mlx-fleet-", ignore_cleanup_errors=True) as folder:
        process = ChildProcess(
            "deployments.ray.commands",
            arguments,
            environment={**environment, **drain},
            folder=Path(folder),
            on_line=run.log.record,
        )
        try:
            yield RunningNode(process, launch, dict(environment), Path(folder))
        finally:
            process.stop(grace_s=5 if is_head else DRAIN_S + 5, force_stop=lambda: run.force_stop)
            _forget_cluster(temp / "ray_current_cluster", head)


def _forget_cluster(note: Path, head: HostPort) -> None:
    """Delete Ray's note of the cluster, for which a later `serve run` would otherwise wait."""
    with contextlib.suppress(OSError):
        if note.read_text().strip() == str(head):
            note.unlink()
