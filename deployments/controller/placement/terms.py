"""The input of placement, and the plan that it returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from deployments.controller.placement.cuts import Layers
from deployments.spec import ExtraUse
from servicer.models.footprint import Footprint, LayerFootprint

Bound = int | Literal["all"]
Stage = Literal["starting", "serving", "silent", "leaving"]


@dataclass(frozen=True, slots=True)
class NodeCapacity:
    """A node, and the bytes that it offers to models."""

    id: str
    name: str
    memory: int
    drained: bool = False
    has_extra: bool = False
    # What the Mac's node in another cluster holds of it for now.
    held: int = 0


@dataclass(frozen=True, slots=True)
class ModelNeeds:
    """A model's size, bounds, load and recent failures."""

    name: str
    # The id of the wanted revision. A replica of another is replaced.
    revision: str
    # While this is unknown, it gets no new replica.
    footprint: Footprint | None
    # None is one, and a standby: a second replica that gives way to any other.
    min_replicas: Bound | None = 1
    max_replicas: Bound = "all"
    node_selector: tuple[str, ...] = ()
    # The replicas that its load calls for now, and those that it has called for lately.
    wanted: int = 0
    kept: int = 0
    # When its present spell of requests began, or None if it is idle.
    busy_since: float | None = None
    used_at: float = 0.0
    # The nodes on which this revision has failed to load, and those not to be tried again yet.
    failed_on: frozenset[str] = frozenset()
    backing_off: frozenset[str] = frozenset()
    # The nodes of its earlier revision that this one has yet to take over.
    vacated: frozenset[str] = frozenset()
    # Without this it is never split.
    layer_footprint: LayerFootprint | None = None
    shards: int | Literal["auto"] = "auto"
    # The nodes that a group has lately lost. A new one does without them if it can.
    avoided: frozenset[str] = frozenset()
    extra: ExtraUse = "unused"

    def may_run_on(self, node: NodeCapacity) -> bool:
        return self.is_selected_for(node) and (node.has_extra or self.extra != "needed")

    def is_selected_for(self, node: NodeCapacity) -> bool:
        return not node.drained and (
            not self.node_selector or any(is_named(node.name, p) for p in self.node_selector)
        )


@dataclass(frozen=True, slots=True)
class Allocation:
    """What a replica has on one node."""

    node: str
    memory_request: int
    memory_held: int = 0
    # None for the whole model.
    layers: Layers | None = None


@dataclass(frozen=True, slots=True)
class PlacedReplica:
    """A replica that exists or is planned."""

    id: str
    model: str
    revision: str
    ranks: tuple[Allocation, ...]
    takes_spare: bool = True
    state: Stage = "serving"
    streams: int = 0

    @property
    def nodes(self) -> set[str]:
        return {rank.node for rank in self.ranks}

    @property
    def is_split(self) -> bool:
        return len(self.ranks) > 1

    def on(self, node: NodeCapacity) -> Allocation:
        """Its allocation on that node, which is empty where it has none."""
        return next((rank for rank in self.ranks if rank.node == node.id), Allocation(node.id, 0))


@dataclass(frozen=True, slots=True)
class UnschedulableReason:
    """Why a model does not get a replica that it needs."""

    reason: str
    # Whether it would stand even if every model were idle.
    lasting: bool


@dataclass(slots=True)
class PlacementPlan:
    """What to start, stop and resize."""

    # These have no id yet, and hold their first memory limit.
    starts: list[PlacedReplica] = field(default_factory=list)
    # These start once the memory that is theirs has been given back.
    pending: list[PlacedReplica] = field(default_factory=list)
    # The reason, by replica.
    stops: dict[str, str] = field(default_factory=dict)
    # For each replica that stays, in the order of its ranks.
    memory_limits: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # By model: the nodes that are to have its files, though they run no replica of it.
    copies: dict[str, list[str]] = field(default_factory=dict)
    # By model: what keeps it from a replica that it needs.
    unschedulable: dict[str, UnschedulableReason] = field(default_factory=dict)


def is_named(own: str, name: str) -> bool:
    """Whether a name that a user wrote means the Mac whose name is `own`."""
    return own.casefold() == name.casefold().removesuffix(".local")


def nodes_of(replicas: Iterable[PlacedReplica]) -> set[str]:
    return {node for replica in replicas for node in replica.nodes}
