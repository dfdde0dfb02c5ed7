"""Brings the running fleet to the config: it looks, asks `placement`, and carries the plan out."""

import asyncio
import math
import time
from dataclasses import asdict, dataclass, replace

from deployments import ray_internals
from deployments.controller import placement
from deployments.controller.autoscaler import Autoscaler
from deployments.ingress.cluster import ClusterBackend
from deployments.ingress.outlook import Outlook, outlook_for
from deployments.ingress.pool import Pool
from deployments.ingress.seat import MAX_CRASHES, SILENT_AFTER_S, Seat
from deployments.ingress.wish import Wish, version_of
from deployments.ledger import Assignment, Ledger, Share
from deployments.worker import applications
from servicer.config import FleetConfig, ModelConfig
from servicer.protocol.status import Health, Machine
from servicer.serving.model_registry import ModelRegistry

# A model that is placed first can take another's only node, so sizes and nodes get time to come.
GATHER_S = 10.0
ASK_SERVE_S = 30.0
ASK_SERVE_WHILE_CHANGING_S = 0.5
# A request that was read with a model's old tokenizer has this long to reach the old workers.
OLD_TOKENIZER_S = 3.0
# A Mac of a group that left while no ingress was running.
ABSENT = Machine("a Mac", "", 0)


@dataclass(frozen=True, slots=True)
class Overview:
    """For the commands that operate the fleet."""

    config: FleetConfig
    nodes: list[placement.NodeCapacity]
    assignments: list[Assignment]
    # Empty until the config has been acted on.
    outlooks: dict[str, Outlook]


