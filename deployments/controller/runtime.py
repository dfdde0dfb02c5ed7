"""What the controller needs from the cluster. `deployments.ray.runtime` does it with Ray."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from deployments.spec import ModelRevision, ReplicaSpec
from deployments.status import RoutingTable
from deployments.worker.api import WorkerClient
from servicer.config import FleetConfig, ModelConfig
from servicer.protocol.status import Machine


@dataclass(frozen=True, slots=True)
class Node:
    """A live node, as Ray lists it."""

    id: str
    name: str
    address: str
    # What Ray may hand out, which `up` and `join` set to what models can use.
    memory_bytes: int
    is_head: bool = False
    # Whether it was started beside its Mac's node in another cluster.
    is_moving_in: bool = False


class ClusterRuntime(Protocol):
    """The cluster's nodes, its replicas and its state store."""

    # What `ModelRevision.code` is for a revision that is resolved now.
    code: str

    async def live_nodes(self) -> list[Node]: ...

    async def describe_node(self, node: Node) -> Machine: ...

    async def resolve(self, config: ModelConfig) -> ModelRevision: ...

    async def applications(self) -> dict[str, str]:
        """The applications that exist, each with the reason if Serve has given up on it."""

    async def start_replica(self, replica: ReplicaSpec) -> None: ...

    async def start_ingress(self, name: str, node: str, config: FleetConfig) -> None:
        """Start an ingress on the node, in place of any that has this name."""

    async def prefetch(self, node: str, revision: ModelRevision) -> None:
        """Copy the revision's files to the node, if its disk has room to spare."""

    async def delete_application(self, name: str) -> None: ...

    def connect(self, replica: ReplicaSpec) -> WorkerClient: ...

    async def sweep_disk_cache(self, node: str, kept: Mapping[str, str]) -> int:
        """Run `retention.sweep` on the node."""

    async def publish(self, table: RoutingTable) -> None: ...
