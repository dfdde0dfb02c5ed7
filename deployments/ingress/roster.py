"""The machines of the cluster, each under a name of its own."""

import asyncio
import dataclasses
import itertools
import logging
import time
from collections.abc import Awaitable, Callable

from deployments.controller import placement
from deployments.ledger import Ledger
from deployments.nodes import Node, describe_machine, live_nodes, run_on
from servicer.protocol.errors import NotFoundError
from servicer.protocol.status import Machine

logger = logging.getLogger(__name__)

DESCRIBE_TIMEOUT_S = 90
MISSED_FOR_S = 900


class Roster:
    def __init__(self, ledger: Ledger, note: Callable[[str], None]) -> None:
        self._ledger = ledger
        self._note = note
        self._live: dict[str, Node] | None = None
        self._greetings: dict[str, asyncio.Task[None]] = {}
        self._unresponsive: set[str] = set()
        self._left_at: dict[str, float] = {}

    @property
    def is_greeting(self) -> bool:
        return bool(self._greetings)

    @property
    def nodes(self) -> list[placement.NodeCapacity]:
        """A node counts once it has said who it is."""
        live, drained = self._live or {}, self._ledger.drained
        return [
            placement.NodeCapacity(
                id, machine.name, live[id].memory_bytes, machine.name in drained, machine.has_extra
            )
            for id, machine in self._ledger.machines.items()
            if id in live
        ]

    @property
    def absent(self) -> list[str]:
        """Those that have left of late, and were not drained for it."""
        expected = {*(node.name for node in self.nodes), *self._ledger.drained}
        since = time.monotonic() - MISSED_FOR_S
        return [name for name, at in self._left_at.items() if at > since and name not in expected]

    def drain(self, name: str, *, drained: bool) -> str:
        """Return the machine's own spelling of the name. One that is away can be resumed."""
        away = [placement.NodeCapacity("", other, 0) for other in self._ledger.drained]
        found = next((n.name for n in self.nodes + away if placement.is_named(n, name)), None)
        if found is None:
            names = ", ".join(node.name for node in self.nodes)
            raise NotFoundError(f"No Mac is named {name!r}. The fleet has {names}.")
        if drained != (found in self._ledger.drained):
            (self._ledger.drained.append if drained else self._ledger.drained.remove)(found)
            self._note(f"{found} is {'drained' if drained else 'resumed'}")
        return found

    async def refresh(self) -> None:
        self._live = {node.id: node for node in await asyncio.to_thread(live_nodes)}
        for id in self._ledger.machines.keys() - self._live.keys():
            name = self._ledger.machines.pop(id).name
            self._left_at[name] = time.monotonic()
            self._note(f"{name} has left the cluster")
        for id in self._live.keys() - self._ledger.machines.keys() - self._greetings.keys():
            self._greetings[id] = asyncio.create_task(self._greet(self._live[id]))

    def close(self) -> None:
        for task in self._greetings.values():
            task.cancel()

    async def _greet(self, node: Node) -> None:
        """After a failure the next refresh greets it again."""
        try:
            machine = await _describe(node)
            known_as = f"{machine.name} {node.address}"
            # A Mac that comes straight back may still be listed, and then must not get a new name.
            if twin := self._holder_of(self._ledger.names.get(known_as, "")):
                await _describe(twin)
            numbered = (f"{machine.name}-{number}" for number in itertools.count(2))
            names = itertools.chain([self._ledger.names.get(known_as, machine.name)], numbered)
            name = next(name for name in names if not self._holder_of(name))
            if not twin:
                self._ledger.names[known_as] = name
            self._ledger.machines[node.id] = dataclasses.replace(machine, name=name)
            self._note(f"{name} has joined the cluster")
        except Exception as error:
            if node.id not in self._unresponsive:
                self._unresponsive.add(node.id)
                logger.warning("%s cannot be used yet: %r", node.hostname, error)
        finally:
            del self._greetings[node.id]

    def _holder_of(self, name: str) -> Node | None:
        ids = (node.id for node in self.nodes if placement.is_named(node, name))
        return (self._live or {}).get(next(ids, ""))


async def _describe(node: Node) -> Machine:
    describing: Awaitable[Machine] = run_on(node.id, describe_machine)
    return await asyncio.wait_for(describing, DESCRIBE_TIMEOUT_S)
