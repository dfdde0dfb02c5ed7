"""The router: the Backend that sends requests to the replicas of a routing table."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from dataclasses import dataclass

from deployments.router.endpoint import Endpoint
from deployments.router.failover import Failover, HandOver
from deployments.router.fair_queue import FairQueue
from deployments.spec import ReplicaSpec, RevisionKey
from deployments.status import RouterDemand, RoutingTable
from deployments.worker.api import WorkerClient
from servicer.protocol.backend import EngineOutput, EngineRequest, GenerateRequest
from servicer.protocol.errors import UnavailableError
from servicer.protocol.status import FleetStatus, Health, Rollout, WorkerStatus

# An agent's next request follows its last at once, and the gap is no reason to unload its model.
DEMAND_WINDOW_S = 2.0
STARTING = Health(False, "waiting for a worker to start")
REPLACED = Health(False, "it has been changed or removed", is_hopeless=True)
MOVED = Health(False, "this Mac has just moved to a new cluster. Try again", is_hopeless=True)


@dataclass(frozen=True, slots=True)
class Retirement:
    """The orders for a router whose Mac has started a node in another cluster."""

    node: str
    # What the workers on that node may hold together, if their requests fit in that.
    memory_bytes: int
    evicts: bool = False
    # Whether new requests go to the other node, so that none should wait for a replica here.
    is_superseded: bool = False
    # Runs a sequence on the other node, if this one is left with no replica for it.
    hand_over: HandOver | None = None


class Router:
    """Routes by the latest table that it was given. It needs no controller to go on serving."""

    def __init__(
        self,
        connect: Callable[[ReplicaSpec], WorkerClient],
        flush_disk_caches: Callable[[str], Awaitable[int]],
    ) -> None:
        self.id = uuid.uuid4().hex
        # It takes effect with the next `apply`.
        self.retirement: Retirement | None = None
        self._connect, self._flush_disk_caches = connect, flush_disk_caches
        self._table: RoutingTable | None = None
        self._endpoints: dict[str, Endpoint] = {}
        self._failovers: dict[RevisionKey, Failover] = {}
        self._open = Counter[str]()
        # By digest: the open sequences of each adapter.
        self._adapters = Counter[str]()
        # By model and count: the last time that the model had so many open sequences.
        self._peaks: dict[tuple[str, int], float] = {}
        self._used_at: dict[str, float] = {}

    async def apply(self, table: RoutingTable) -> None:
        """Route by this table from now on."""
        self._table, replicas = table, table.spec.replicas
        live = {
            revision.key: (revision, table.models[name].health)
            for name, model in table.spec.models.items()
            for revision in (model.serving, model.wanted)
            if revision
        }
        for revision in (*(r.revision for r in replicas.values()), *(r for r, _ in live.values())):
            if revision.key not in self._failovers:
                queue = FairQueue(revision.config.name)
                self._failovers[revision.key] = Failover(queue, revision.config.cache_namespace)
        gone = [self._endpoints.pop(id) for id in self._endpoints.keys() - replicas.keys()]
        for id, replica in replicas.items():
            if id not in self._endpoints:
                on_change = self._failovers[replica.revision.key].queue.note_change
                self._endpoints[id] = Endpoint(
                    replica, self._connect(replica), self.id, on_change, self._adapters
                )
            self._endpoints[id].spec = replica
        self._cap_memory()
        for key, failover in list(self._failovers.items()):
            queue = failover.queue
            queue.endpoints = [e for e in self._endpoints.values() if e.spec.revision.key == key]
            queue.health = live[key][1] if key in live else REPLACED
            if self.retirement and self.retirement.is_superseded:
                queue.health = MOVED
            macs = {r.machine.name for e in queue.endpoints for r in e.spec.ranks} | {*table.absent}
            queue.capacities = {mac: n for mac, n in queue.capacities.items() if mac in macs}
            queue.note_change()
            if key not in live and not queue.endpoints:
                del self._failovers[key]
        await asyncio.gather(*(endpoint.detector.close() for endpoint in gone))

    def demand(self, revisions: Collection[RevisionKey], opening: Collection[str]) -> RouterDemand:
        """The report for the controller. The arguments come from this router's Service."""
        since = time.monotonic() - DEMAND_WINDOW_S
        self._peaks = {peak: at for peak, at in self._peaks.items() if at > since}
        sequences = dict(self._open)
        for model, count in self._peaks:
            sequences[model] = max(count, sequences.get(model, 0))
        uses = {id: endpoint.use() for id, endpoint in self._endpoints.items()}
        version = self._table.spec.version if self._table else 0
        bound, used_at = frozenset(revisions), dict(self._used_at)
        return RouterDemand(self.id, version, sequences, bound, uses, frozenset(opening), used_at)

    def routes(self, key: RevisionKey) -> bool:
        """Whether the revision still has a replica, or would get one."""
        return key in self._failovers

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        failover = self._failovers.get((request.model, request.revision_digest))
        if failover is None or self._table is None:
            raise UnavailableError(f"The model {request.model} has just been changed or removed.")
        self._open[request.model] += 1
        adapter = request.adapter if isinstance(request, GenerateRequest) else None
        uses = Counter([adapter.digest] if adapter else [])
        self._adapters += uses
        try:
            wait_s = self._table.spec.config.worker_wait_s
            stream = failover.generate(request, wait_s, self._current_hand_over)
            async with contextlib.aclosing(stream):
                async for output in stream:
                    yield output
        finally:
            self._peaks[request.model, self._open[request.model]] = time.monotonic()
            self._open[request.model] -= 1
            self._adapters -= uses
            self._used_at[request.model] = time.time()

    def has_ready_replica(self, model: str) -> bool:
        own = self._table.spec.models.get(model) if self._table else None
        return bool(own and own.serving and self._failovers[own.serving.key].queue.ready)

    def health(self, model: str) -> Health:
        if self._table is None or model not in self._table.models:
            return STARTING
        return Health(True) if self.has_ready_replica(model) else self._table.models[model].health

    def holdings(self, node: str) -> tuple[int, bool]:
        """The memory of the node's workers, and whether each has a ready one elsewhere."""
        own = [endpoint for endpoint in self._endpoints.values() if endpoint.held_on(node)]
        elsewhere = {
            e.spec.revision.key
            for e in self._endpoints.values()
            if e.is_ready and node not in e.spec.nodes
        }
        is_redundant = all(endpoint.spec.revision.key in elsewhere for endpoint in own)
        return sum(endpoint.held_on(node) for endpoint in own), is_redundant

    def status(self) -> FleetStatus:
        if (table := self._table) is None:
            return FleetStatus()
        shown = {e: status for e in self._endpoints.values() if (status := e.status)}
        # A retry that is under way is shown in place of the failure before it.
        trying = {(e.spec.revision.id, node) for e in shown for node in e.spec.nodes}
        failures = [
            WorkerStatus(f"failed-{model.wanted.id}-{node[:8]}", name, f.machine, "failed", f.cause)
            for name, model in table.spec.models.items()
            for node, f in model.failures.items()
            if model.wanted and (model.wanted.id, node) not in trying
        ]
        workers = (*shown.values(), *failures)
        busy = {machine.name for worker in workers for machine in worker.machines}
        idle = tuple(machine for machine in table.machines.values() if machine.name not in busy)
        rollouts = {name: _rollout(table, name) for name in table.models}
        return FleetStatus(workers, idle, table.events, table.spec.drained, table.absent, rollouts)

    async def flush_cache(self, model: str) -> int:
        own = [e for e in self._endpoints.values() if e.spec.model == model and e.can_be_kv_peer]
        freed = sum(await asyncio.gather(*(endpoint.flush_cache() for endpoint in own)))
        return freed + await self._flush_disk_caches(model)

    async def close(self) -> None:
        await asyncio.gather(*(endpoint.detector.close() for endpoint in self._endpoints.values()))

    def _current_hand_over(self) -> HandOver | None:
        return self.retirement.hand_over if self.retirement else None

    def _cap_memory(self) -> None:
        """Divide a retiring node's share among its workers, in proportion to their requests."""
        own = self.retirement
        ranks = [
            (endpoint, number, rank.memory_request)
            for endpoint in self._endpoints.values()
            for number, rank in enumerate(endpoint.spec.ranks)
            if own and rank.node == own.node
        ]
        for endpoint in self._endpoints.values():
            endpoint.memory_caps, endpoint.must_exit = (), False
        total = sum(request for _, _, request in ranks)
        for endpoint, number, request in ranks:
            assert own
            endpoint.must_exit = own.evicts
            if total <= own.memory_bytes:  # or else a second copy would not fit in any case
                endpoint.memory_caps = ((number, own.memory_bytes * request // total),)


def _rollout(table: RoutingTable, name: str) -> Rollout:
    model, status = table.spec.models[name], table.models[name]
    serving = model.serving.id if model.serving else None
    wanted = model.wanted.id if model.wanted and not status.resolve_error else None
    if serving == wanted and serving:
        return Rollout(serving, wanted)
    return Rollout(serving, wanted, status.trouble or "its first replica is starting")
