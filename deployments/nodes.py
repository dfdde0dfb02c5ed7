"""The machines of the Ray cluster."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments import ray_internals
from servicer.machine import this_machine
from servicer.protocol.status import Machine

HEAD_RESOURCE = "node:__internal_head__"


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    hostname: str
    address: str
    # What Ray may hand out, which `up` and `join` set to what models can use.
    memory_bytes: int


def live_nodes() -> list[Node]:
    """This blocks."""
    return [
        Node(
            node["NodeID"],
            node["NodeManagerHostname"],
            node["NodeManagerAddress"],
            int(node["Resources"].get("memory", 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def head_node_id() -> str:
    heads = (node for node in ray.nodes() if HEAD_RESOURCE in node["Resources"] and node["Alive"])
    return str(next(heads)["NodeID"])


def this_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def resize_node_of_serve_run() -> None:
    """Ray sizes the node of a plain `serve run` by what is free then."""
    if ray.is_initialized() and _was_started_by_serve_run():
        from servicer.engine.model_runner.device import model_memory

        ray_internals.set_node_memory(this_node_id(), model_memory())


def _was_started_by_serve_run() -> bool:
    """Any other node may have been given its memory on purpose."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process().parents():
            if process.name() == "raylet" and (starter := process.parent()):
                words = [Path(word).name for word in starter.cmdline()]
                return "serve" in words and "run" in words[words.index("serve") :]
    return False


def run_on(node: str, function: Any, *args: Any) -> Any:
    """Start a Ray task on the node with that id and no other."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return function.options(num_cpus=0, max_retries=0, scheduling_strategy=strategy).remote(*args)


@ray.remote(max_calls=1)
def describe_machine() -> Machine:
    return this_machine()
