"""A Mac's move from its old node to its new one."""

from deployments.supervision import IngressReport
from mlx_fleet.cli.supervisor import handover
from mlx_fleet.cli.supervisor.handover import Handover, next_step
from mlx_fleet.cli.supervisor.state import MoveState, PeerState

BUSY = {"is_listening": True, "is_idle": False, "is_finished": False}
OLD = IngressReport(loaded=("a", "b"), held_bytes=1, is_redundant=False, **BUSY)
BLOCKED = IngressReport(models=("a", "b"), loaded=("a",), blocked=("b",))
READY = IngressReport(models=("a", "b"), loaded=("a", "b"))
STAYING = PeerState(id="c", uses=("old",))


def changed(report, **fields):
    return report.model_copy(update=fields)


def moving(id="c", **fields):
    return PeerState(id=id, uses=("old",), moves={"old": MoveState(**fields)})


class Move:
    def __init__(self, *, is_head=False):
        self.state, self._now, self._is_head = Handover(), 0, is_head

    def run(self, old, new, *peers, seconds=10):
        for _ in range(seconds):
            self._now += 1
            fixed = {"group": "old", "is_head": self._is_head, "own_id": "b", "now": self._now}
            self.state = next_step(self.state, old=old, new=new, peers=peers, **fixed)
        return self

    @property
    def has_switched(self):
        return self.state.switched_at is not None

    @property
    def evicts(self):
        return self.state.evicted_at is not None


def test_the_ports_move_once_the_new_cluster_has_each_loaded_model_that_is_still_wanted():
    assert not Move().run(OLD, None).has_switched
    waiting = Move().run(OLD, changed(READY, loaded=("a",)), seconds=2000)
    assert (waiting.has_switched, waiting.state.missing) == (False, ("b",))
    assert Move().run(OLD, READY, seconds=1).has_switched
    assert Move().run(OLD, IngressReport(models=("a", "new"), loaded=("a",))).has_switched
    assert Move().run(None, IngressReport(models=("a",))).has_switched


def test_the_old_node_ends_only_when_no_mac_has_a_request_on_it():
    move, finished = Move(), changed(OLD, is_finished=True)
    assert not move.run(OLD, READY).state.has_ended
    assert not move.run(finished, READY, moving(may_switch=True)).state.has_ended
    assert move.run(finished, READY, PeerState(id="c")).state.has_ended
    late = Move().run(OLD, READY, seconds=int(handover.DRAIN_LIMIT_S) + 2).state
    assert late.has_ended and late.is_overdue


def test_a_model_that_does_not_fit_twice_is_paused_at_an_idle_moment_or_after_a_wait():
    assert not Move().run(OLD, BLOCKED, seconds=30).has_switched
    assert Move().run(changed(OLD, is_idle=True), BLOCKED).has_switched
    assert Move().run(OLD, BLOCKED, seconds=60).has_switched


def test_it_is_not_paused_while_another_mac_would_keep_the_old_node_alive():
    for peer in (STAYING, moving(), moving(may_switch=True, wants_eviction=True)):
        assert not Move().run(OLD, BLOCKED, peer, seconds=100).has_switched
    assert Move().run(OLD, BLOCKED, moving(may_switch=True), seconds=100).has_switched


def test_workers_that_others_stand_in_for_give_way_one_mac_at_a_time():
    redundant = changed(OLD, is_redundant=True)
    for peer in (moving("a", wants_eviction=True), moving("c", is_evicting=True)):
        assert not Move().run(redundant, BLOCKED, peer).evicts
    move = Move().run(redundant, BLOCKED, moving("c", may_switch=True, wants_eviction=True))
    assert (move.evicts, move.has_switched) == (True, False)
    assert not Move().run(redundant, READY, moving()).evicts


def test_an_upgraded_mac_keeps_what_the_others_still_need_of_its_old_node():
    finished = changed(OLD, is_finished=True)
    sole = Move().run(finished, READY, STAYING)
    assert (sole.evicts, sole.state.has_ended) == (False, False)
    for is_head in (False, True):
        move = Move(is_head=is_head).run(changed(finished, is_redundant=True), READY, STAYING)
        assert move.evicts
        assert move.run(changed(finished, held_bytes=0), READY, STAYING).state.has_ended != is_head
