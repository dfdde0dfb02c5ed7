"""One worker's place, as the ingress follows it through the lives of its replica."""

import time
from dataclasses import dataclass, field
from typing import Any

from deployments.controller import placement
from deployments.ingress.link import Link
from deployments.ledger import Assignment
from servicer.protocol.status import Machine, joined_names

# Another node gets a worker in place of one that has said nothing for this long.
SILENT_AFTER_S = 20.0
START_TIMEOUT_S = 300.0
MAX_CRASHES = 3


@dataclass(eq=False)
class Seat:
    assignment: Assignment
    # Of each of its shares.
    machines: list[Machine]
    handle: Any
    link: Link | None = None
    # How many replicas in a row have ended before they served.
    crashes: int = 0
    is_restarting: bool = False
    heard_at: float = field(default_factory=time.monotonic)
    # Whether Serve has been told to remove it, and whether it has.
    is_deleted: bool = False
    is_gone: bool = False

    @property
    def where(self) -> str:
        return joined_names(self.machines)

    @property
    def streams(self) -> int:
        return len(self.link.claims) if self.link else 0

    def failure(self, now: float) -> str:
        """Why the model does not start here, if that is clear."""
        if self.link and self.link.load_failure:
            return self.link.load_failure
        if self.crashes >= MAX_CRASHES:
            return f"Its process ended {MAX_CRASHES} times while the model was loading."
        if now > self.heard_at + START_TIMEOUT_S:
            return f"Its process has not answered for {START_TIMEOUT_S:g} s."
        return ""

    def as_worker(self, now: float) -> placement.PlacedReplica:
        own = self.assignment
        state: placement.Stage = (
            "serving" if own.has_served and not self.is_restarting else "starting"
        )
        if own.has_served and now > self.heard_at + SILENT_AFTER_S:
            state = "silent"
        shares = (
            placement.Allocation(s.node, s.memory_request, s.held, s.layers) for s in own.shares
        )
        return placement.PlacedReplica(
            own.id,
            own.config.name,
            own.version,
            tuple(shares),
            own.takes_spare,
            "leaving" if own.leaving else state,
            self.streams,
        )
