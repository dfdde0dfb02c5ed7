"""Admission control: which request is refused when a model's queue is full."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from servicer.protocol.backend import Priority


@dataclass(frozen=True, slots=True)
class QueueEntry:
    """The numbers of waiting and running sequences of one request."""

    request_id: str
    tenant: str
    waiting: int
    running: int = 0
    # A request that has had output is never refused.
    has_started: bool = False
    priority: Priority = "interactive"
    # More than one where the entry stands for all of a tenant's requests at another ingress.
    requests: int = 1


def requests_to_refuse(
    held: Sequence[QueueEntry], arrival: QueueEntry, capacity: int
) -> list[QueueEntry]:
    """The requests to refuse so that the queue fits and no tenant locks out a lighter one.

    `held` is the admitted requests, oldest first. The tenant with the most waiting sequences loses
    its newest request, until the rest fit. If that request is `arrival`, only `arrival` is refused.
    A request that has begun is subtracted from the count but not refused, so the queue may exceed
    its capacity until that request has run.
    """
    newest_first = [entry for entry in (arrival, *reversed(held)) if entry.waiting]
    waiting = Counter[str]()
    for entry in newest_first:
        waiting[entry.tenant] += entry.waiting
    running = sum(entry.running for entry in held)
    refused = []
    while running + waiting.total() > capacity:
        entry = max(newest_first, key=lambda entry: waiting[entry.tenant])
        if entry is arrival:
            return [arrival]
        newest_first.remove(entry)
        waiting[entry.tenant] -= entry.waiting
        if not entry.has_started:
            refused.append(entry)
    return refused
