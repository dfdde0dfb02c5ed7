"""The nodes of the Ray cluster, and tasks that run on a given one."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments.controller.runtime import Node
from deployments.ray import internals
from deployments.supervision import MOVING_LABEL, node_folder
from servicer.protocol.errors import UnavailableError

T = TypeVar("T")

ANSWER_TIMEOUT_S = 60


@functools.cache
def _remote(function: Callable[..., object], exits: bool) -> Any:
    """The function as a Ray task. Ray exports it to the cluster each time that it is made one."""
    return ray.remote(max_calls=1)(function) if exits else ray.remote(function)


def live_nodes() -> list[Node]:
    """The nodes that Ray lists as alive. This blocks."""
    # Only a node that `serve run` has started is ever resized.
    memory = {} if node_folder() else internals.current_node_memory()
    return [
        Node(
            node["NodeID"],
            _name_of(node),
            node["NodeManagerAddress"],
            int(memory.get(node["NodeID"]) or node["Resources"].get("memory", 0)),
            is_head=internals.HEAD_RESOURCE in node["Resources"],
            is_moving_in=MOVING_LABEL in node["Labels"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def _name_of(node: Mapping[str, str]) -> str:
    """The Mac's name that `up` or `join` gave, or else the host's. Ray's default is the address."""
    is_named = node["NodeName"] != node["NodeManagerAddress"]
    return node["NodeName"] if is_named else node["NodeManagerHostname"]


def head_node_id() -> str:
    heads = (n for n in ray.nodes() if internals.HEAD_RESOURCE in n["Resources"] and n["Alive"])
    return str(next(heads)["NodeID"])


def this_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def run_on(
    node: str, function: Callable[..., T], *args: object, exits: bool = False
) -> Awaitable[T]:
    """Start a Ray task on that node. With `exits`, its process then ends and frees its memory."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    task = _remote(function, exits).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy)
    running: Awaitable[T] = task.remote(*args)
    return running


def result_on(node: str, function: Callable[..., T], *args: object) -> T:
    """Run a Ray task on that node, and block until it has a result."""
    with in_plain_words():
        running: Any = run_on(node, function, *args)
        result: T = ray.get(running, timeout=ANSWER_TIMEOUT_S)
        return result


@contextlib.contextmanager
def in_plain_words() -> Iterator[None]:
    """Turn the error of a Ray task into an UnavailableError without a traceback."""
    try:
        yield
    except ray.exceptions.RayError as error:
        raise UnavailableError(str(getattr(error, "cause", "It does not answer."))) from None


@contextlib.asynccontextmanager
async def cluster_lock(name: str) -> AsyncIterator[bool]:
    """Try to take a lock. It is a placement group's name, which Ray frees when its owner dies."""
    try:
        group = await asyncio.to_thread(ray.util.placement_group, [{"memory": 1}], name=name)
    except ray.exceptions.RaySystemError:
        yield False
        return
    try:
        yield True
    finally:
        await asyncio.to_thread(ray.util.remove_placement_group, group)


def resize_node_of_serve_run() -> None:
    """Offer all the memory that models can use, and not only what was free at Ray's start."""
    if ray.is_initialized() and _was_started_by_serve_run():
        from servicer.engine.model_runner.device import model_memory

        internals.set_node_memory(this_node_id(), model_memory())


def _was_started_by_serve_run() -> bool:
    """Whether `serve run` started this node. Any other may have its memory set on purpose."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process().parents():
            if process.name() == "raylet" and (starter := process.parent()):
                words = [Path(word).name for word in starter.cmdline()]
                return "serve" in words and "run" in words[words.index("serve") :]
    return False
