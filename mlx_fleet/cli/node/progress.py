"""Follows the application through /status, and says what has changed."""

from dataclasses import dataclass
from typing import Any

import httpx

from mlx_fleet.cli.config.config_file import Settings
from mlx_fleet.cli.node.network import LOOPBACK, HostPort
from mlx_fleet.cli.terminal.display import machine_names
from servicer.protocol.status import Health

_EVERY_ADDRESS = {"0.0.0.0": LOOPBACK, "::": "::1"}


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The part of one status report that `up` follows."""

    is_ready: bool
    # It counts as failed only when every model has.
    health: Health
    # A line for each worker, by its id.
    workers: dict[str, str]
    is_loading: bool
    is_busy: bool


def base_url(settings: Settings, *, outside_address: str | None = None) -> str:
    """The HTTP entrypoint as this machine reaches it, or as others do at `outside_address`."""
    host = settings.host
    if host in _EVERY_ADDRESS:
        host = outside_address or _EVERY_ADDRESS[host]
    return f"{'https' if settings.uses_tls else 'http'}://{HostPort(host, settings.http_port)}"


def connect(settings: Settings, keys: list[str]) -> httpx.Client:
    return httpx.Client(
        base_url=base_url(settings),
        headers={b"x-api-key": keys[0].encode()} if keys else None,
        timeout=3,
        trust_env=False,
        # The server is on this machine, under an address that its certificate need not name.
        verify=False,
    )


def look(client: httpx.Client) -> Snapshot | None:
    """The fleet's status, or None while Ray's proxy still refuses or says 404."""
    try:
        status = client.get("/status").json()
        failed = all(model["failed"] for model in status["models"])
        health, workers = Health(status["serving"], status["reason"], failed), status["workers"]
    except (httpx.HTTPError, ValueError, KeyError, TypeError):
        return None
    return Snapshot(
        status["ready"],
        health,
        describe(workers),
        any(worker["state"] in ("downloading", "loading") for worker in workers),
        any(worker["load"]["running"] or worker["load"]["waiting"] for worker in workers),
    )


def describe(workers: list[dict[str, Any]]) -> dict[str, str]:
    return {worker["worker_id"]: _line(worker) for worker in workers}


def changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    gone = [f"{line.partition(': ')[0]}: stopped" for id, line in before.items() if id not in after]
    return gone + [line for id, line in after.items() if before.get(id) != line]


def _line(worker: dict[str, Any]) -> str:
    line = f"{worker['model']} on {machine_names(worker)}: {worker['state']}"
    if worker["state"] == "downloading" and worker["progress"] is not None:
        # Steps of a tenth keep a long download to ten lines.
        return f"{line} {int(worker['progress'] * 10) * 10}%"
    return f"{line} ({worker['detail']})" if worker["detail"] else line
