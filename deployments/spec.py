"""The fleet's desired state. It is immutable, and only the controller makes new versions of it."""

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from deployments.worker.api import WorkerAddress
from servicer.config import FleetConfig, ModelConfig
from servicer.models.digests import short_hash
from servicer.models.footprint import Footprint, LayerFootprint
from servicer.models.manifest import Manifest
from servicer.protocol.adapters import ResolvedAdapters
from servicer.protocol.status import Machine, joined_names

# How a model depends on mlx-fleet[all]. One that only wants it does without images or drafter.
ExtraUse = Literal["unused", "wanted", "needed"]
# A model's name, and the digest of one of its revisions.
RevisionKey = tuple[str, str]


@dataclass(frozen=True)
class ModelRevision:
    """One version of a model: its settings, the exact content of its files, and its size."""

    config: ModelConfig
    # One for each of `config.parts`: the model, and its draft model if it has one.
    manifests: tuple[Manifest, ...]
    # The version of mlx-fleet, and Ray's runtime environment as JSON.
    code: str
    footprint: Footprint
    layer_footprint: LayerFootprint | None = None
    extra: ExtraUse = "unused"
    # These are in neither the id nor the key: a running worker loads and unloads them.
    adapters: ResolvedAdapters = field(default_factory=dict)

    @functools.cached_property
    def id(self) -> str:
        """A hash of all that a worker is started with. A replica with another id is replaced."""
        contents = [manifest.version for manifest in self.manifests]
        return short_hash(f"{self.code} {self.config.for_worker()} {contents}")[:12]

    @functools.cached_property
    def key(self) -> RevisionKey:
        """What a request binds to. Replicas with one key have the same answers and limits."""
        config, content = self.config, self.manifests[0].version
        digest = short_hash(f"{content} {config.cache_namespace} {config.max_context_length}")
        return config.name, digest

    @property
    def adapter_faults(self) -> dict[str, str]:
        return {name: own for name, own in self.adapters.items() if isinstance(own, str)}


class ReplicaTarget(enum.IntEnum):
    """What a replica is to do. It only ever moves down this list."""

    RUN = enum.auto()
    # It will stop, and until then takes the requests that are bound to its revision.
    FINISH = enum.auto()
    # It takes no new request, and its streams run to their end.
    DRAIN = enum.auto()
    # Its streams move to other replicas.
    MIGRATE = enum.auto()
    DELETE = enum.auto()


@dataclass(frozen=True, slots=True)
class RankAllocation:
    """What a replica has on one node. `placement` explains the three sizes, which are in bytes."""

    node: str
    machine: Machine
    memory_request: int
    memory_limit: int
    memory_held: int
    # The start and the end of its layers, if the model is split.
    layers: tuple[int, int] | None = None


@dataclass(frozen=True, slots=True)
class ReplicaSpec:
    """One replica: a revision on one node, or on several as a pipeline group."""

    # Also the name of its Serve application.
    id: str
    revision: ModelRevision
    ranks: tuple[RankAllocation, ...]
    target: ReplicaTarget = ReplicaTarget.RUN
    has_served: bool = False
    # The version of the spec that closed it to new requests, and the time of that.
    closed_in: int = 0
    closed_at: float = 0.0

    @property
    def model(self) -> str:
        return self.revision.config.name

    @property
    def nodes(self) -> set[str]:
        return {rank.node for rank in self.ranks}

    @property
    def address(self) -> WorkerAddress:
        deployment = f"worker-{self.id.rpartition('_')[2]}"
        return WorkerAddress(self.id, deployment, self.ranks[0].machine.name)

    @property
    def label(self) -> str:
        return f"{self.model} on {joined_names(rank.machine for rank in self.ranks)}"


@dataclass(frozen=True, slots=True)
class LoadFailure:
    """A revision's failure to start on one node, and its backoff."""

    machine: Machine
    cause: str
    backoff_s: float
    retry_at: float


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """One model's rollout."""

    # The newest revision that could be resolved, and the one that new requests bind to.
    wanted: ModelRevision | None = None
    serving: ModelRevision | None = None
    # The rest is about `wanted`. Both mappings are by node.
    failures: Mapping[str, LoadFailure] = field(default_factory=dict)
    # When a pipeline group last lost a rank there, and the count of such losses during loads.
    lost_ranks: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    # The nodes of an earlier revision that it has yet to take over.
    vacated: frozenset[str] = frozenset()
    # The names of the Macs that it has served on. One that is away is worth waiting for.
    homes: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class FleetSpec:
    """The config in force, and all that the controller has decided from it."""

    config: FleetConfig
    # The start of every replica's id, which no other run of the fleet has.
    id_prefix: str
    version: int = 0
    configured_at: float = 0.0
    models: Mapping[str, ModelSpec] = field(default_factory=dict)
    replicas: Mapping[str, ReplicaSpec] = field(default_factory=dict)
    replicas_started: int = 0
    # By name, so that a Mac stays drained through its restart.
    drained: tuple[str, ...] = ()
    # The id of each model's latest cache flush, which a Mac that was away applies on its return.
    flushes: Mapping[str, str] = field(default_factory=dict)