class Supervisor:
    def __init__(
        self,
        backend: ClusterBackend,
        registry: ModelRegistry,
        *,
        fleet: str,
        worker: type,
        code: str,
    ) -> None:
        """`fleet` is the name of the ingress's application."""
        self.outlooks: dict[str, Outlook] = {}
        self._backend = backend
        self._registry = registry
        self._fleet = fleet
        self._worker_class = worker
        self._code = code
        self._saved = ""
        self._asked_serve_at = self._configured_at = -math.inf
        self._next: dict[str, tuple[ModelConfig, Wish]] = {}
        self._current_at: dict[Pool, float] = {}
        # The models with a worker that starts once memory has been given back.
        self._pending: set[str] = set()
        self._adopt(backend.ledger)

    def configure(self, config: FleetConfig) -> None:
        """A changed model goes on as it was until its tokenizer is open and its size is known."""
        backend, before = self._backend, self._backend.wishes
        known = self._all_wishes()
        backend.wait_s, backend.wishes, self._next = config.worker_wait_s, {}, {}
        for model in config.models:
            old, version = before.get(model.name), version_of(model, self._code)
            wish = next((wish for wish in known if wish.version == version), None)
            wish = wish or Wish(model, self._code, old.demand if old else Autoscaler())
            backend.wishes[model.name], self._next[model.name] = old or wish, (model, wish)
        for wish in set(known) - set(self._all_wishes()):
            wish.close()
        backend.current = {
            model.name: backend.current.get(model.name) or backend.pool_for(model)
            for model in config.models
        }
        self._registry.update(config.models)
        self.outlooks, self._configured_at = {}, time.monotonic()

    def drain(self, name: str, *, drained: bool) -> str:
        name = self._backend.roster.drain(name, drained=drained)
        self.outlooks = {}
        self._save()
        return name

    async def follow(self) -> None:
        """For an ingress that is not in charge, and whose last streams may need other workers."""
        self._adopt(await asyncio.to_thread(Ledger.read, self._fleet))
        for pool in self._backend.pools:
            pool.refresh()

    async def lead(self) -> None:
        backend = self._backend
        for pool in backend.pools:
            pool.refresh()
        if not backend.roster.nodes:
            return
        await self._ask_serve()
        gone = self._clear_away()
        # Nothing waits from here to the save, so no poll tells of a grant that is not on record.
        now, starts = time.monotonic(), []
        for wish in self._all_wishes():
            wish.note_nodes(backend.roster.nodes)
        self._take_up_changes()
        self._learn(now)
        is_gathering = backend.roster.is_greeting or any(
            wish.is_measuring for wish in backend.wishes.values()
        )
        if not is_gathering or now > self._configured_at + GATHER_S:
            models = [wish.as_model() for wish in backend.wishes.values()]
            workers = [seat.as_worker(now) for seat in backend.seats]
            plan = placement.place(models, backend.roster.nodes, workers)
            starts = self._carry_out(plan)
            self._switch_models(now)
            self._judge(plan, now)
        self._save()
        for seat in gone:
            await asyncio.to_thread(applications.stop, seat.assignment)
            await seat.handle.shutdown_async()
        for assignment in starts:
            await asyncio.to_thread(applications.start, self._worker_class, assignment, self._fleet)
        for pool in backend.pools:
            await self._see_off(pool, now)

    def _all_wishes(self) -> list[Wish]:
        """Those in force, and then those that wait to replace them."""
        return [*self._backend.wishes.values(), *(wish for _, wish in self._next.values())]

    def _adopt(self, ledger: Ledger) -> None:
        seated = {seat.assignment.id for seat in self._backend.seats}
        for assignment in list(ledger.assignments.values()):
            if assignment.id not in seated and assignment.shares[0].node in ledger.machines:
                machines = [ledger.machines.get(s.node, ABSENT) for s in assignment.shares]
                seat = Seat(assignment, machines, applications.handle_of(assignment))
                self._backend.pool_for(assignment.config).seats.append(seat)

    def _save(self) -> None:
        ledger = self._backend.ledger
        ledger.assignments = {seat.assignment.id: seat.assignment for seat in self._backend.seats}
        if (text := ledger.model_dump_json()) != self._saved:
            ray_internals.store_value(self._fleet, text)
            self._saved = text

    async def _ask_serve(self) -> None:
        seats, now = self._backend.seats, time.monotonic()
        is_changing = any(seat.is_deleted or not seat.link for seat in seats)
        if now > self._asked_serve_at + (
            ASK_SERVE_WHILE_CHANGING_S if is_changing else ASK_SERVE_S
        ):
            self._asked_serve_at = now
            faults = await asyncio.to_thread(applications.faults)
            for seat in seats:
                seat.is_gone = seat.assignment.id not in faults
                self._note_failure(seat, faults.get(seat.assignment.id, ""), now)

    def _clear_away(self) -> list[Seat]:
        """A seat's memory counts until its application or its node is gone."""
        backend, now = self._backend, time.monotonic()
        live = backend.ledger.machines
        gone = [s for s in backend.seats if s.is_gone or s.assignment.shares[0].node not in live]
        for seat in gone:
            backend.pool_for(seat.assignment.config).seats.remove(seat)
            if seat.link:
                seat.link.retire()
            backend.note(f"{seat.assignment.config.name} on {seat.where} has stopped")
        for seat in backend.seats:
            if seat.machines[1:]:
                self._watch_group(seat, now)
            self._note_failure(seat, seat.failure(now), now)
        return gone

    def _watch_group(self, seat: Seat, now: float) -> None:
        """A group that has lost a shard leaves, and placement forms another."""
        own, link, live = seat.assignment, seat.link, self._backend.ledger.machines
        is_silent = own.has_served and now > seat.heard_at + SILENT_AFTER_S
        if is_silent and (not link or link.is_suspect):
            for share in own.shares[1:]:  # they end when the first falls silent
                share.grant = share.held = 0
        if own.leaving:
            return
        if away := [
            m.name for m, s in zip(seat.machines, own.shares, strict=True) if s.node not in live
        ]:
            own.leaving = True
            self._backend.note(f"{own.config.name} on {seat.where} will stop: {away[0]} has left")
        elif link and (loss := link.loss):
            wish, node = self._backend.wishes.get(own.config.name), own.shares[loss.shard].node
            count = wish.note_loss(node, now, had_served=link.has_served) if wish else 0
            if loss.is_load_failure or count >= MAX_CRASHES:
                self._note_failure(seat, loss.cause, now, loss.shard)
            own.leaving = True
        elif is_silent and (wish := self._backend.wishes.get(own.config.name)):
            wish.note_loss(own.shares[0].node, now, had_served=True)

    def _note_failure(self, seat: Seat, cause: str, now: float, shard: int = 0) -> None:
        own, wish = seat.assignment, self._backend.wishes.get(seat.assignment.config.name)
        if cause and not own.leaving:
            own.leaving = True
            if wish and wish.version == own.version:
                wish.note_failure(own.shares[shard].node, seat.machines[shard], cause, now)
            if not (seat.link and (seat.link.load_failure or seat.link.loss)):
                self._backend.note(f"{own.config.name} on {seat.where} failed: {cause}")

    def _take_up_changes(self) -> None:
        wishes = self._backend.wishes
        for name, (config, wish) in list(self._next.items()):
            old, in_use = wishes[name], self._registry.in_use(name)
            if self._registry.can_switch(name) and (wish.is_sized or not old.footprint):
                del self._next[name]
                wishes[name], wish.config = wish, config
            elif (
                self._fault_of_change(name) and old.config.cache_namespace != in_use.cache_namespace
            ):
                # An earlier change is under way, whose tokenizer the catalog no longer has.
                wishes[name] = Wish(in_use, self._code, old.demand)
            if wishes[name] is not old and old is not wish:
                old.close()

    def _fault_of_change(self, name: str) -> str:
        return self._registry.fault_of_next(name) or self._next[name][1].fault

    def _learn(self, now: float) -> None:
        backend = self._backend
        for name, wish in backend.wishes.items():
            own = [s.assignment for s in backend.seats if s.assignment.config.name == name]
            staying = [assignment for assignment in own if not assignment.leaving]
            wish.demand.update(wish.config, len({a.shares[0].node for a in staying}), now)
            alike = [assignment for assignment in staying if assignment.version == wish.version]
            trying = {node for a in alike for node in a.nodes}
            proven = {node for a in alike if a.has_served for node in a.nodes}
            wish.vacated |= {node for a in own if a.version != wish.version for node in a.nodes}
            wish.vacated -= trying
            live = backend.ledger.machines.keys() - proven
            wish.forget_failures(live=live, trying=trying, now=now)

    def _carry_out(self, plan: placement.PlacementPlan) -> list[Assignment]:
        """Return the workers to start."""
        backend = self._backend
        for seat in backend.seats:
            own = seat.assignment
            for share, grant in zip(own.shares, plan.memory_limits.get(own.id, ()), strict=False):
                share.grant, share.held = grant, max(share.held, grant)
            if reason := plan.stops.get(own.id):
                own.leaving = True
                backend.note(f"{own.config.name} on {seat.where} will stop: {reason}")
        self._pending = {worker.model for worker in plan.pending}
        starts = [
            Assignment(
                id=applications.new_name(self._fleet, worker.model),
                config=backend.wishes[worker.model].config,
                version=worker.version,
                shares=[Share(**asdict(share), grant=share.held) for share in worker.shares],
                takes_spare=worker.takes_spare,
            )
            for worker in plan.starts
        ]
        self._adopt(Ledger(assignments={a.id: a for a in starts}, machines=backend.ledger.machines))
        return starts

    def _switch_models(self, now: float) -> None:
        """New requests go to new weights once those serve, or once the old have to make room."""
        backend = self._backend
        for name, wish in backend.wishes.items():
            old, new = backend.current[name], backend.pool_for(wish.config)
            self._current_at[old] = now
            is_over = all(seat.assignment.leaving for seat in old.seats)
            if name not in self._next and (new is old or new.serving or is_over):
                self._registry.switch(name)
                backend.current[name], new.config = new, wish.config

    def _judge(self, plan: placement.PlacementPlan, now: float) -> None:
        backend, outlooks = self._backend, {}
        away = set(backend.roster.absent)
        for name, wish in backend.wishes.items():
            pool = backend.current[name]
            seats = [seat for seat in backend.seats if seat.assignment.config.name == name]
            homes = away | {machine.name for seat in pool.seats for machine in seat.machines}
            pool.rooms = {name: room for name, room in pool.rooms.items() if name in homes}
            misses = bool(away & pool.rooms.keys())
            outlook = outlook_for(wish, seats, plan, misses_a_mac=misses, now=now)
            pool.outlook, pool.is_hopeless = outlook.health, outlook.is_hopeless
            if name in self._next:
                fault = self._fault_of_change(name)
                outlook = replace(outlook, is_changing=not fault, is_met=False, trouble=fault)
            if outlook.trouble and not wish.failures:
                earlier = self.outlooks.get(name)
                if earlier is None or not earlier.trouble:
                    backend.note(f"{name}: {outlook.trouble}")
            outlooks[name] = outlook
        self.outlooks = outlooks

    async def _see_off(self, pool: Pool, now: float) -> None:
        """A worker that leaves takes no new stream. Its own move if they can, or else end there."""
        backend = self._backend
        wish = backend.wishes.get(pool.config.name)
        is_next = wish is not None and wish.config.cache_namespace == pool.config.cache_namespace
        is_current = is_next or pool in backend.current.values()
        is_wanted = pool.open_sequences or now < self._current_at.get(pool, 0) + OLD_TOKENIZER_S
        for seat in [seat for seat in pool.seats if seat.assignment.leaving]:
            if link := seat.link:
                others = [other for other in pool.serving if other is not link]
                if not is_current and is_wanted and link.state == "serving" and not others:
                    continue  # no other worker will ever have these weights
                link.close_to_new_streams()
                can_move = all(
                    any(
                        o.room > claim.length and (o.takes_images or not claim.request.images)
                        for o in others
                    )
                    for claim in link.claims
                )
                # A group's successor needs its Macs, and is where its streams go on.
                if can_move or (
                    is_next and link.machines[1:] and pool.config.name in self._pending
                ):
                    link.retire()
            if not (seat.streams or seat.is_deleted or (link and link.is_lending)):
                seat.is_deleted = True
                await asyncio.to_thread(applications.stop, seat.assignment)
        if not is_current and not pool.seats:
            pool.outlook, pool.is_hopeless = Health(False, "it has been changed or removed"), True
            if not is_wanted:
                backend.forget(pool)
                self._current_at.pop(pool, None)
