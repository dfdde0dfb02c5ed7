"""Shares the nodes out among what the models need."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deployments.controller.placement.needs import ReplicaBounds, gib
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
    models: Sequence[ModelNeeds], nodes: Sequence[NodeCapacity], workers: Sequence[PlacedReplica]
) -> PlacementPlan:
    """Only a worker that is leaving may have a share on a node that is not among these."""
    return _Planner(models, nodes, workers).plan()


@dataclass(frozen=True, slots=True)
class _Option:
    """A place for a new worker, and the idle ones that must go for it."""

    shares: tuple[Allocation, ...]
    victims: list[PlacedReplica]


class _Planner:
    def __init__(
        self,
        models: Sequence[ModelNeeds],
        nodes: Sequence[NodeCapacity],
        workers: Sequence[PlacedReplica],
    ) -> None:
        self._needs = {model.name: ReplicaBounds(model, nodes, workers) for model in models}
        self._nodes = {node.id: node for node in nodes}
        self._workers = workers
        # New workers join these as they are planned.
        self._staying = [worker for worker in workers if worker.state != "leaving"]
        self._plan = PlacementPlan()

    def plan(self) -> PlacementPlan:
        for worker in [w for w in self._staying if w.model not in self._needs]:
            self._stop(worker, "its model is no longer in the config")
        sized = [needs for needs in self._needs.values() if needs.model.footprint]
        for needs in sized:
            self._trim(needs)
        claims = [(needs, n) for needs in sized for n in self._missing(needs)]
        for needs, number in sorted(claims, key=lambda claim: _urgency(*claim)):
            if number < max(needs.least, 1):
                self._insist(needs)
            else:
                self._add(needs, evicting=False)
        for needs in sized:
            self._replace_one(needs)
            if not needs.places:
                self._plan.obstacles[needs.model.name] = self._explain(needs)
        self._grant()
        return self._plan

    def _current(self, needs: ReplicaBounds, *states: Stage) -> list[PlacedReplica]:
        return [w for w in self._staying if needs.is_current(w) and w.state in states]

    def _outdated(self, needs: ReplicaBounds) -> list[PlacedReplica]:
        """Those of an old version or on the wrong node, in the order in which they should go."""
        own = [w for w in self._staying if w.model == needs.model.name and not needs.is_current(w)]
        return sorted(own, key=lambda w: (w.nodes <= needs.allowed.keys(), w.streams, w.id))

    def _stop(self, worker: PlacedReplica, reason: str) -> None:
        self._staying.remove(worker)
        self._plan.stops[worker.id] = reason

    def _stop_outdated(self, worker: PlacedReplica, needs: ReplicaBounds) -> None:
        reason = "its config has changed"
        if any(self._nodes[node].drained for node in worker.nodes):
            reason = "its Mac is drained"
        elif worker.version == needs.model.version and worker.nodes <= needs.allowed.keys():
            reason = "one Mac can now hold its model"
        self._stop(worker, reason)

    def _trim(self, needs: ReplicaBounds) -> None:
        alive = self._current(needs, "starting", "serving")
        alive.sort(key=lambda w: (w.state != "serving", -w.streams, w.id))
        for worker in alive[needs.most :]:
            self._stop(worker, "the load no longer needs it")
        serving = self._current(needs, "serving")
        for worker in self._current(needs, "silent"):
            # A group's successor may need the Macs that are still there.
            if len(serving) >= needs.most or worker.is_split:
                self._stop(worker, "it does not answer")
        for worker in self._outdated(needs):
            if worker.state != "serving" or worker.nodes & nodes_of(serving):
                self._stop_outdated(worker, needs)
        outdated = self._outdated(needs)
        stand_ins = max(needs.target, needs.is_needed) - len(serving)
        for worker in outdated[: max(0, len(outdated) - stand_ins)]:
            self._stop_outdated(worker, needs)

    def _missing(self, needs: ReplicaBounds) -> range:
        present = self._current(needs, "starting", "serving") + self._outdated(needs)
        return range(len(present), needs.target)

    def _insist(self, needs: ReplicaBounds) -> bool:
        model = needs.model
        # A model that keeps failing must not keep pushing others out for its next try.
        is_awaited = model.busy_since is not None and not self._current(needs, "serving")
        if self._add(needs, evicting=not model.failed_on or is_awaited):
            return True
        if self._open_to(needs):
            self._plan.obstacles[model.name] = self._explain(needs)
        return False

    def _replace_one(self, needs: ReplicaBounds) -> None:
        """One at a time, and the new one first if there is room for both."""
        outdated = self._outdated(needs)
        if not outdated or self._current(needs, "starting"):
            return
        first, serving = outdated[0], self._current(needs, "serving")
        # A group that only fits beside the old one by taking more Macs would stay that way.
        beside = self._find(needs, evicting=False)
        if beside and first.is_split and len(beside.shares) > len(first.shares):
            beside = None
        if not first.nodes <= needs.allowed.keys():
            if first.is_split and not beside and self._take_over(first, needs):
                return
            if not self._insist(needs) and (serving or outdated[1:]):
                self._stop_outdated(first, needs)
            return
        leaving = [w for w in self._workers if w.model == first.model and w not in self._staying]
        if beside:
            self._settle(needs, beside)
        if beside or leaving:
            return
        if needs.model.failed_on and not serving:
            return  # what works is not given up for a version that has yet to load anywhere
        if not any(self._take_over(worker, needs) for worker in outdated) and self._open_to(needs):
            self._plan.obstacles[first.model] = self._explain(needs)

    def _take_over(self, worker: PlacedReplica, needs: ReplicaBounds) -> bool:
        """Stop it for a successor that needs its memory."""
        if option := self._find(needs, evicting=True, after=worker):
            self._stop_outdated(worker, needs)
            self._settle(needs, option)
        return bool(option)

    def _open_to(self, needs: ReplicaBounds) -> list[NodeCapacity]:
        closed = nodes_of(filter(needs.is_current, self._staying)) | needs.model.barred
        nodes = [node for node in needs.allowed.values() if node.id not in closed]
        if needs.is_split:
            return nodes if needs.split_over({node.id: node.memory for node in nodes}) else []
        return [node for node in nodes if node.memory >= needs.memory_request]

    def _free(self, node: NodeCapacity, after: PlacedReplica | None = None) -> int:
        return node.memory - sum(w.on(node).memory_request for w in self._staying if w is not after)

    def _add(self, needs: ReplicaBounds, *, evicting: bool) -> bool:
        if option := self._find(needs, evicting=evicting):
            self._settle(needs, option)
        return bool(option)

    def _find(
        self, needs: ReplicaBounds, *, evicting: bool, after: PlacedReplica | None = None
    ) -> _Option | None:
        """`after` is a worker whose memory counts as free."""
        find = self._find_split if needs.is_split else self._find_whole
        return find(needs, evicting, after)

    def _find_whole(
        self, needs: ReplicaBounds, evicting: bool, after: PlacedReplica | None
    ) -> _Option | None:
        replaced = nodes_of(self._outdated(needs)) | needs.model.vacated

        def cost(option: tuple[NodeCapacity, list[PlacedReplica]]) -> tuple[object, ...]:
            node, victims = option
            leaving = (w.on(node).held for w in self._workers if w not in self._staying)
            return (
                node.id in needs.model.failed_on,
                needs.model.extra == "wanted" and not node.has_extra,
                bool(victims),
                max((self._needs[w.model].model.used_at for w in victims), default=0),
                self._free(node) - sum(leaving) < needs.memory_request,
                node.id not in replaced,
                -self._free(node),
            )

        options = []
        for node in self._open_to(needs):
            idle = self._idle(node, needs) if evicting else []
            victims = _victims(node, idle, needs.memory_request - self._free(node, after))
            if victims is not None and (after is None or node.id in after.nodes):
                options.append((node, victims))
        if not options:
            return None
        node, victims = min(options, key=cost)
        return _Option((Allocation(node.id, needs.memory_request),), victims)

    def _find_split(
        self, needs: ReplicaBounds, evicting: bool, after: PlacedReplica | None
    ) -> _Option | None:
        nodes, doubted = self._open_to(needs), needs.model.failed_on | needs.model.shunned
        idle: dict[NodeCapacity, list[PlacedReplica]] = {}
        for node in sorted(nodes, key=lambda node: -node.memory):
            idle[node] = self._idle(node, needs, [w for found in idle.values() for w in found])
        trusted = [node for node in nodes if node.id not in doubted]
        for choice, evicts in itertools.product((trusted, nodes), sorted({False, evicting})):
            gains = {n: sum(w.on(n).memory_request for w in idle[n]) * evicts for n in choice}
            if shares := needs.split_over({n.id: self._free(n, after) + gains[n] for n in choice}):
                victims = []
                for share in shares:
                    node = self._nodes[share.node]
                    lacking = share.memory_request - self._free(node, after)
                    victims += _victims(node, idle[node], lacking) or []
                return _Option(shares, list(dict.fromkeys(victims)))
        return None

    def _settle(self, needs: ReplicaBounds, option: _Option) -> None:
        model = needs.model
        assert model.footprint
        for victim in option.victims:
            self._stop(victim, f"it is idle, and {model.name} needs the room")
        takes_spare = model.footprint.takes_spare
        self._staying.append(
            PlacedReplica("", model.name, model.version, option.shares, takes_spare, "starting")
        )

    def _idle(
        self, node: NodeCapacity, needs: ReplicaBounds, going: Sequence[PlacedReplica] = ()
    ) -> list[PlacedReplica]:
        """Those that could go from the node beside these, least recently used first."""
        idle = [
            worker
            for worker in self._staying
            if worker.id and node.id in worker.nodes and worker.model != needs.model.name
            if self._needs[worker.model].model.busy_since is None
            if not self._is_kept(worker, going)
        ]
        return sorted(idle, key=lambda worker: (self._needs[worker.model].model.used_at, worker.id))

    def _is_kept(self, worker: PlacedReplica, going: Sequence[PlacedReplica] = ()) -> bool:
        """Whether its model would fall below its minimum without its workers on these nodes."""
        needs = self._needs[worker.model]
        serving = self._current(needs, "serving")
        others = [w for w in serving if not w.nodes & worker.nodes and w not in going]
        return needs.model.low == "all" or len(others) < needs.model.low

    def _explain(self, needs: ReplicaBounds) -> UnschedulableReason:
        if not needs.allowed and (
            plain := list(filter(needs.model.is_let_on, self._nodes.values()))
        ):
            names = [node.name for node in plain]
            return UnschedulableReason(
                f"it needs the extra. On {' or '.join(names)}, {extra.ADVICE}", True
            )
        if not needs.allowed:
            names = [n.name + " (drained)" * n.drained for n in self._nodes.values()]
            pins = f", and its `nodes` are {', '.join(needs.model.pins)}" * bool(needs.model.pins)
            return UnschedulableReason(
                f"no Mac may run it: the fleet has {', '.join(names)}{pins}", True
            )
        if not needs.places:
            return UnschedulableReason(needs.shortfall(), True)
        holders, rooms = [], {}
        for node in self._open_to(needs):
            residents = [worker for worker in self._staying if node.id in worker.nodes]
            kept = sum(
                worker.on(node).memory_request for worker in residents if self._is_kept(worker)
            )
            rooms[node.id] = node.memory - kept
            listed = " and ".join(self._describe(worker, node) for worker in residents)
            holders.append(f"{node.name} ({gib(node.memory)}) holds {listed or 'nothing'}")
        if needs.is_split:
            nowhere, lasting = "no group of Macs", not needs.split_over(rooms)
        else:
            nowhere, lasting = "no Mac", max(rooms.values(), default=0) < needs.memory_request
        size = f"it needs {gib(needs.memory_request)} of memory"
        return UnschedulableReason(f"{size}, and {nowhere} has room: {'; '.join(holders)}", lasting)

    def _describe(self, worker: PlacedReplica, node: NodeCapacity) -> str:
        is_idle = self._needs[worker.model].model.busy_since is None
        why = "kept by min_replicas" if self._is_kept(worker) else "idle" if is_idle else "busy"
        return f"{worker.model} ({gib(worker.on(node).memory_request)}, {why})"

    def _is_retry(self, worker: PlacedReplica) -> bool:
        failed_on = self._needs[worker.model].model.failed_on
        return worker.state == "starting" and bool(worker.nodes & failed_on)

    def _grant(self) -> None:
        by_node = {id: self._grants_on(node) for id, node in self._nodes.items()}
        for worker in self._staying:
            shares = tuple(replace(s, held=by_node[s.node][worker]) for s in worker.shares)
            if worker.id:
                self._plan.memory_limits[worker.id] = tuple(share.held for share in shares)
            elif all(share.held >= share.memory_request for share in shares):
                self._plan.starts.append(replace(worker, shares=shares))
            else:
                self._plan.pending.append(worker)

    def _grants_on(self, node: NodeCapacity) -> dict[PlacedReplica, int]:
        """New workers come first. No grant grows into bytes that another still holds."""
        residents = [worker for worker in self._staying if node.id in worker.nodes]
        spare = max(0, self._free(node))
        takers = [worker for worker in residents if worker.takes_spare]
        # Each new try of a model that has failed here would otherwise shrink the others' caches.
        takers = [worker for worker in takers if not self._is_retry(worker)] or takers
        weight = sum(worker.on(node).memory_request for worker in takers)
        left = max(0, node.memory - sum(worker.on(node).held for worker in self._workers))
        memory_limits = {}
        for worker in sorted(residents, key=lambda worker: bool(worker.id)):
            own = worker.on(node)
            bonus = spare * own.memory_request // weight if worker in takers and weight else 0
            memory_limits[worker] = min(own.memory_request + bonus, own.held + left)
            left -= max(0, memory_limits[worker] - own.held)
        return memory_limits


def _victims(
    node: NodeCapacity, idle: list[PlacedReplica], lacking: int
) -> list[PlacedReplica] | None:
    """The first of these idle workers that must go to free so much of the node."""
    spare, victims = sum(worker.on(node).memory_request for worker in idle) - lacking, list(idle)
    if spare < 0:
        return None
    for worker in reversed(idle):
        if (size := worker.on(node).memory_request) <= spare:
            victims.remove(worker)
            spare -= size
    return victims


def _urgency(needs: ReplicaBounds, number: int) -> tuple[object, ...]:
    """Minimums, with the hardest to place first; then who has waited longest; then more load.

    A model that has only made room for its own next version does not lose that room.
    """
    if number < needs.least:
        return 0, not needs.model.vacated, number, needs.places, -needs.memory_request
    return 1, number, needs.model.busy_since or 0
