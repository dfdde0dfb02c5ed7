"""The machines of the Ray cluster."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from servicer.machine import this_machine
from servicer.status import Machine


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    hostname: str
    # What Ray may hand out, which `up` and `join` set to what models can use.
    memory_bytes: int


def live_nodes() -> list[Node]:
    """This blocks."""
    return [
        Node(node["NodeID"], node["NodeManagerHostname"], int(node["Resources"].get("memory", 0)))
        for node in ray.nodes()
        if node["Alive"]
    ]


def this_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def this_node_memory() -> int:
    return next(node.memory_bytes for node in live_nodes() if node.id == this_node_id())


def run_on(node: Node, function: Any, *args: Any) -> Any:
    """Start a Ray task on that node and no other."""
    strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
    return function.options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote(*args)


@ray.remote(max_calls=1)
def describe_machine() -> Machine:
    return this_machine()
