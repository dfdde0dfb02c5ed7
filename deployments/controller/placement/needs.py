"""What one model's config and load come to on these nodes, whatever the other models need."""

import math
from collections.abc import Sequence

from deployments.controller.placement import cuts
from deployments.controller.placement.terms import (
    Allocation,
    ModelNeeds,
    NodeCapacity,
    PlacedReplica,
    nodes_of,
)
from servicer.protocol.limits import MIB

GIB = 1 << 30


class ReplicaBounds:
    def __init__(
        self, model: ModelNeeds, nodes: Sequence[NodeCapacity], workers: Sequence[PlacedReplica]
    ) -> None:
        self.model = model
        self.allowed = {node.id: node for node in nodes if model.may_run_on(node)}
        self.largest = max((node.memory for node in self.allowed.values()), default=0)
        self.memory_request = model.footprint.reservation(self.largest) if model.footprint else 0
        alike = [w for w in workers if self._is_alike(w) and w.state != "leaving"]
        homes = {w.shares[0].node for w in alike if not w.is_split}
        fitting = [
            n for n in self.allowed.values() if n.memory >= self.memory_request or n.id in homes
        ]
        self.count = None if model.shards == "auto" else model.shards
        self.is_split = self.count != 1 if self.count else bool(model.division and not fitting)
        # How many workers the nodes could hold, were they empty.
        self.places = self._count_groups(alike) if self.is_split else len(fitting)
        places = self.places
        low, high = (places if b == "all" else min(b, places) for b in (model.low, model.high))
        self.least = min(low, high)
        self.target = max(self.least, min(model.wanted, high))
        self.most = max(self.target, min(model.kept, high))
        self.is_needed = model.low != 0 or model.busy_since is not None

    def is_current(self, worker: PlacedReplica) -> bool:
        return self._is_alike(worker) and worker.is_split == self.is_split

    def split_over(self, rooms: dict[str, int]) -> tuple[Allocation, ...]:
        """Empty if those nodes' rooms do not hold it. The largest takes the first layers."""
        if (division := self.model.division) is None:
            return ()
        order = sorted(rooms, key=lambda node: -rooms[node])
        layers = cuts.cut(division, tuple(rooms[node] for node in order), self.count)
        return tuple(
            Allocation(node, division.part(*own).reservation(rooms[node]), layers=own)
            for node, own in zip(order, layers, strict=False)
        )

    def shortfall(self) -> str:
        """Why the nodes could not hold it, were they empty."""
        division, macs = self.model.division, len(self.allowed)
        whole = (
            f"it needs {gib(self.memory_request)} of memory, "
            f"and the largest node offers {gib(self.largest)}"
        )
        if not self.count and (macs < 2 or not division):
            return whole
        if self.count == 1:
            return f"{whole}; `shards: 1` keeps it from being split"
        if not (division and division.layer_count > 1):
            return f"{whole}; its files have no layers by which to split it"
        rooms = tuple(sorted((node.memory for node in self.allowed.values()), reverse=True))
        if (missing := cuts.missing_bytes(division, rooms, self.count)) is None:
            has = (
                f"{macs} may run it"
                if macs < division.layer_count
                else f"it has {division.layer_count} layers"
            )
            return f"`shards` asks for {self.count} Macs, and {has}"
        lack = f"{gib(missing)} is missing" if missing > 0 else "no cut between its layers fits"
        split = f"split over {self.count or 'the'} Macs, {lack}"
        return split if self.count else f"{whole}; {split}"

    def _is_alike(self, worker: PlacedReplica) -> bool:
        is_same = (worker.model, worker.version) == (self.model.name, self.model.version)
        return is_same and worker.nodes <= self.allowed.keys()

    def _count_groups(self, alike: list[PlacedReplica]) -> int:
        taken = nodes_of(alike)
        rooms = {id: node.memory for id, node in self.allowed.items() if id not in taken}
        count = len(alike)
        while shares := self.split_over(rooms):
            count += 1
            for share in shares:
                del rooms[share.node]
        return count


def gib(size: int) -> str:
    """A size that would round to nothing is in MiB."""
    return f"{size / GIB:.1f} GiB" if size >= GIB // 10 else f"{math.ceil(size / MIB)} MiB"
