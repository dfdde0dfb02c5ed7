"""Placement: which replicas run where, and how much memory each may use. It is a pure function.

On each of its nodes a replica has a memory request, without which it does not start, and a memory
limit: the request and a part of what is spare there. A limit can shrink, but its bytes count as
held until the worker has given them back. The ranks of a pipeline group start and stop as one.
"""

from deployments.controller.placement.planner import place
from deployments.controller.placement.terms import (
    Allocation,
    ModelNeeds,
    NodeCapacity,
    PlacedReplica,
    PlacementPlan,
    Stage,
    is_named,
)

__all__ = [
    "Allocation",
    "ModelNeeds",
    "NodeCapacity",
    "PlacedReplica",
    "PlacementPlan",
    "Stage",
    "is_named",
    "place",
]
