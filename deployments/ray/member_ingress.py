"""The ingress of a Mac that is not the head."""

import time

from deployments.background import repeat
from deployments.ray import internals
from deployments.ray.ingress import DEMAND_S, Ingress
from servicer.config import FleetConfig
from servicer.protocol.listening import ListenOptions

# After this long without the head's ingress, it asks Serve whether its fleet still exists.
CHECK_FLEET_AFTER_S = 3.0
FLUSH_TIMEOUT_S = 30


class MemberIngress(Ingress):
    """Follows the table in the state store, and opens its ports itself."""

    async def __init__(self, config: FleetConfig, fleet: str) -> None:  # type: ignore[misc]
        await self._start(config, fleet, reads_keys=False)
        self._tasks += [repeat(self._exchange, DEMAND_S), repeat(self._follow_last, DEMAND_S)]

    async def _flush_disk_caches(self, model: str) -> int:
        """Without a head, only the disks of the model's replicas are flushed."""
        if not (head := self._links[self._fleet]).is_reachable:
            return 0
        return await head.call("flush_disk_caches", model, timeout_s=FLUSH_TIMEOUT_S) or 0

    def _unsupervised_ports(self) -> ListenOptions | None:
        return self._table.endpoints.listening if self._table else None

    async def _exchange(self) -> None:
        """Store this router's demand, and read the table. This hangs while there is no head."""
        await self._ask_head(self._store.write_demand, self._demand())
        if table := await self._ask_head(self._store.read_table):
            self._table = table
            await self._follow_last()
        head = self._links.get(self._fleet)
        is_silent = head and time.monotonic() > head.heard_at + CHECK_FLEET_AFTER_S
        if is_silent and not await self._ask_head(internals.is_deployed, self._fleet):
            await self._ask_head(internals.delete_application, self._application)

    async def _follow_last(self) -> None:
        if (table := self._table) is None:
            return
        if table.spec.config != self._service.config:
            self._service.reconfigure(table.spec.config)
        if not self._folder:
            self._keys.replace(table.endpoints.keys)
        await self._follow(table)
