"""Keeps each node's disk cache to the models that the fleet serves, and to its latest flushes."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import ray

from deployments.nodes import run_on
from servicer.engine.kv_transfer import retention

logger = logging.getLogger(__name__)

TIMEOUT_S = 20
RETRY_AFTER_S = 60


def _sweep(owner: str, kept: Mapping[str, str]) -> int:
    return retention.sweep(owner, kept, takes_unowned=True)


_sweep_node = ray.remote(max_calls=1)(_sweep)


@dataclass(slots=True)
class _Sweep:
    kept: Mapping[str, str]
    retry_at: float = math.inf
    task: asyncio.Task[int] | None = None


class DiskSweeper:
    def __init__(self, fleet: str) -> None:
        self._owner = f"application {fleet}"
        self._latest: dict[str, _Sweep] = {}

    def start(self, nodes: Collection[str], kept: Mapping[str, str]) -> list[asyncio.Task[int]]:
        """Sweep each node that has not been swept for `kept`. A task returns the bytes freed."""
        self._latest = {node: sweep for node, sweep in self._latest.items() if node in nodes}
        started = []
        for node in nodes:
            latest = self._latest.get(node)
            if latest is None or latest.kept != kept or time.monotonic() > latest.retry_at:
                sweep = self._latest[node] = _Sweep(kept)
                sweep.task = asyncio.create_task(self._run(node, sweep))
                started.append(sweep.task)
        return started

    async def _run(self, node: str, sweep: _Sweep) -> int:
        try:
            sweeping = run_on(node, _sweep_node, self._owner, sweep.kept)
            return int(await asyncio.wait_for(sweeping, TIMEOUT_S))
        except (ray.exceptions.RayError, TimeoutError) as error:
            logger.warning("A node's disk cache was not swept, and will be later: %r", error)
            sweep.retry_at = time.monotonic() + RETRY_AFTER_S
            return 0
