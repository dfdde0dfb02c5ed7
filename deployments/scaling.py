"""How many replicas a model should have.

Serve pickles this module by value and runs it in its controller, so it imports none of ours.
"""

import functools
import math
import time
from typing import Any

import ray

STREAMS_METRIC = "streams"
FAILED_METRIC = "failed"
NODE_COUNT_TTL_S = 1.0


def desired_replicas(
    *,
    load: float,
    per_replica: float,
    low: int | str,
    high: int | str,
    fitting_nodes: int,
    failed: int = 0,
) -> int:
    least, most = (fitting_nodes if bound == "all" else int(bound) for bound in (low, high))
    wanted = max(math.ceil(load / per_replica), least)
    if wanted:
        wanted += failed  # another node may load what these could not
    # A replica that fits nowhere stays pending, and starts as soon as a large node joins.
    return min(wanted, most, fitting_nodes) or int(load > 0 or low != 0)


class FollowLoadAndNodes:
    """A Serve autoscaling policy."""

    def __init__(self, *, memory: int, per_replica: float, low: int | str, high: int | str) -> None:
        self._memory = memory
        self._rule = functools.partial(
            desired_replicas, per_replica=per_replica, low=low, high=high
        )
        self._fitting_nodes = 0
        self._counted_at = -math.inf

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        if time.monotonic() > self._counted_at + NODE_COUNT_TTL_S:
            sizes = [node["Resources"].get("memory", 0) for node in ray.nodes() if node["Alive"]]
            self._fitting_nodes = sum(size >= self._memory for size in sizes)
            self._counted_at = time.monotonic()
        # Serve's own count includes the ingress's polls, which would keep an idle model awake.
        metrics = context.aggregated_metrics or {}
        load = sum(metrics.get(STREAMS_METRIC, {}).values()) + context.total_queued_requests
        failed = round(sum(metrics.get(FAILED_METRIC, {}).values()))
        return self._rule(load=load, fitting_nodes=self._fitting_nodes, failed=failed), {}
