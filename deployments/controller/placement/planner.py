"""The placement algorithm: stop what is surplus, add what is missing, and divide the memory."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deployments.controller.placement.bounds import ReplicaBounds, gib
from deployments.controller.placement.terms import (
    Allocation,
    ModelNeeds,
    NodeCapacity,
    PlacedReplica,
    PlacementPlan,
    Stage,
    UnschedulableReason,
    nodes_of,
)
from servicer import extra


def place(
    models: Sequence[ModelNeeds], nodes: Sequence[NodeCapacity], replicas: Sequence[PlacedReplica]
) -> PlacementPlan:
    """Plan one step. Only a replica that is leaving may have a rank on a node not among these."""
    return _Planner(models, nodes, replicas).plan()


@dataclass(frozen=True, slots=True)
class _Option:
    """The ranks of a new replica, and the idle replicas that must be evicted for it."""

    ranks: tuple[Allocation, ...]
    victims: list[PlacedReplica]


class _Planner:
    def __init__(
        self,
        models: Sequence[ModelNeeds],
        nodes: Sequence[NodeCapacity],
        replicas: Sequence[PlacedReplica],
    ) -> None:
        self._bounds = {model.name: ReplicaBounds(model, nodes, replicas) for model in models}
        self._nodes = {node.id: node for node in nodes}
        self._replicas = replicas
        # New replicas join these as they are planned.
        self._remaining = [replica for replica in replicas if replica.state != "leaving"]
        self._plan = PlacementPlan()

    def plan(self) -> PlacementPlan:
        for replica in [r for r in self._remaining if r.model not in self._bounds]:
            self._stop(replica, "its model is no longer in the config")
        sized = [bounds for bounds in self._bounds.values() if bounds.model.footprint]
        for bounds in sized:
            self._stop_surplus(bounds)
        missing = [(bounds, n) for bounds in sized for n in self._missing(bounds)]
        for bounds, number in sorted(missing, key=lambda entry: _urgency(*entry)):
            if number < max(bounds.minimum, 1):
                self._add_required(bounds)
            else:
                self._add(bounds, evicting=False)
        for bounds in sized:
            self._replace_one(bounds)
            if not bounds.capacity:
                self._plan.unschedulable[bounds.model.name] = self._explain(bounds)
        for bounds in sized:
            if bounds.has_standby and not self._outdated(bounds):
                self._add_standby(bounds)
        self._set_memory_limits()
        return self._plan

    def _current(self, bounds: ReplicaBounds, *states: Stage) -> list[PlacedReplica]:
        return [r for r in self._remaining if bounds.is_current(r) and r.state in states]

    def _outdated(self, bounds: ReplicaBounds) -> list[PlacedReplica]:
        """The replicas of an old revision or on a wrong node, in the order of their stopping."""
        own = [
            r for r in self._remaining if r.model == bounds.model.name and not bounds.is_current(r)
        ]
        # First those on a node that is no longer allowed, and then the least busy.
        return sorted(own, key=lambda r: (r.nodes <= bounds.allowed.keys(), r.streams, r.id))

    def _stop(self, replica: PlacedReplica, reason: str) -> None:
        self._remaining.remove(replica)
        self._plan.stops[replica.id] = reason

    def _stop_outdated(self, replica: PlacedReplica, bounds: ReplicaBounds) -> None:
        reason = "its config or its files have changed"
        if any(self._nodes[node].drained for node in replica.nodes):
            reason = "its Mac is drained"
        elif replica.revision == bounds.model.revision and replica.nodes <= bounds.allowed.keys():
            reason = "one Mac can now hold its model"
        self._stop(replica, reason)

    def _stop_surplus(self, bounds: ReplicaBounds) -> None:
        alive = self._current(bounds, "starting", "serving")
        alive.sort(key=lambda r: (r.state != "serving", -r.streams, r.id))
        for replica in alive[bounds.maximum :]:
            self._stop(replica, "the load no longer needs it")
        serving = self._current(bounds, "serving")
        for replica in self._current(bounds, "silent"):
            # A group's successor may need the Macs that are still there.
            if len(serving) >= bounds.maximum or replica.is_split:
                self._stop(replica, "it does not answer")
        for replica in self._outdated(bounds):
            # While the new revision does not load, an old replica that restarts is all there is.
            is_awaited = replica.state == "starting" and bounds.model.failed_on and not serving
            if (replica.state != "serving" and not is_awaited) or replica.nodes & nodes_of(serving):
                self._stop_outdated(replica, bounds)
        outdated = self._outdated(bounds)
        still_needed = max(bounds.target, bounds.is_needed) - len(serving)
        for replica in outdated[: max(0, len(outdated) - still_needed)]:
            self._stop_outdated(replica, bounds)

    def _missing(self, bounds: ReplicaBounds) -> range:
        present = self._current(bounds, "starting", "serving") + self._outdated(bounds)
        return range(len(present), bounds.target)

    def _add_required(self, bounds: ReplicaBounds) -> bool:
        model = bounds.model
        # A model that keeps failing must not keep pushing others out for its next try.
        is_awaited = model.busy_since is not None and not self._current(bounds, "serving")
        if self._add(bounds, evicting=not model.failed_on or is_awaited):
            return True
        if self._candidates(bounds):
            self._plan.unschedulable[model.name] = self._explain(bounds)
        return False

    def _add_standby(self, bounds: ReplicaBounds) -> None:
        """Add a second replica where memory is spare. In any case two nodes get the files."""
        if not self._current(bounds, "serving"):
            return
        if len(self._current(bounds, "starting", "serving")) < min(2, bounds.maximum):
            option = self._find(bounds, evicting=False)
            if option and not option.victims:
                self._schedule(bounds, option)
        holders = nodes_of(r for r in self._remaining if bounds.is_current(r) and not r.is_split)
        others = [
            node.id
            for node in sorted(bounds.allowed.values(), key=lambda node: (-node.memory, node.id))
            if node.id not in holders and (bounds.is_split or node.memory >= bounds.memory_request)
        ]
        self._plan.copies[bounds.model.name] = others[: max(0, 2 - len(holders))]

    def _replace_one(self, bounds: ReplicaBounds) -> None:
        """Take one step of a rolling update. The new replica starts first if both fit."""
        outdated = self._outdated(bounds)
        if not outdated or self._current(bounds, "starting"):
            return
        first, serving = outdated[0], self._current(bounds, "serving")
        # A group that only fits beside the old one by taking more Macs would stay that way.
        beside = self._find(bounds, evicting=False)
        if beside and first.is_split and len(beside.ranks) > len(first.ranks):
            beside = None
        if not first.nodes <= bounds.allowed.keys():
            if first.is_split and not beside and self._take_over(first, bounds):
                return
            if not self._add_required(bounds) and (serving or outdated[1:]):
                self._stop_outdated(first, bounds)
            return
        leaving = [r for r in self._replicas if r.model == first.model and r not in self._remaining]
        if beside:
            self._schedule(bounds, beside)
        if beside or leaving:
            return
        if bounds.model.failed_on and not serving:
            return  # what works is not given up for a revision that has yet to load anywhere
        has_taken_over = any(self._take_over(replica, bounds) for replica in outdated)
        if not has_taken_over and self._candidates(bounds):
            self._plan.unschedulable[first.model] = self._explain(bounds)

    def _take_over(self, replica: PlacedReplica, bounds: ReplicaBounds) -> bool:
        """Stop the replica for a successor that needs its memory, if that then fits."""
        if option := self._find(bounds, evicting=True, after=replica):
            self._stop_outdated(replica, bounds)
            self._schedule(bounds, option)
        return bool(option)

    def _candidates(self, bounds: ReplicaBounds) -> list[NodeCapacity]:
        closed = nodes_of(filter(bounds.is_current, self._remaining)) | bounds.model.backing_off
        nodes = [node for node in bounds.allowed.values() if node.id not in closed]
        if bounds.is_split:
            return nodes if bounds.split_over({node.id: node.memory for node in nodes}) else []
        return [node for node in nodes if node.memory >= bounds.memory_request]

    def _free(self, node: NodeCapacity, after: PlacedReplica | None = None) -> int:
        return node.memory - sum(
            r.on(node).memory_request for r in self._remaining if r is not after
        )

    def _add(self, bounds: ReplicaBounds, *, evicting: bool) -> bool:
        if option := self._find(bounds, evicting=evicting):
            self._schedule(bounds, option)
        return bool(option)

    def _find(
        self, bounds: ReplicaBounds, *, evicting: bool, after: PlacedReplica | None = None
    ) -> _Option | None:
        """Find nodes for a new replica. The memory of the replica `after` counts as free."""
        find = self._find_split if bounds.is_split else self._find_whole
        return find(bounds, evicting, after)

    def _find_whole(
        self, bounds: ReplicaBounds, evicting: bool, after: PlacedReplica | None
    ) -> _Option | None:
        replaced = nodes_of(self._outdated(bounds)) | bounds.model.vacated

        def cost(option: tuple[NodeCapacity, list[PlacedReplica]]) -> tuple[object, ...]:
            """The policy: a node has not failed, has the extra, evicts nobody or the longest idle,
            has the memory now, is the outdated replica's, and has the most free memory."""
            node, victims = option
            leaving = (r.on(node).memory_held for r in self._replicas if r not in self._remaining)
            return (
                node.id in bounds.model.failed_on,
                bounds.model.extra == "wanted" and not node.has_extra,
                bool(victims),
                max((self._bounds[r.model].model.used_at for r in victims), default=0),
                self._free(node) - node.held - sum(leaving) < bounds.memory_request,
                node.id not in replaced,
                -self._free(node),
            )

        options = []
        for node in self._candidates(bounds):
            idle = self._evictable(node, bounds, evicting)
            victims = _victims(node, idle, bounds.memory_request - self._free(node, after))
            if victims is not None and (after is None or node.id in after.nodes):
                options.append((node, victims))
        if not options:
            return None
        node, victims = min(options, key=cost)
        return _Option((Allocation(node.id, bounds.memory_request),), victims)

    def _find_split(
        self, bounds: ReplicaBounds, evicting: bool, after: PlacedReplica | None
    ) -> _Option | None:
        nodes, doubted = self._candidates(bounds), bounds.model.failed_on | bounds.model.avoided
        idle: dict[NodeCapacity, list[PlacedReplica]] = {}
        for node in sorted(nodes, key=lambda node: -node.memory):
            going = [replica for found in idle.values() for replica in found]
            idle[node] = self._evictable(node, bounds, evicting, going)
        trusted = [node for node in nodes if node.id not in doubted]
        for choice, evicts in itertools.product((trusted, nodes), (False, True)):
            gains = {n: sum(r.on(n).memory_request for r in idle[n] if evicts) for n in choice}
            if ranks := bounds.split_over({n.id: self._free(n, after) + gains[n] for n in choice}):
                victims = []
                for rank in ranks:
                    node = self._nodes[rank.node]
                    lacking = rank.memory_request - self._free(node, after)
                    victims += _victims(node, idle[node], lacking) or []
                return _Option(ranks, list(dict.fromkeys(victims)))
        return None

    def _schedule(self, bounds: ReplicaBounds, option: _Option) -> None:
        model = bounds.model
        assert model.footprint
        for victim in option.victims:
            why = "a standby" if self._is_standby(victim) else "idle"
            self._stop(victim, f"it is {why}, and {model.name} needs the room")
        takes_spare = model.footprint.takes_spare
        self._remaining.append(
            PlacedReplica("", model.name, model.revision, option.ranks, takes_spare, "starting")
        )

    def _evictable(
        self,
        node: NodeCapacity,
        bounds: ReplicaBounds,
        with_idle: bool,
        going: Sequence[PlacedReplica] = (),
    ) -> list[PlacedReplica]:
        """The replicas that could go with those `going`: standbys, then the least recently used."""
        ranked = []
        for replica in self._remaining:
            if replica.id and node.id in replica.nodes and replica.model != bounds.model.name:
                model, is_standby = (
                    self._bounds[replica.model].model,
                    self._is_standby(replica, going),
                )
                is_idle = model.busy_since is None and not self._is_kept(replica, going)
                if is_standby or (with_idle and is_idle):
                    ranked.append(((not is_standby, model.used_at, replica.id), replica))
        return [replica for _, replica in sorted(ranked, key=lambda entry: entry[0])]

    def _count_others(self, replica: PlacedReplica, going: Sequence[PlacedReplica]) -> int:
        """How many replicas would serve its model without those on its nodes."""
        serving = self._current(self._bounds[replica.model], "serving")
        return sum(not r.nodes & replica.nodes and r not in going for r in serving)

    def _is_standby(self, replica: PlacedReplica, going: Sequence[PlacedReplica] = ()) -> bool:
        bounds = self._bounds[replica.model]
        return bounds.has_standby and self._count_others(replica, going) >= max(1, bounds.target)

    def _is_kept(self, replica: PlacedReplica, going: Sequence[PlacedReplica] = ()) -> bool:
        """Whether its model would fall below its minimum without its replicas on these nodes."""
        least = self._bounds[replica.model].min_replicas
        return least == "all" or self._count_others(replica, going) < least

    def _explain(self, bounds: ReplicaBounds) -> UnschedulableReason:
        model, nodes = bounds.model, self._nodes.values()
        if not bounds.allowed:
            if without_extra := " or ".join(n.name for n in nodes if model.is_selected_for(n)):
                reason = f"it needs the extra. On {without_extra}, {extra.ADVICE}"
            else:
                names = ", ".join(f"{n.name} (drained)" if n.drained else n.name for n in nodes)
                reason = f"no Mac may run it: the fleet has {names}"
                if model.node_selector:
                    reason += f", and its `nodes` are {', '.join(model.node_selector)}"
            return UnschedulableReason(reason, True)
        if not bounds.capacity:
            return UnschedulableReason(bounds.shortfall(), True)
        holders, capacities = [], {}
        for node in self._candidates(bounds):
            residents = [replica for replica in self._remaining if node.id in replica.nodes]
            kept = sum(
                replica.on(node).memory_request for replica in residents if self._is_kept(replica)
            )
            capacities[node.id] = node.memory - kept
            listed = " and ".join(self._describe(replica, node) for replica in residents)
            holders.append(f"{node.name} ({gib(node.memory)}) holds {listed or 'nothing'}")
        if bounds.is_split:
            nowhere, lasting = "no group of Macs", not bounds.split_over(capacities)
        else:
            nowhere, lasting = "no Mac", max(capacities.values(), default=0) < bounds.memory_request
        size = f"it needs {gib(bounds.memory_request)} of memory"
        return UnschedulableReason(f"{size}, and {nowhere} has room: {'; '.join(holders)}", lasting)

    def _describe(self, replica: PlacedReplica, node: NodeCapacity) -> str:
        is_idle = self._bounds[replica.model].model.busy_since is None
        why = "kept by min_replicas" if self._is_kept(replica) else "idle" if is_idle else "busy"
        return f"{replica.model} ({gib(replica.on(node).memory_request)}, {why})"

    def _is_retry(self, replica: PlacedReplica) -> bool:
        failed_on = self._bounds[replica.model].model.failed_on
        return replica.state == "starting" and bool(replica.nodes & failed_on)

    def _set_memory_limits(self) -> None:
        by_node = {id: self._limits_on(node) for id, node in self._nodes.items()}
        for replica in self._remaining:
            ranks = tuple(replace(s, memory_held=by_node[s.node][replica]) for s in replica.ranks)
            if replica.id:
                self._plan.memory_limits[replica.id] = tuple(rank.memory_held for rank in ranks)
            elif all(rank.memory_held >= rank.memory_request for rank in ranks):
                self._plan.starts.append(replace(replica, ranks=ranks))
            else:
                self._plan.pending.append(replica)

    def _limits_on(self, node: NodeCapacity) -> dict[PlacedReplica, int]:
        """The limits on a node. New replicas come first, and none grows into held bytes."""
        residents = [replica for replica in self._remaining if node.id in replica.nodes]
        spare = max(0, self._free(node) - node.held)
        takers = [replica for replica in residents if replica.takes_spare]
        # Each new try of a model that has failed here would otherwise shrink the others' caches.
        takers = [replica for replica in takers if not self._is_retry(replica)] or takers
        weight = sum(replica.on(node).memory_request for replica in takers)
        held = node.held + sum(replica.on(node).memory_held for replica in self._replicas)
        left = max(0, node.memory - held)
        memory_limits = {}
        for replica in sorted(residents, key=lambda replica: bool(replica.id)):
            own = replica.on(node)
            bonus = spare * own.memory_request // weight if replica in takers and weight else 0
            memory_limits[replica] = min(own.memory_request + bonus, own.memory_held + left)
            left -= max(0, memory_limits[replica] - own.memory_held)
        return memory_limits


def _victims(
    node: NodeCapacity, idle: list[PlacedReplica], lacking: int
) -> list[PlacedReplica] | None:
    """The first of these idle replicas that must be evicted to free so much of the node."""
    spare, victims = sum(replica.on(node).memory_request for replica in idle) - lacking, list(idle)
    if spare < 0:
        return None
    for replica in reversed(idle):
        if (size := replica.on(node).memory_request) <= spare:
            victims.remove(replica)
            spare -= size
    return victims


def _urgency(bounds: ReplicaBounds, number: int) -> tuple[object, ...]:
    """The sort key of a missing replica: minimums, hardest to place first, then longest waiting.

    A model that has only made room for its own next revision does not lose that room.
    """
    if number < bounds.minimum:
        return 0, not bounds.model.vacated, number, bounds.capacity, -bounds.memory_request
    return 1, number, bounds.model.busy_since or 0
