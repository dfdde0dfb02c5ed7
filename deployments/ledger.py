"""What an ingress must know of its predecessor's work. It lasts as long as the Ray cluster."""

import json
from typing import Self

from pydantic import BaseModel

from deployments import ray_internals
from servicer.config import FleetConfig, ModelConfig
from servicer.protocol.status import Machine

FORMAT = 2


class Share(BaseModel):
    """What a worker has on one node. `placement` explains the three sizes."""

    node: str
    memory_request: int
    grant: int
    held: int
    # The start and the end of its layers, if the model is split.
    layers: tuple[int, int] | None = None


class Assignment(BaseModel):
    """One worker's place."""

    # The name of its Serve application.
    id: str
    config: ModelConfig
    version: str
    # Its replica is on the node of the first.
    shares: list[Share]
    takes_spare: bool
    has_served: bool = False
    leaving: bool = False

    @property
    def nodes(self) -> set[str]:
        return {share.node for share in self.shares}


class Ledger(BaseModel):
    format: int = FORMAT
    assignments: dict[str, Assignment] = {}
    # By node id, under names that differ.
    machines: dict[str, Machine] = {}
    # The name that a Mac had, by its own name and its address.
    names: dict[str, str] = {}
    # By name, so that a Mac stays out through its restart.
    drained: list[str] = []
    # The id of each model's latest flush, which a Mac that was away applies when it returns.
    flushes: dict[str, str] = {}

    @classmethod
    def read(cls, application: str) -> Self:
        """The workers in a ledger of another format end by themselves, as nobody polls them."""
        stored = json.loads(ray_internals.read_value(application) or "{}")
        return cls.model_validate(stored) if stored.get("format") == FORMAT else cls()

    def as_served(self, config: FleetConfig) -> FleetConfig:
        """The config, but with each model whose new weights have yet to load as it runs now."""
        running = [a.config for a in self.assignments.values() if a.has_served and not a.leaving]
        models = []
        for model in config.models:
            own = {other.cache_namespace: other for other in running if other.name == model.name}
            models.append(
                model if model.cache_namespace in own else next(iter(own.values()), model)
            )
        return config.model_copy(update={"models": models})
