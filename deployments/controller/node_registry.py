"""The live machines of the cluster, each under a name of its own."""

import asyncio
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Mapping

from deployments.controller.placement import is_named
from deployments.controller.runtime import ClusterRuntime, Node
from servicer.protocol.status import Machine

logger = logging.getLogger(__name__)

# A Mac that has left counts as absent, and so as likely to return, for this long.
ABSENT_FOR_S = 900


class NodeRegistry:
    """Asks each new node who it is, and keeps a Mac's name through its restarts."""

    def __init__(
        self,
        runtime: ClusterRuntime,
        machines: Mapping[str, Machine],
        known_names: Mapping[str, str],
        announce: Callable[[str], None],
    ) -> None:
        """`machines` and `known_names` are those of the last routing table."""
        self.machines, self.known_names = dict(machines), dict(known_names)
        self._runtime, self._announce = runtime, announce
        self.live: dict[str, Node] = {}
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._unresponsive: set[str] = set()
        self._left_at: dict[str, float] = {}

    @property
    def has_unknown_nodes(self) -> bool:
        return bool(self._asking)

    @property
    def nodes(self) -> dict[str, tuple[Machine, int]]:
        """By id: each live node that has said who it is, with the memory that it offers."""
        known = self.machines.items()
        return {id: (m, self.live[id].memory_bytes) for id, m in known if id in self.live}

    @property
    def absent(self) -> list[str]:
        since = time.monotonic() - ABSENT_FOR_S
        return [n for n, at in self._left_at.items() if at > since and not self._holder_of(n)]

    async def refresh(self) -> None:
        self.live = {node.id: node for node in await self._runtime.live_nodes()}
        for id in self.machines.keys() - self.live.keys():
            name = self.machines.pop(id).name
            self._left_at[name] = time.monotonic()
            self._announce(f"{name} has left the cluster")
        for id in self.live.keys() - self.machines.keys() - self._asking.keys():
            self._asking[id] = asyncio.create_task(self._register(self.live[id]))

    async def _register(self, node: Node) -> None:
        """Name a new node. After a failure, the next refresh asks it again."""
        try:
            machine = await self._runtime.describe_node(node)
            known_as = f"{machine.name} {node.address}"
            # A Mac that comes straight back may still be listed, and then must not get a new name.
            if twin := self._holder_of(self.known_names.get(known_as, "")):
                await self._runtime.describe_node(twin)
            numbered = (f"{machine.name}-{number}" for number in itertools.count(2))
            names = itertools.chain([self.known_names.get(known_as, machine.name)], numbered)
            name = next(name for name in names if not self._holder_of(name))
            if not twin:
                self.known_names[known_as] = name
            self.machines[node.id] = dataclasses.replace(machine, name=name)
            self._announce(f"{name} has joined the cluster")
        except Exception as error:
            if node.id not in self._unresponsive:
                self._unresponsive.add(node.id)
                logger.warning("%s cannot be used yet: %r", node.name, error)
        finally:
            del self._asking[node.id]

    def _holder_of(self, name: str) -> Node | None:
        ids = (id for id, (machine, _) in self.nodes.items() if is_named(machine.name, name))
        return self.live.get(next(ids, ""))
