"""The Backend of the ingress: every worker of every model."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections import deque
from collections.abc import AsyncGenerator

from deployments.ingress.disk_sweeper import DiskSweeper
from deployments.ingress.failover import Failover
from deployments.ingress.link import Poller
from deployments.ingress.pool import Pool
from deployments.ingress.roster import Roster
from deployments.ingress.seat import Seat
from deployments.ingress.wish import Wish
from deployments.ledger import Ledger
from servicer.config import ModelConfig
from servicer.protocol.backend import EngineOutput, GenerateRequest
from servicer.protocol.errors import UnavailableError
from servicer.protocol.status import FleetEvent, FleetStatus, Health

logger = logging.getLogger(__name__)

KEPT_EVENTS = 100


class ClusterBackend:
    """Requests only read this. The supervisor changes it."""

    def __init__(self, ledger: Ledger, fleet: str) -> None:
        self.ledger = ledger
        self._sweeper = DiskSweeper(fleet)
        self.roster = Roster(ledger, self.note)
        self.poller = Poller()
        self.wait_s = 0.0
        self.wishes: dict[str, Wish] = {}
        # By model: the pool that new requests go to. Those with older weights only finish theirs.
        self.current: dict[str, Pool] = {}
        self._pools: dict[tuple[str, str], tuple[Pool, Failover]] = {}
        self._events: deque[FleetEvent] = deque(maxlen=KEPT_EVENTS)

    @property
    def pools(self) -> list[Pool]:
        return [pool for pool, _ in self._pools.values()]

    @property
    def seats(self) -> list[Seat]:
        return [seat for pool in self.pools for seat in pool.seats]

    def pool_for(self, config: ModelConfig) -> Pool:
        if (key := (config.name, config.cache_namespace)) not in self._pools:
            pool = Pool(config, self.poller, self.note)
            self._pools[key] = pool, Failover(pool, wait_s=lambda: self.wait_s)
        return self._pools[key][0]

    def forget(self, pool: Pool) -> None:
        del self._pools[pool.config.name, pool.config.cache_namespace]

    def note(self, message: str) -> None:
        self._events.append(FleetEvent(time.time(), message))
        logger.info("%s", message)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[EngineOutput, None]:
        if (request.model, request.revision_digest) not in self._pools:
            raise UnavailableError(f"The model {request.model} has just been changed or removed.")
        pool, failover = self._pools[request.model, request.revision_digest]
        with contextlib.ExitStack() as counted:
            if wish := self.wishes.get(request.model):
                wish.demand.count(1, time.monotonic())
                counted.callback(lambda: wish.demand.count(-1, time.monotonic()))
            pool.open_sequences += 1
            try:
                async with contextlib.aclosing(failover.generate(request)) as updates:
                    async for update in updates:
                        yield update
            finally:
                pool.open_sequences -= 1

    def health(self, model: str) -> Health:
        return self.current[model].health()

    def status(self) -> FleetStatus:
        workers = [status for pool in self.pools for status in pool.statuses()]
        # A try that is under way speaks for itself.
        trying = {
            (s.assignment.version, node)
            for s in self.seats
            if s.link
            for node in s.assignment.nodes
        }
        workers += [
            failure.status
            for wish in self.wishes.values()
            for node, failure in wish.failures.items()
            if (wish.version, node) not in trying
        ]
        busy = {machine.name for worker in workers for machine in worker.machines}
        idle = [machine for machine in self.ledger.machines.values() if machine.name not in busy]
        drained, absent = tuple(self.ledger.drained), tuple(self.roster.absent)
        return FleetStatus(tuple(workers), tuple(idle), tuple(self._events), drained, absent)

    async def flush_cache(self, model: str) -> int:
        pools = [pool for pool in self.pools if pool.config.name == model]
        freed = sum([await pool.flush_cache() for pool in pools])
        if any(pool.config.disk_cache_size for pool in pools):
            # A Mac keeps the model's folder while it has no worker for it, or a busy one.
            self.ledger.flushes[model] = uuid.uuid4().hex
            freed += sum(await asyncio.gather(*map(asyncio.shield, self.sweep_disks())))
        return freed

    def sweep_disks(self) -> list[asyncio.Task[int]]:
        """Start to delete the disk caches of removed models, once no worker writes to them."""
        configs = [wish.config for wish in self.wishes.values()]
        configs += [seat.assignment.config for seat in self.seats]
        kept = {c.name: self.ledger.flushes.get(c.name, "") for c in configs if c.disk_cache_size}
        return self._sweeper.start(self.ledger.machines, kept)

    def close(self) -> None:
        self.roster.close()
        for wish in self.wishes.values():
            wish.close()
        for pool in self.pools:
            pool.close()
