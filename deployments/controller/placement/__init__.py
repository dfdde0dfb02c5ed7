"""Decides which workers run where, and how many bytes each may use. It is a pure function.

A worker has a reservation, without which it does not start, and a grant: the reservation and a part
of what is spare on its node. A grant can shrink, but its bytes count as held until they are back.
A worker whose model is split has both on each of its nodes, and starts and stops as one.
"""

from deployments.controller.placement.planner import place
from deployments.controller.placement.terms import (
    Allocation,
    ExtraUse,
    ModelNeeds,
    NodeCapacity,
    PlacedReplica,
    PlacementPlan,
    Stage,
    is_named,
)

__all__ = [
    "Allocation",
    "ExtraUse",
    "ModelNeeds",
    "NodeCapacity",
    "PlacedReplica",
    "PlacementPlan",
    "Stage",
    "is_named",
    "place",
]
