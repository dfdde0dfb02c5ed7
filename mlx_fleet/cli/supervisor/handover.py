"""The steps by which a Mac leaves its old node for a new one. This is a pure function.

The old node serves until the new cluster has its models. Then the new ingress opens the ports, the
old one finishes its requests, and the old node ends once no other Mac's requests need it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from deployments.supervision import IngressReport
from mlx_fleet.cli.supervisor.state import MoveState, PeerState

# What the other Macs and the new controller say lags, so a condition must hold for this long.
SETTLE_S = 5.0
# Where a model must stop before it can load again, the switch waits this long for an idle moment.
IDLE_WAIT_S = 45.0
# The old ingress's requests are cut after this long.
DRAIN_LIMIT_S = 900.0


@dataclass(frozen=True, slots=True)
class Handover:
    """The progress of one old node. Each time is when its condition began to hold."""

    switched_at: float | None = None
    blocked_since: float | None = None
    unused_since: float | None = None
    # When its evicted workers were last seen to hold memory.
    evicted_at: float | None = None
    shared: MoveState = field(default_factory=MoveState)
    # The models that the new cluster lacks.
    missing: tuple[str, ...] = ()
    # Whether its own requests have had their time, and whether the node is to end.
    is_overdue: bool = False
    has_ended: bool = False


def next_step(
    before: Handover,
    *,
    old: IngressReport | None,
    new: IngressReport | None,
    group: str,
    is_head: bool,
    own_id: str,
    peers: Sequence[PeerState],
    now: float,
) -> Handover:
    """Take one step. A report is None where there is no ingress that works.

    `group` is the old node's, and `is_head` says whether it is the head of that group.
    """

    def since(start: float | None, holds: object) -> float | None:
        return (now if start is None else start) if holds else None

    def lasted(start: float | None) -> float:
        return -1 if start is None else now - start

    users = [peer for peer in peers if group in peer.uses]
    moves = {peer.id: peer.moves[group] for peer in peers if group in peer.moves}
    missing = (
        tuple(m for m in old.loaded if m in new.models and m not in new.loaded)
        if old and new
        else ()
    )
    blocked_since = since(before.blocked_since, new and new.blocked)
    is_blocked = lasted(blocked_since) >= SETTLE_S
    may_switch = new is not None and (not missing or (is_blocked and {*missing} <= {*new.blocked}))

    # Workers that others can stand in for go early: for their memory, or to let the node end.
    is_waited_for = before.switched_at is not None and any(user.id not in moves for user in users)
    is_evictable = bool(old and old.held_bytes and old.is_redundant)
    wants_eviction = is_evictable and (is_blocked or is_waited_for) and before.evicted_at is None
    is_turn = before.shared.wants_eviction and not any(
        move.is_evicting or (move.wants_eviction and id < own_id) for id, move in moves.items()
    )
    evicted_at = before.evicted_at
    if (wants_eviction and is_turn) or (evicted_at is not None and old and old.held_bytes):
        evicted_at = now
    is_evicting = 0 <= lasted(evicted_at) < SETTLE_S
    shared = MoveState(
        may_switch=may_switch, wants_eviction=wants_eviction, is_evicting=is_evicting
    )

    # A switch with a model missing pauses it until the old nodes have ended, so all must be ready.
    must_pause = (
        not any(move.wants_eviction or move.is_evicting for move in (shared, *moves.values()))
        and all(user.id in moves and moves[user.id].may_switch for user in users)
        and (not old or old.is_idle or lasted(blocked_since) >= IDLE_WAIT_S)
    )
    switches = may_switch and (not missing or must_pause)
    switched_at = since(before.switched_at, switches or before.switched_at is not None)

    is_overdue = lasted(switched_at) >= DRAIN_LIMIT_S
    is_finished = not old or old.is_finished or is_overdue
    is_empty = old is not None and not old.held_bytes and not is_head
    unused_since = since(before.unused_since, is_finished and (is_empty or not users))
    has_ended = lasted(unused_since) >= (SETTLE_S if peers else 0)
    return Handover(
        switched_at, blocked_since, unused_since, evicted_at, shared, missing, is_overdue, has_ended
    )
