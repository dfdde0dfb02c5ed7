"""What to say of a model, from its workers and from what placement could do for it."""

from dataclasses import dataclass

from deployments.controller import placement
from deployments.ingress.pool import describe
from deployments.ingress.seat import Seat
from deployments.ingress.wish import Wish
from servicer.protocol.status import Health


@dataclass(frozen=True, slots=True)
class Outlook:
    # What holds while no worker serves.
    health: Health
    # Whether a request should then fail at once.
    is_hopeless: bool
    # Whether its workers are still being started, stopped or replaced.
    is_changing: bool
    # Whether this version serves, or would when asked, and no earlier one is left.
    is_met: bool
    # Why it is not as the config asks, if so.
    trouble: str


def outlook_for(
    wish: Wish, seats: list[Seat], plan: placement.PlacementPlan, *, misses_a_mac: bool, now: float
) -> Outlook:
    """`seats` are those of every version. A Mac that it has run on is worth waiting for."""
    name, failures, on_demand = wish.config.name, wish.failures, wish.config.min_replicas == 0
    obstacle = plan.obstacles.get(name)
    staying = [seat for seat in seats if not seat.assignment.leaving]
    pending = [worker for worker in plan.pending if worker.model == name]
    statuses = [status for seat in staying if seat.link and (status := seat.link.status)]
    tries = [seat.assignment.nodes for seat in staying if not seat.assignment.has_served]
    tries += [worker.nodes for worker in pending]

    causes = [wish.fault, *(describe(failure.status) for failure in failures.values())]
    trouble = "; ".join(filter(None, [*causes, obstacle.reason if obstacle else ""]))
    is_leaving = any(seat.assignment.leaving and seat.assignment.has_served for seat in seats)
    is_starting = any(nodes.isdisjoint(failures) for nodes in tries)
    is_changing = wish.is_measuring or is_leaving or is_starting

    has_prospects = (
        is_changing
        or misses_a_mac
        or any(seat.assignment.has_served for seat in staying)
        or any(status.state == "downloading" for status in statuses)
        or (obstacle is not None and not obstacle.lasting)
    )
    # A model that starts on demand is tried again by the first request after the pause.
    has_failed = any(not on_demand or now < failure.retry_at for failure in failures.values())
    failed = (has_failed or bool(wish.fault)) and not has_prospects
    if failed or obstacle:
        health = Health(False, trouble, failed)
    elif on_demand and not any(status.state == "suspect" for status in statuses):
        health = Health(True)
    else:
        waiting = "for memory to be given back" if pending else "for a worker to start"
        health = Health(False, "; ".join(map(describe, statuses)) or f"waiting {waiting}")
    is_hopeless = failed or (obstacle is not None and not has_prospects)
    versions = {seat.assignment.version for seat in staying if seat.assignment.has_served}
    is_met = versions == {wish.version} or (not versions and health.serving)
    return Outlook(health, is_hopeless, is_changing, is_met, trouble)
