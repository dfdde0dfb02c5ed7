"""What placement is told of the fleet, and the plan that it returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from deployments.controller.placement.cuts import Layers
from servicer.models.footprint import Footprint, LayerFootprint

Bound = int | Literal["all"]
# A vision model only wants the extra, since it serves text without.
ExtraUse = Literal["unused", "wanted", "needed"]
Stage = Literal["starting", "serving", "silent", "leaving"]


@dataclass(frozen=True, slots=True)
class NodeCapacity:
    id: str
    name: str
    memory: int
    drained: bool = False
    has_extra: bool = False


@dataclass(frozen=True, slots=True)
class ModelNeeds:
    name: str
    # A worker of another version is replaced.
    version: str
    # While this is unknown, it gets no new worker.
    footprint: Footprint | None
    low: Bound = 1
    high: Bound = "all"
    pins: tuple[str, ...] = ()
    # The workers that its load calls for now, and those that it has called for lately.
    wanted: int = 0
    kept: int = 0
    # When its present spell of requests began, or None if it is idle.
    busy_since: float | None = None
    used_at: float = 0.0
    # The nodes on which this version has failed to load, and those not to be tried again yet.
    failed_on: frozenset[str] = frozenset()
    barred: frozenset[str] = frozenset()
    # The nodes of its earlier version that this one has yet to take over.
    vacated: frozenset[str] = frozenset()
    # Without a division it is never split.
    division: LayerFootprint | None = None
    shards: int | Literal["auto"] = "auto"
    # The nodes that a group has lately lost. A new one does without them if it can.
    shunned: frozenset[str] = frozenset()
    extra: ExtraUse = "unused"

    def may_run_on(self, node: NodeCapacity) -> bool:
        return self.is_let_on(node) and (node.has_extra or self.extra != "needed")

    def is_let_on(self, node: NodeCapacity) -> bool:
        return not node.drained and (not self.pins or any(is_named(node, p) for p in self.pins))


@dataclass(frozen=True, slots=True)
class Allocation:
    """What a worker has on one node."""

    node: str
    memory_request: int
    held: int = 0
    # None for the whole model.
    layers: Layers | None = None


@dataclass(frozen=True, slots=True)
class PlacedReplica:
    id: str
    model: str
    version: str
    shares: tuple[Allocation, ...]
    takes_spare: bool = True
    state: Stage = "serving"
    streams: int = 0

    @property
    def nodes(self) -> set[str]:
        return {share.node for share in self.shares}

    @property
    def is_split(self) -> bool:
        return len(self.shares) > 1

    def on(self, node: NodeCapacity) -> Allocation:
        """An empty share where it has none."""
        return next(
            (share for share in self.shares if share.node == node.id), Allocation(node.id, 0)
        )


@dataclass(frozen=True, slots=True)
class UnschedulableReason:
    reason: str
    # Whether it would stand even if every model were idle.
    lasting: bool


@dataclass(slots=True)
class PlacementPlan:
    # These have no id yet, and hold their first grant.
    starts: list[PlacedReplica] = field(default_factory=list)
    # These start once the memory that is theirs has been given back.
    pending: list[PlacedReplica] = field(default_factory=list)
    # The reason, by worker.
    stops: dict[str, str] = field(default_factory=dict)
    # For each worker that stays, in the order of its shares.
    memory_limits: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # By model: what keeps it from a worker that it needs.
    obstacles: dict[str, UnschedulableReason] = field(default_factory=dict)


def is_named(node: NodeCapacity, name: str) -> bool:
    return node.name.casefold() == name.casefold().removesuffix(".local")


def nodes_of(workers: Iterable[PlacedReplica]) -> set[str]:
    return {node for worker in workers for node in worker.nodes}
