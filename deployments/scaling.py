"""How many replicas a model should have.

Serve pickles this module by value and runs it in its controller, so it imports none of ours.
"""

import math
import time
from typing import Any

import ray

STREAMS_METRIC = "streams"
NODE_COUNT_TTL_S = 1.0


def desired_replicas(
    *, load: float, per_replica: float, low: int | str, high: int | str, fitting_nodes: int
) -> int:
    least, most = (fitting_nodes if bound == "all" else int(bound) for bound in (low, high))
    wanted = max(math.ceil(load / per_replica), least)
    # A replica that fits nowhere stays pending, and starts as soon as a large node joins.
    return min(wanted, most, fitting_nodes) or int(load > 0 or low != 0)


def node_memories() -> list[float]:
    return [node["Resources"].get("memory", 0) for node in ray.nodes() if node["Alive"]]


def follow_load_and_nodes(
    context: Any, *, memory: int, per_replica: float, low: int | str, high: int | str
) -> tuple[int, dict[str, Any]]:
    state = context.policy_state
    if time.monotonic() > state.get("nodes_expire", 0):
        state["fitting_nodes"] = sum(size >= memory for size in node_memories())
        state["nodes_expire"] = time.monotonic() + NODE_COUNT_TTL_S
    # Serve's own count includes the ingress's polls, which would keep an idle model awake.
    streams = (context.aggregated_metrics or {}).get(STREAMS_METRIC, {})
    load = sum(streams.values()) + context.total_queued_requests
    desired = desired_replicas(
        load=load, per_replica=per_replica, low=low, high=high, fitting_nodes=state["fitting_nodes"]
    )
    return desired, state
