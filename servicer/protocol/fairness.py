"""Fair queueing: the order in which waiting sequences get a row in the batch.

The router and the engine's scheduler both use this order.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from servicer.protocol.backend import EngineRequest


class Schedulable(Protocol):
    """A waiting or running sequence: its request and its arrival time."""

    @property
    def request(self) -> EngineRequest: ...

    @property
    def arrived(self) -> float: ...


Waiting = TypeVar("Waiting", bound=Schedulable)


def fair_order(waiting: Iterable[Waiting], running: Iterable[Schedulable]) -> Iterator[Waiting]:
    """Yield the waiting sequences in the order in which they should start.

    The tenant with the fewest running sequences goes first, then its request with the fewest, then
    the oldest sequence. Each yielded sequence counts as running from then on.
    """
    running_requests = [sequence.request for sequence in running]
    by_tenant = Counter(request.tenant for request in running_requests)
    by_request = Counter(request.request_id for request in running_requests)
    queues: dict[str, deque[Waiting]] = {}
    for sequence in sorted(waiting, key=lambda sequence: sequence.arrived):
        queues.setdefault(sequence.request.request_id, deque()).append(sequence)

    def priority(request_id: str) -> tuple[int, int, float]:
        first = queues[request_id][0]
        return by_tenant[first.request.tenant], by_request[request_id], first.arrived

    while queues:
        request_id = min(queues, key=priority)
        sequence = queues[request_id].popleft()
        if not queues[request_id]:
            del queues[request_id]
        by_tenant[sequence.request.tenant] += 1
        by_request[request_id] += 1
        yield sequence
