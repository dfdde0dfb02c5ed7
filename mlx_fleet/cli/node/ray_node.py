"""Starts a Ray node on this machine, with the settings that Macs on a home network need."""

import contextlib
import os
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from deployments.supervision import FOLDER_VARIABLE
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import macos
from mlx_fleet.cli.node.child import ChildHandles, start_child
from mlx_fleet.cli.node.network import HostPort, UnreachableError, find_route, parse_endpoint
from servicer.machine import machine_name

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
    # The log monitor closes the files of workers that have gone only when it has this many open.
    "RAY_LOG_MONITOR_MAX_OPEN_FILES": "16",
    # The head would remember far more of the workers that have gone.
    "RAY_maximum_gcs_destroyed_actor_cached_count": "200",
    "RAY_maximum_gcs_dead_worker_cached_count": "200",
    "RAY_SERVE_COMPACT_LONG_POLL_METRIC_TAGS": "1",
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
    # Wi-Fi misses the default of 0.1 s, and requests then stall.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_SERVE_MAX_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "4",
    # Serve's actors each have their own environment, and so never use a spare worker.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Ray would keep a finished task's process for each core. A rollout's tasks come with pauses.
    "RAY_num_workers_soft_limit": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "30000",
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


# Without a head, a node would exit after a minute. A command's own connection still does.
WITHOUT_HEAD = {"RAY_gcs_rpc_server_reconnect_timeout_s": str(7 * 24 * 3600)}


def installed_release() -> str:
    """The versions that the nodes of one cluster must share, as the files on disk now have them."""
    python = ".".join(platform.python_version_tuple()[:2])
    return (
        f"mlx-fleet {metadata.version('mlx-fleet')}, Ray {metadata.version('ray')}, Python {python}"
    )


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
        **WITHOUT_HEAD,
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


def start_node(
    *,
    head: HostPort,
    is_head: bool,
    address: str,
    memory: int,
    labels: Mapping[str, str],
    temp: Path,
    environment: Mapping[str, str],
) -> ChildHandles:
    """Start `ray start`. `temp` is Ray's folder, and the environment names the node's own."""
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
        f"--labels={','.join(f'{name}={value}' for name, value in labels.items())}",
        # Ports of the system's choice never clash with the entrypoints or with another node.
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--dashboard-agent-listen-port=0",
    ]
    return start_child(
        "deployments.ray.commands",
        arguments,
        environment={**environment, **drain},
        # Ray puts the working folder first on every worker's import path, and this has no code.
        folder=Path(environment[FOLDER_VARIABLE]),
    )


def forget_cluster(temp: Path) -> None:
    """Delete Ray's note of a cluster that is gone, for which a later `serve run` would wait."""
    note = temp / "ray_current_cluster"
    with contextlib.suppress(OSError, CommandError):
        try:
            find_route(parse_endpoint(note.read_text(), 0))
        except UnreachableError:
            note.unlink()
