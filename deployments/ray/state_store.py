"""The routing table and the routers' demand, in the memory of Ray's head."""

import contextlib
import pickle
import secrets
import time

from deployments import timeouts
from deployments.ray import internals
from deployments.status import RouterDemand, RoutingTable

# It is part of each key, so that a release never reads another's state. That state lasts only as
# long as the Ray cluster, and its workers end by themselves.
STATE_FORMAT = 4


class StateStore:
    """Every method blocks, and while there is no head does so for as long as that lasts."""

    def __init__(self, fleet: str) -> None:
        self._prefix = f"{STATE_FORMAT}/{fleet}/"
        # A table can be megabytes, so it is read only when its stamp has changed.
        self._stamp = b""
        self._table: RoutingTable | None = None
        # By key: a demand's stamp, and when this process first saw it. The Macs' clocks may differ.
        self._seen: dict[str, tuple[bytes, float]] = {}

    def read_table(self) -> RoutingTable | None:
        if (stamp := internals.read_value(self._prefix + "stamp")) != self._stamp:
            self._table = pickle.loads(internals.read_value(self._prefix + "table"))
            self._stamp = stamp
        return self._table

    def write_table(self, table: RoutingTable) -> None:
        internals.store_value(self._prefix + "table", pickle.dumps(table))
        internals.store_value(self._prefix + "stamp", secrets.token_bytes(8))

    def read_demands(self) -> list[RouterDemand]:
        """The demand of each router that has reported within its lease."""
        demands, before, self._seen = [], self._seen, {}
        for key in internals.list_keys(self._prefix + "router/"):
            with contextlib.suppress(EOFError):
                stamp, demand = pickle.loads(internals.read_value(key))
                is_new = key not in before or before[key][0] != stamp
                self._seen[key] = (stamp, time.monotonic()) if is_new else before[key]
                if time.monotonic() < self._seen[key][1] + timeouts.ROUTER_LEASE_S:
                    demands.append(demand)
                else:
                    internals.delete_value(key)
        return demands

    def write_demand(self, demand: RouterDemand) -> None:
        key = f"{self._prefix}router/{demand.router}"
        internals.store_value(key, pickle.dumps((secrets.token_bytes(8), demand)))
