"""Who gets the next free row. The ingress and the engine's scheduler follow the same rule."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from servicer.protocol.backend import GenerateRequest


class Schedulable(Protocol):
    @property
    def request(self) -> GenerateRequest: ...

    @property
    def arrived(self) -> float: ...


Waiting = TypeVar("Waiting", bound=Schedulable)


def fair_order(waiting: Iterable[Waiting], holding: Iterable[Schedulable]) -> Iterator[Waiting]:
    """The caller with the fewest rows, then its request with the fewest, then the oldest.

    Each one that is yielded counts as having got its row.
    """
    held = [claimant.request for claimant in holding]
    by_tenant = Counter(request.tenant for request in held)
    by_request = Counter(request.request_id for request in held)
    lines: dict[str, deque[Waiting]] = {}
    for claimant in sorted(waiting, key=lambda claimant: claimant.arrived):
        lines.setdefault(claimant.request.request_id, deque()).append(claimant)

    def rank(request_id: str) -> tuple[int, int, float]:
        first = lines[request_id][0]
        return by_tenant[first.request.tenant], by_request[request_id], first.arrived

    while lines:
        request_id = min(lines, key=rank)
        claimant = lines[request_id].popleft()
        if not lines[request_id]:
            del lines[request_id]
        by_tenant[claimant.request.tenant] += 1
        by_request[request_id] += 1
        yield claimant
