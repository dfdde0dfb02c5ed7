"""The input of one round of reconciliation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from deployments.controller.autoscaler import Scaling
from deployments.spec import ModelRevision, ReplicaSpec
from deployments.status import ReplicaStatus, ReplicaUse, RouterDemand
from servicer.protocol.status import Machine


@dataclass(frozen=True, slots=True)
class Resolution:
    """The latest attempt to resolve a model's config to a revision. It is pending while empty."""

    revision: ModelRevision | None = None
    error: str = ""
    # Whether the error may pass by itself, as when a node is slow to answer.
    is_transient: bool = False

    @property
    def is_pending(self) -> bool:
        return not (self.revision or self.error)


@dataclass(frozen=True, slots=True)
class ClusterStatus:
    """All that the controller has observed."""

    # By node id: each live machine, and the memory that it offers.
    nodes: Mapping[str, tuple[Machine, int]]
    replicas: Mapping[str, ReplicaStatus] = field(default_factory=dict)
    # The Serve applications that exist, each with the reason if Serve has given up on it.
    applications: Mapping[str, str] = field(default_factory=dict)
    routers: Sequence[RouterDemand] = ()
    # By model.
    resolutions: Mapping[str, Resolution] = field(default_factory=dict)
    scaling: Mapping[str, Scaling] = field(default_factory=dict)
    # The names of the Macs that have left of late.
    absent: tuple[str, ...] = ()
    # By node: the bytes that the Mac's node in another cluster still holds.
    held: Mapping[str, int] = field(default_factory=dict)
    # Whether a node has joined and not yet said who it is.
    has_unknown_nodes: bool = False

    def uses_of(self, replica: ReplicaSpec) -> list[ReplicaUse]:
        return [r.replicas[replica.id] for r in self.routers if replica.id in r.replicas]
