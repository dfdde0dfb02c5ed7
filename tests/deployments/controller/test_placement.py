"""Placement, in single cases and in a simulated fleet."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from deployments.controller.placement import (
    Allocation,
    ModelNeeds,
    NodeCapacity,
    PlacedReplica,
    place,
)
from deployments.controller.placement.bounds import GIB
from servicer.models.footprint import PROCESS_BYTES, Footprint, LayerFootprint
from servicer.models.layers import LayerSizes

LAYERS = 40


def node(name, gib, **fields):
    return NodeCapacity(name, name, gib * GIB, **fields)


def model(name, gib, min_replicas=1, revision="1", **fields):
    return ModelNeeds(name, revision, Footprint(gib * GIB, gib * GIB), min_replicas, **fields)


def large(name, gib, *arguments, rest=0, **fields):
    """It can be split. Beside its process, `gib` is all layers but for the `rest`."""
    each = (gib * GIB - rest - PROCESS_BYTES) // LAYERS
    layer_footprint = LayerFootprint(LayerSizes((each,) * LAYERS, rest), 0, 0)
    return model(name, gib, *arguments, layer_footprint=layer_footprint, **fields)


def memory_held(replica):
    return tuple(rank.memory_held for rank in replica.ranks)


def holding(replica, sizes):
    pairs = zip(replica.ranks, sizes, strict=True)
    return replace(replica, ranks=tuple(replace(rank, memory_held=size) for rank, size in pairs))


def asked(model, at=0):
    return replace(model, busy_since=at, used_at=at, wanted=max(model.wanted, 1), kept=1)


class SimulatedFleet:
    """Carries plans out, and checks each. Workers take a round to load, shrink or leave."""

    def __init__(self, models, nodes, broken=lambda replica: False):
        self.models, self.nodes, self.replicas, self.broken = models, nodes, [], broken
        self.started, self.stopped, self.fewest = [], [], {}
        self._ids = map(str, itertools.count())

    def where(self, name):
        serving = (w for w in self.replicas if w.model == name and w.state == "serving")
        return sorted("+".join(rank.node for rank in w.ranks) for w in serving)

    def round(self, progresses=lambda: True):
        live = {node.id for node in self.nodes}
        self.replicas = [
            replica if replica.nodes <= live else replace(replica, state="leaving")
            for replica in self.replicas
            if replica.ranks[0].node in live
        ]
        plan = self.plan = place(self.models, self.nodes, self.replicas)
        self._check(plan)
        self.started += plan.starts
        self.stopped += [replica for replica in self.replicas if replica.id in plan.stops]
        following = [replace(replica, id=next(self._ids)) for replica in plan.starts]
        for replica in self.replicas:
            memory_limits = plan.memory_limits.get(replica.id, memory_held(replica))
            if replica.id in plan.stops:
                following.append(replace(replica, state="leaving"))
            elif not progresses():
                following.append(holding(replica, map(max, memory_held(replica), memory_limits)))
            elif replica.state == "starting" and self.broken(replica):
                self._fail(replica)
            elif replica.state != "leaving":
                following.append(replace(holding(replica, memory_limits), state="serving"))
        changed, self.replicas = set(following) != set(self.replicas), following
        for name in {model.name for model in self.models}:
            self.fewest[name] = min(self.fewest.get(name, 99), len(self.where(name)))
        return changed

    def settle(self):
        self.started, self.stopped, self.fewest = [], [], {}
        assert any(not self.round() for _ in range(200)), "it never comes to rest"
        assert not (self.plan.starts or self.plan.stops or self.plan.pending)
        return self

    def _fail(self, replica):
        first = {replica.ranks[0].node}
        self.models = [
            replace(m, failed_on=m.failed_on | first, backing_off=m.backing_off | first)
            if (m.name, m.revision) == (replica.model, replica.revision)
            else m
            for m in self.models
        ]

    def _check(self, plan):
        models = {model.name: model for model in self.models}
        granted = [holding(w, plan.memory_limits.get(w.id, memory_held(w))) for w in self.replicas]
        for node in self.nodes:
            pairs = zip(self.replicas, granted, strict=True)
            most = [
                max(before.on(node).memory_held, after.on(node).memory_held)
                for before, after in pairs
            ]
            new = [replica for replica in plan.starts if node.id in replica.nodes]
            assert sum(most) + sum(replica.on(node).memory_held for replica in new) <= node.memory
            assert all(w.on(node).memory_held >= w.on(node).memory_request for w in granted + new)
            assert all(models[replica.model].may_run_on(node) for replica in new)
        for replica in filter(lambda replica: replica.is_split, plan.starts):
            layers = [layer for rank in replica.ranks for layer in range(*rank.layers)]
            assert layers == list(range(LAYERS))
            assert len(replica.nodes) == len(replica.ranks)
        for replica in self.replicas:
            if "needs the room" in plan.stops.get(replica.id, ""):
                victim = models[replica.model]
                rest = [w for w in self.replicas if w.model == victim.name and w.state == "serving"]
                assert victim.busy_since is None or "standby" in plan.stops[replica.id]
                assert victim.min_replicas != "all"
                assert len({w.ranks[0].node for w in rest if w.id not in plan.stops}) >= (
                    1 if victim.min_replicas is None else victim.min_replicas
                )


BOUNDS = st.sampled_from([(0, 1), (0, "all"), (1, 1), (1, "all"), (2, 3), ("all", "all")])
NODES = st.lists(
    st.builds(node, st.sampled_from("abcd"), st.sampled_from([4, 8, 16]), drained=st.booleans()),
    max_size=4,
    unique_by=lambda node: node.id,
).map(lambda nodes: [replace(n, drained=n.drained and n.id == "a") for n in nodes])


@st.composite
def models(draw):
    found = []
    for name in draw(st.lists(st.sampled_from("uvwxyz"), min_size=1, unique=True)):
        (min_replicas, max_replicas), wanted = draw(BOUNDS), draw(st.sampled_from([0, 0, 1, 3]))
        revision = draw(st.sampled_from("112"))
        gib = 1 + (ord(name) + int(revision)) % 4 * 2
        node_selector = draw(st.sampled_from([(), (), (), ("a",), ("b", "c")]))
        gib, shards = (gib * 2 + 1, "auto") if name in "uv" else (gib, 2 if name == "w" else "auto")
        fields = {
            "max_replicas": max_replicas,
            "node_selector": node_selector,
            "wanted": wanted,
            "kept": 3,
            "shards": shards,
        }
        own = large(name, gib, min_replicas, revision, **fields)
        own = replace(own, used_at=draw(st.integers(0, 9)))
        found.append(replace(own, busy_since=own.used_at) if wanted else own)
    return found


@seed(0)
@settings(max_examples=200)
@given(
    st.lists(st.tuples(models(), NODES, st.integers(0, 6)), min_size=1, max_size=4), st.randoms()
)
def test_no_history_overcommits_a_node_or_evicts_wrongly_and_then_nothing_changes(history, chance):
    fleet, sizes = SimulatedFleet([], []), {}
    for fleet.models, nodes, rounds in history:
        fleet.nodes = [replace(n, memory=sizes.setdefault(n.id, n.memory)) for n in nodes]
        for _ in range(rounds):
            fleet.round(lambda: chance.random() < 0.6)
    replicas = fleet.settle().replicas
    assert fleet.plan.memory_limits == {replica.id: memory_held(replica) for replica in replicas}
    assert not fleet.settle().started + fleet.stopped
    for own in fleet.models:
        assert (
            fleet.where(own.name)
            or own.name in fleet.plan.unschedulable
            or not (own.min_replicas or own.wanted)
        )


def test_a_lone_worker_is_granted_its_node_and_gives_half_back_before_another_starts():
    fleet = SimulatedFleet([model("a", 2)], [node("mac", 8)]).settle()
    assert [memory_held(replica) for replica in fleet.replicas] == [(8 * GIB,)]
    fleet.models.append(model("b", 2))
    fleet.round(lambda: False)
    fleet.round(lambda: False)
    assert [replica.model for replica in fleet.plan.pending] == ["b"]
    assert [memory_held(replica) for replica in fleet.settle().replicas] == [(4 * GIB,)] * 2
    assert not fleet.stopped


def test_the_least_recently_used_idle_model_gives_way_and_stays_away():
    idle = {name: model(name, 4, 0, kept=1, used_at=n) for n, name in enumerate("bac")}
    fleet = SimulatedFleet([asked(idle["a"]), asked(idle["b"])], [node("mac", 8)]).settle()
    fleet.models = [idle["a"], idle["b"], asked(idle["c"])]
    assert [replica.model for replica in fleet.settle().stopped] == ["b"]
    assert [replica.model for replica in fleet.started] == ["c"]


def test_a_second_worker_evicts_nothing():
    fleet = SimulatedFleet([asked(model("a", 8, 0))], [node("x", 8), node("y", 8)]).settle()
    fleet.models = [model("a", 8, 0, kept=1), asked(model("b", 8, 0, wanted=2))]
    assert not fleet.settle().stopped


def test_without_room_the_message_names_what_holds_it():
    residents = [model("a", 4), asked(model("b", 4, 0))]
    fleet = SimulatedFleet(residents, [node("mac", 8)]).settle()
    fleet.models = [*residents, asked(model("c", 3, 0)), model("d", 5)]
    small, big = (fleet.settle().plan.unschedulable[name] for name in "cd")
    assert small.reason == (
        "it needs 3.0 GiB of memory, and no Mac has room: mac (8.0 GiB) holds "
        "a (4.0 GiB, kept by min_replicas) and b (4.0 GiB, busy)"
    )
    assert (small.lasting, big.lasting, fleet.stopped) == (False, True, [])


def test_pins_are_kept_and_the_model_with_one_place_to_go_gets_it():
    nodes = [node("Studio", 16), node("mini", 12)]
    fleet = SimulatedFleet(
        [model("free", 10), model("pinned", 10, node_selector=("studio.local",))], nodes
    ).settle()
    assert (fleet.where("pinned"), fleet.where("free")) == (["Studio"], ["mini"])
    lost = place([model("a", 1, node_selector=("air",))], nodes, []).unschedulable["a"]
    assert lost.reason == "no Mac may run it: the fleet has Studio, mini, and its `nodes` are air"


@pytest.mark.parametrize(("gib", "fewest"), [(4, 3), (8, 2)])
def test_a_changed_model_is_replaced_a_mac_at_a_time(gib, fewest):
    fleet = SimulatedFleet([model("a", gib, "all")], [node(name, 8) for name in "xyz"]).settle()
    fleet.models = [model("a", gib, "all", "2")]
    assert [replica.revision for replica in fleet.settle().replicas] == ["2"] * 3
    assert fleet.fewest == {"a": fewest}


@pytest.mark.parametrize(("gib", "left"), [(4, 3), (8, 2)])
def test_a_version_that_does_not_load_leaves_the_old_one_serving(gib, left):
    nodes = [node(name, 8) for name in "xyz"]
    fleet = SimulatedFleet(
        [model("a", gib, "all")], nodes, lambda replica: replica.revision == "2"
    ).settle()
    fleet.models = [model("a", gib, "all", "2")]
    assert len(fleet.settle().where("a")) == left


def test_one_bad_mac_holds_up_neither_a_start_nor_a_change():
    nodes = [node("bad", 9), node("y", 8), node("z", 8)]
    fleet = SimulatedFleet(
        [model("a", 4, max_replicas=1)], nodes, lambda replica: "bad" in replica.nodes
    ).settle()
    assert len(fleet.where("a")) == 1
    fleet.models = [model("a", 4, "all", "2")]
    assert {(*w.nodes, w.revision) for w in fleet.settle().replicas} == {("y", "2"), ("z", "2")}


def test_a_drained_node_gives_up_a_last_worker_only_once_another_serves():
    fleet = SimulatedFleet([model("a", 4)], [node("x", 8)]).settle()
    fleet.nodes = [node("x", 8, drained=True)]
    assert fleet.settle().where("a") == ["x"]
    assert "x (drained)" in fleet.plan.unschedulable["a"].reason
    fleet.nodes.append(node("y", 8))
    assert (fleet.settle().where("a"), fleet.fewest) == (["y"], {"a": 1})


def test_a_silent_worker_gets_a_stand_in():
    silent = PlacedReplica("w", "a", "1", (Allocation("x", GIB, GIB),), state="silent")
    plan = place([model("a", 1, max_replicas=1)], [node("x", 8), node("y", 8)], [silent])
    assert ([replica.nodes for replica in plan.starts], plan.stops) == ([{"y"}], {})


@pytest.mark.parametrize(
    ("wanted", "min_replicas", "max_replicas", "nodes", "expected"),
    [
        (0, 1, "all", 3, 1),
        (0, 0, "all", 3, 0),
        (3, 1, "all", 5, 3),
        (25, 1, "all", 5, 5),
        (25, 1, 2, 5, 2),
        (0, "all", "all", 4, 4),
        (0, "all", 2, 4, 2),
        (0, 3, "all", 2, 2),
    ],
)
def test_workers_follow_the_load_within_the_bounds_and_the_nodes(
    wanted, min_replicas, max_replicas, nodes, expected
):
    macs = [node(str(number), 8) for number in range(nodes)]
    assert (
        len(
            place(
                [model("a", 1, min_replicas, max_replicas=max_replicas, wanted=wanted)], macs, []
            ).starts
        )
        == expected
    )


def test_two_models_on_a_drained_node_do_not_take_one_free_place_from_each_other():
    fleet = SimulatedFleet([model("p", 4), model("q", 4)], [node("mini", 8)]).settle()
    fleet.nodes = [node("mini", 8, drained=True), node("studio", 6)]
    for _ in range(20):
        fleet.round(lambda: False)
    assert [replica.model for replica in fleet.started] == ["p", "q", "p"]
    assert (fleet.settle().where("p"), fleet.where("q")) == (["studio"], ["mini"])


def test_a_model_that_stops_for_its_next_version_gets_its_node_back():
    fleet = SimulatedFleet([model("p", 6)], [node("mac", 8)]).settle()
    fleet.models = [model("p", 6, revision="2", vacated=frozenset(["mac"])), model("q", 7)]
    assert [(w.model, w.revision) for w in fleet.settle().replicas] == [("p", "2")]


def test_a_new_try_of_a_failed_model_takes_only_its_reservation_from_the_others():
    fleet = SimulatedFleet([model("good", 2)], [node("mac", 16)]).settle()
    fleet.models.append(model("bad", 2, failed_on=frozenset(["mac"])))
    fleet.round()
    assert list(fleet.plan.memory_limits.values()) == [(14 * GIB,)]


def layer_counts(replica):
    return {rank.node: len(range(*rank.layers)) for rank in replica.ranks}


def test_a_model_is_split_over_the_fewest_macs_in_proportion_to_their_memory():
    nodes = [node("air", 16), node("mini", 32), node("studio", 96)]
    (replica,) = place([large("a", 100)], nodes, []).starts
    assert layer_counts(replica) == {"studio": 30, "mini": 10}
    (replica,) = place([large("a", 130)], nodes, []).starts
    assert layer_counts(replica) == {"studio": 27, "mini": 9, "air": 4}


def test_the_first_mac_takes_fewer_layers_for_the_embeddings():
    (replica,) = place([large("a", 12, rest=4 * GIB)], [node("x", 8), node("y", 8)], []).starts
    assert layer_counts(replica) == {"x": 13, "y": 27}


def test_a_model_that_fits_one_mac_is_split_only_when_asked():
    nodes = [node(name, 8) for name in "xyz"]
    sizes = [place([large("a", 4, shards=n)], nodes, []).starts[0].ranks for n in ("auto", 1, 3)]
    assert list(map(len, sizes)) == [1, 1, 3]


@pytest.mark.parametrize(
    ("gib", "shards", "reason"),
    [
        (20, "auto", "the largest node offers 8.0 GiB; split over the Macs, 4.4 GiB is missing"),
        (10, 1, "`shards: 1` keeps it from being split"),
        (4, 3, "`shards` asks for 3 Macs, and 2 may run it"),
    ],
)
def test_a_model_that_cannot_be_split_says_what_it_lacks(gib, shards, reason):
    plan = place([large("a", gib, shards=shards)], [node("x", 8), node("y", 8)], [])
    assert plan.unschedulable["a"].reason.endswith(reason)
    assert plan.unschedulable["a"].lasting


def test_a_group_is_one_replica_and_there_may_be_several():
    nodes = [node(name, 8) for name in "vwxyz"]
    assert SimulatedFleet([large("a", 12)], nodes).settle().where("a") == ["v+w"]
    assert SimulatedFleet([large("a", 12, "all")], nodes).settle().where("a") == ["v+w", "x+y"]
    assert SimulatedFleet([large("a", 12, "all", node_selector=("w", "z"))], nodes).settle().where(
        "a"
    ) == ["w+z"]


def test_a_drained_member_hands_its_group_over_to_the_others_and_a_spare():
    fleet = SimulatedFleet([large("a", 12)], [node("x", 8), node("y", 8)]).settle()
    fleet.nodes[1] = node("y", 8, drained=True)
    assert fleet.settle().where("a") == ["x+y"]
    fleet.nodes.append(node("z", 8))
    assert fleet.settle().where("a") == ["x+z"]


def test_a_changed_group_is_replaced_in_place_or_beside_itself():
    for names, fewest in (("xy", 0), ("wxyz", 1)):
        fleet = SimulatedFleet([large("a", 12)], [node(name, 8) for name in names]).settle()
        fleet.models = [large("a", 12, revision="2")]
        assert [(w.revision, len(w.ranks)) for w in fleet.settle().replicas] == [("2", 2)]
        assert fleet.fewest == {"a": fewest}


def test_a_group_does_without_a_mac_that_it_has_lost_unless_it_cannot():
    lost = large("a", 12, avoided=frozenset("x"))
    nodes = [node("x", 9), node("y", 8), node("z", 8)]
    assert SimulatedFleet([lost], nodes).settle().where("a") == ["y+z"]
    assert SimulatedFleet([lost], nodes[:2]).settle().where("a") == ["x+y"]


def test_a_group_gives_way_to_a_mac_that_holds_the_model_alone():
    fleet = SimulatedFleet([large("a", 12)], [node("x", 8), node("y", 8)]).settle()
    fleet.nodes.append(node("studio", 16))
    assert (fleet.settle().where("a"), fleet.fewest) == (["studio"], {"a": 1})


def test_a_group_takes_the_place_of_idle_workers_but_leaves_their_minimum():
    nodes = [node("x", 8), node("y", 8)]
    fleet = SimulatedFleet([asked(model("small", 3, wanted=2))], nodes).settle()
    fleet.models = [model("small", 3, kept=2), asked(large("a", 11, 0))]
    assert (len(fleet.settle().where("small")), len(fleet.where("a"))) == (1, 1)


def test_a_model_that_needs_the_extra_goes_only_where_that_is_and_one_that_wants_it_first():
    plain, full = node("plain", 64), node("full", 8, has_extra=True)
    for extra, nodes in {"needed": [{"full"}], "wanted": [{"full"}, {"plain"}]}.items():
        starts = place([model("m", 2, "all", extra=extra)], [plain, full], []).starts
        assert [replica.nodes for replica in starts] == nodes
    unschedulable = place([model("m", 2, extra="needed")], [plain], []).unschedulable["m"]
    assert unschedulable.lasting
    assert "On plain, " in unschedulable.reason and "[all]" in unschedulable.reason


def test_without_min_replicas_a_model_gets_a_standby_that_gives_way_to_any_other():
    fleet = SimulatedFleet([model("a", 10, None)], [node(name, 16) for name in "xyz"])
    assert len(fleet.settle().where("a")) == 2
    fleet.models = [asked(model("a", 10, None)), replace(asked(model("b", 10, 0)), wanted=2)]
    assert [len(fleet.settle().where(name)) for name in "ab"] == [1, 2]
    assert fleet.fewest["a"] == 1


@pytest.mark.parametrize(
    ("needs", "others", "copies"),
    [
        (model("a", 10, None), [], []),
        (model("a", 10, None, max_replicas=1), [], ["y"]),
        (model("a", 10, None), [model("b", 10, node_selector=("y",))], ["y"]),
        (model("a", 10, None, node_selector=("x", "z")), [], []),
        (model("a", 10, 1), [], []),
    ],
)
def test_a_model_without_a_standby_has_its_files_copied_to_a_mac_that_could_run_it(
    needs, others, copies
):
    nodes = [node("x", 17), node("y", 16), node("z", 4)]
    fleet = SimulatedFleet([*others, needs], nodes).settle()
    assert place(fleet.models, nodes, fleet.replicas).copies.get("a", []) == copies


def test_memory_that_a_macs_old_node_holds_is_waited_for_and_never_handed_out():
    models = [model("a", 3), model("b", 3)]
    (first, second) = place(models, [node("x", 16, held=8 * GIB)], []).starts
    assert sum(memory_held(first) + memory_held(second)) == 8 * GIB
    plan = place(models, [node("x", 16, held=16 * GIB)], [])
    assert (plan.starts, len(plan.pending), plan.unschedulable) == ([], 2, {})
