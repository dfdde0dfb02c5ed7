"""The election, in single cases and among simulated Macs that crash, sleep and are cut apart."""

import itertools
import random
from dataclasses import dataclass

import pytest

from mlx_fleet.cli.supervisor.election import elect, holds_name
from mlx_fleet.cli.supervisor.state import ClusterInfo, HeadedCluster, PeerState

FOUND_AFTER_TICKS, SILENT_TICKS = 4, 3


def head(id, *, term=1, size=1, release="1", **fields):
    cluster = ClusterInfo(id=f"{id}{term}", term=term, head=id, address="", release=release)
    headed = HeadedCluster(cluster=cluster, size=size, **fields)
    return PeerState(id=id, release=release, cluster=cluster.id, heads=(headed,))


def laptop(state):
    return state.model_copy(update={"is_laptop": True})


def alone(id, **fields):
    return PeerState(id=id, **{"release": "1"} | fields)


@pytest.mark.parametrize(
    ("own", "peers", "outcome"),
    [
        (alone("a"), [], "found"),
        (alone("a", can_found=False), [], "wait"),
        (alone("b"), [alone("a", can_found=False)], "found"),
        (alone("b"), [alone("a")], "wait"),
        (alone("b"), [alone("a", is_laptop=True)], "found"),
        (alone("b"), [alone("a", is_leaving=True)], "found"),
        (alone("b"), [alone("a", cluster="beyond this Mac's reach")], "found"),
        (alone("a"), [head("b")], "b"),
        (alone("a"), [head("b", is_open=False)], "found"),
        (alone("b"), [head("a", release="2")], "found"),
        (head("a"), [head("b", term=2)], "b"),
        (head("a", size=2), [head("b", term=2)], "a"),
        (head("b"), [head("a")], "a"),
        (head("b"), [laptop(head("a", term=2))], "b"),
        (head("a", has_slept=True), [laptop(head("b", term=2))], "b"),
        (alone("b"), [head("a").model_copy(update={"release": "2"})], "a"),
    ],
)
def test_a_mac_joins_the_best_cluster_of_its_release_or_the_best_mac_founds_one(
    own, peers, outcome
):
    choice = elect(own, peers, may_found=True)
    assert (choice if isinstance(choice, str) else choice.cluster.head) == outcome
    assert elect(own, peers, may_found=False) == ("wait" if outcome == "found" else choice)


def test_the_name_stays_with_its_holder_for_as_long_as_that_serves():
    first, holder = alone("a", is_serving=True), alone("b", is_serving=True, has_name=True)
    assert [holds_name(first, [holder]), holds_name(holder, [first])] == [False, True]
    assert holds_name(first, [holder.model_copy(update={"is_serving": False})])
    assert not holds_name(holder, [first.model_copy(update={"has_name": True})])
    assert not holds_name(alone("a"), [])


@dataclass
class SimulatedMac:
    """It acts on what the others said when it last heard them, which may be out of date."""

    id: str
    is_laptop: bool
    side: int = 0
    is_awake: bool = True
    cluster: ClusterInfo | None = None
    term: int = 0
    waited: int = 0
    has_slept: bool = False

    def __post_init__(self):
        self.heard = {}

    def state(self):
        heads = ()
        if self.cluster and self.cluster.head == self.id:
            members = [s for s, _ in self.heard.values() if s.cluster == self.cluster.id]
            self.has_slept &= not members
            heads = (
                HeadedCluster(
                    cluster=self.cluster, size=1 + len(members), has_slept=self.has_slept
                ),
            )
        cluster = self.cluster.id if self.cluster else None
        return PeerState(id=self.id, is_laptop=self.is_laptop, cluster=cluster, heads=heads)

    def wake(self):
        self.is_awake, self.has_slept, self.heard = True, True, {}

    def tick(self, now, others, chance):
        for other in others:
            if other.is_awake and other.side == self.side and chance.random() < 0.9:
                self.heard[other.id], self.term = (other.state(), now), max(self.term, other.term)
        self.heard = {id: own for id, own in self.heard.items() if own[1] > now - 2 * SILENT_TICKS}
        peers = [state for state, _ in self.heard.values()]
        choice = elect(self.state(), peers, may_found=self.waited >= FOUND_AFTER_TICKS)
        if choice == "found":
            self.term, self.has_slept = self.term + 1, False
            self.cluster = ClusterInfo(
                id=f"{self.id} {now}", term=self.term, head=self.id, address="", release=""
            )
        else:
            self.cluster = None if choice == "wait" else choice.cluster
        self.waited = 0 if self.cluster else self.waited + 1


def run(macs, clock, ticks, chance):
    for now in itertools.islice(clock, ticks):
        for mac in chance.sample(macs, len(macs)):
            if mac.is_awake:
                mac.tick(now, [other for other in macs if other is not mac], chance)


def clusters_by_side(macs):
    awake = [mac for mac in macs if mac.is_awake]
    return {mac.side: {m.cluster for m in awake if m.side == mac.side} for mac in awake}


@pytest.mark.parametrize("seed", range(60))
def test_each_side_settles_on_one_cluster_whatever_has_happened(seed):
    chance, clock = random.Random(seed), itertools.count()
    macs = [SimulatedMac(str(n), chance.random() < 0.5) for n in range(chance.randint(2, 5))]
    for _ in range(4):
        for _ in range(chance.randint(1, 5)):
            mac, fault = chance.choice(macs), chance.choice(["crash", "sleep", "partition", "heal"])
            if fault == "crash":
                mac.cluster, mac.heard, mac.waited, mac.is_awake = None, {}, 0, True
            elif fault == "sleep" and mac.is_awake:
                mac.is_awake = False
            elif fault == "sleep":
                mac.wake()
            else:
                for other in macs:
                    other.side = chance.randrange(2) if fault == "partition" else 0
            run(macs, clock, chance.randint(0, 8), chance)
        run(macs, clock, 30, chance)
        settled = clusters_by_side(macs)
        for side, (cluster,) in settled.items():
            assert any(m.id == cluster.head and m.side == side and m.is_awake for m in macs)
        run(macs, clock, 10, chance)
        assert clusters_by_side(macs) == settled


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("seed", range(5))
def test_a_head_that_wakes_never_takes_the_head_back(count, seed):
    chance, clock = random.Random(seed), itertools.count()
    macs = [SimulatedMac(str(number), is_laptop=number > 0) for number in range(count)]
    run(macs, clock, 20, chance)
    assert macs[0].cluster.head == "0"
    macs[0].is_awake = False
    run(macs, clock, 30, chance)
    later = macs[1].cluster
    macs[0].wake()
    run(macs, clock, 20, chance)
    assert clusters_by_side(macs) == {0: {later}}
