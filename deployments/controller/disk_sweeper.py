"""Keeps each node's disk cache to the models that the fleet serves, and to its latest flushes."""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping

from deployments.controller.runtime import ClusterRuntime
from deployments.spec import FleetSpec

logger = logging.getLogger(__name__)

RETRY_AFTER_S = 60


class DiskSweeper:
    """Sweeps a node when it joins, and whenever the models to keep or their flushes change."""

    def __init__(self, runtime: ClusterRuntime) -> None:
        self._runtime = runtime
        self._latest: dict[str, tuple[Mapping[str, str], asyncio.Task[int]]] = {}
        self._retry_at: dict[str, float] = {}

    def start(self, spec: FleetSpec, nodes: Collection[str]) -> list[asyncio.Task[int]]:
        """Start the sweeps that are due. Each task returns the bytes that it freed."""
        # A replica writes to its folder until it has stopped.
        configs = [*spec.config.models, *(r.revision.config for r in spec.replicas.values())]
        kept = {c.name: spec.flushes.get(c.name, "") for c in configs if c.disk_cache_size}
        self._latest = {node: self._latest[node] for node in nodes if node in self._latest}
        started = []
        for node in nodes:
            is_swept = node in self._latest and self._latest[node][0] == kept
            if not is_swept or time.monotonic() > self._retry_at.get(node, float("inf")):
                self._retry_at.pop(node, None)
                started.append(asyncio.create_task(self._sweep(node, kept)))
                self._latest[node] = kept, started[-1]
        return started

    async def _sweep(self, node: str, kept: Mapping[str, str]) -> int:
        try:
            return await self._runtime.sweep_disk_cache(node, kept)
        except Exception as error:
            logger.warning("A node's disk cache was not swept, and will be later: %r", error)
            self._retry_at[node] = time.monotonic() + RETRY_AFTER_S
            return 0
