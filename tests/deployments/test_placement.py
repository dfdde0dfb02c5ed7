"""Placement, in single cases and in a fleet that is played out on paper."""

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
from deployments.controller.placement.needs import GIB
from servicer.models.footprint import PROCESS_BYTES, Footprint, LayerFootprint
from servicer.models.layers import LayerSizes

LAYERS = 40


def node(name, gib, **fields):
    return NodeCapacity(name, name, gib * GIB, **fields)


def model(name, gib, low=1, version="1", **fields):
    return ModelNeeds(name, version, Footprint(gib * GIB, gib * GIB), low, **fields)


def large(name, gib, *arguments, rest=0, **fields):
    """It can be split. Beside its process, `gib` is all layers but for the `rest`."""
    each = (gib * GIB - rest - PROCESS_BYTES) // LAYERS
    division = LayerFootprint(LayerSizes((each,) * LAYERS, rest), 0, 0)
    return model(name, gib, *arguments, division=division, **fields)


def held(worker):
    return tuple(share.held for share in worker.shares)


def holding(worker, sizes):
    pairs = zip(worker.shares, sizes, strict=True)
    return replace(worker, shares=tuple(replace(share, held=size) for share, size in pairs))


def asked(model, at=0):
    return replace(model, busy_since=at, used_at=at, wanted=max(model.wanted, 1), kept=1)


class Paper:
    """Carries plans out, and checks each. Workers take a round to load, shrink or leave."""

    def __init__(self, models, nodes, broken=lambda worker: False):
        self.models, self.nodes, self.workers, self.broken = models, nodes, [], broken
        self.started, self.stopped, self.fewest = [], [], {}
        self._ids = map(str, itertools.count())

    def where(self, name):
        serving = (w for w in self.workers if w.model == name and w.state == "serving")
        return sorted("+".join(share.node for share in w.shares) for w in serving)

    def round(self, progresses=lambda: True):
        live = {node.id for node in self.nodes}
        self.workers = [
            worker if worker.nodes <= live else replace(worker, state="leaving")
            for worker in self.workers
            if worker.shares[0].node in live
        ]
        plan = self.plan = place(self.models, self.nodes, self.workers)
        self._check(plan)
        self.started += plan.starts
        self.stopped += [worker for worker in self.workers if worker.id in plan.stops]
        following = [replace(worker, id=next(self._ids)) for worker in plan.starts]
        for worker in self.workers:
            memory_limits = plan.memory_limits.get(worker.id, held(worker))
            if worker.id in plan.stops:
                following.append(replace(worker, state="leaving"))
            elif not progresses():
                following.append(holding(worker, map(max, held(worker), memory_limits)))
            elif worker.state == "starting" and self.broken(worker):
                self._fail(worker)
            elif worker.state != "leaving":
                following.append(replace(holding(worker, memory_limits), state="serving"))
        changed, self.workers = set(following) != set(self.workers), following
        for name in {model.name for model in self.models}:
            self.fewest[name] = min(self.fewest.get(name, 99), len(self.where(name)))
        return changed

    def settle(self):
        self.started, self.stopped, self.fewest = [], [], {}
        assert any(not self.round() for _ in range(200)), "it never comes to rest"
        assert not (self.plan.starts or self.plan.stops or self.plan.pending)
        return self

    def _fail(self, worker):
        first = {worker.shares[0].node}
        self.models = [
            replace(m, failed_on=m.failed_on | first, barred=m.barred | first)
            if (m.name, m.version) == (worker.model, worker.version)
            else m
            for m in self.models
        ]

    def _check(self, plan):
        models = {model.name: model for model in self.models}
        granted = [holding(w, plan.memory_limits.get(w.id, held(w))) for w in self.workers]
        for node in self.nodes:
            pairs = zip(self.workers, granted, strict=True)
            most = [max(before.on(node).held, after.on(node).held) for before, after in pairs]
            new = [worker for worker in plan.starts if node.id in worker.nodes]
            assert sum(most) + sum(worker.on(node).held for worker in new) <= node.memory
            assert all(w.on(node).held >= w.on(node).memory_request for w in granted + new)
            assert all(models[worker.model].may_run_on(node) for worker in new)
        for worker in filter(lambda worker: worker.is_split, plan.starts):
            layers = [layer for share in worker.shares for layer in range(*share.layers)]
            assert layers == list(range(LAYERS))
            assert len(worker.nodes) == len(worker.shares)
        for worker in self.workers:
            if "needs the room" in plan.stops.get(worker.id, ""):
                victim = models[worker.model]
                rest = [w for w in self.workers if w.model == victim.name and w.state == "serving"]
                assert victim.busy_since is None
                assert victim.low != "all"
                assert len({w.shares[0].node for w in rest if w.id not in plan.stops}) >= victim.low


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
        (low, high), wanted = draw(BOUNDS), draw(st.sampled_from([0, 0, 1, 3]))
        version = draw(st.sampled_from("112"))
        gib = 1 + (ord(name) + int(version)) % 4 * 2
        pins = draw(st.sampled_from([(), (), (), ("a",), ("b", "c")]))
        gib, shards = (gib * 2 + 1, "auto") if name in "uv" else (gib, 2 if name == "w" else "auto")
        fields = {"high": high, "pins": pins, "wanted": wanted, "kept": 3, "shards": shards}
        own = large(name, gib, low, version, **fields)
        own = replace(own, used_at=draw(st.integers(0, 9)))
        found.append(replace(own, busy_since=own.used_at) if wanted else own)
    return found


@seed(0)
@settings(max_examples=200)
@given(
    st.lists(st.tuples(models(), NODES, st.integers(0, 6)), min_size=1, max_size=4), st.randoms()
)
def test_no_history_overcommits_a_node_or_evicts_wrongly_and_then_nothing_changes(history, chance):
    paper, sizes = Paper([], []), {}
    for paper.models, nodes, rounds in history:
        paper.nodes = [replace(n, memory=sizes.setdefault(n.id, n.memory)) for n in nodes]
        for _ in range(rounds):
            paper.round(lambda: chance.random() < 0.6)
    workers = paper.settle().workers
    assert paper.plan.memory_limits == {worker.id: held(worker) for worker in workers}
    assert not paper.settle().started + paper.stopped
    for own in paper.models:
        assert (
            paper.where(own.name) or own.name in paper.plan.obstacles or not (own.low or own.wanted)
        )


def test_a_lone_worker_is_granted_its_node_and_gives_half_back_before_another_starts():
    paper = Paper([model("a", 2)], [node("mac", 8)]).settle()
    assert [held(worker) for worker in paper.workers] == [(8 * GIB,)]
    paper.models.append(model("b", 2))
    paper.round(lambda: False)
    paper.round(lambda: False)
    assert [worker.model for worker in paper.plan.pending] == ["b"]
    assert [held(worker) for worker in paper.settle().workers] == [(4 * GIB,)] * 2
    assert not paper.stopped


def test_the_least_recently_used_idle_model_gives_way_and_stays_away():
    idle = {name: model(name, 4, 0, kept=1, used_at=n) for n, name in enumerate("bac")}
    paper = Paper([asked(idle["a"]), asked(idle["b"])], [node("mac", 8)]).settle()
    paper.models = [idle["a"], idle["b"], asked(idle["c"])]
    assert [worker.model for worker in paper.settle().stopped] == ["b"]
    assert [worker.model for worker in paper.started] == ["c"]


def test_a_second_worker_evicts_nothing():
    paper = Paper([asked(model("a", 8, 0))], [node("x", 8), node("y", 8)]).settle()
    paper.models = [model("a", 8, 0, kept=1), asked(model("b", 8, 0, wanted=2))]
    assert not paper.settle().stopped


def test_without_room_the_message_names_what_holds_it():
    residents = [model("a", 4), asked(model("b", 4, 0))]
    paper = Paper(residents, [node("mac", 8)]).settle()
    paper.models = [*residents, asked(model("c", 3, 0)), model("d", 5)]
    small, big = (paper.settle().plan.obstacles[name] for name in "cd")
    assert small.reason == (
        "it needs 3.0 GiB of memory, and no Mac has room: mac (8.0 GiB) holds "
        "a (4.0 GiB, kept by min_replicas) and b (4.0 GiB, busy)"
    )
    assert (small.lasting, big.lasting, paper.stopped) == (False, True, [])


def test_pins_are_kept_and_the_model_with_one_place_to_go_gets_it():
    nodes = [node("Studio", 16), node("mini", 12)]
    paper = Paper([model("free", 10), model("pinned", 10, pins=("studio.local",))], nodes).settle()
    assert (paper.where("pinned"), paper.where("free")) == (["Studio"], ["mini"])
    lost = place([model("a", 1, pins=("air",))], nodes, []).obstacles["a"]
    assert lost.reason == "no Mac may run it: the fleet has Studio, mini, and its `nodes` are air"


@pytest.mark.parametrize(("gib", "fewest"), [(4, 3), (8, 2)])
def test_a_changed_model_is_replaced_a_mac_at_a_time(gib, fewest):
    paper = Paper([model("a", gib, "all")], [node(name, 8) for name in "xyz"]).settle()
    paper.models = [model("a", gib, "all", "2")]
    assert [worker.version for worker in paper.settle().workers] == ["2"] * 3
    assert paper.fewest == {"a": fewest}


@pytest.mark.parametrize(("gib", "left"), [(4, 3), (8, 2)])
def test_a_version_that_does_not_load_leaves_the_old_one_serving(gib, left):
    nodes = [node(name, 8) for name in "xyz"]
    paper = Paper([model("a", gib, "all")], nodes, lambda worker: worker.version == "2").settle()
    paper.models = [model("a", gib, "all", "2")]
    assert len(paper.settle().where("a")) == left


def test_one_bad_mac_holds_up_neither_a_start_nor_a_change():
    nodes = [node("bad", 9), node("y", 8), node("z", 8)]
    paper = Paper([model("a", 4, high=1)], nodes, lambda worker: "bad" in worker.nodes).settle()
    assert len(paper.where("a")) == 1
    paper.models = [model("a", 4, "all", "2")]
    assert {(*w.nodes, w.version) for w in paper.settle().workers} == {("y", "2"), ("z", "2")}


def test_a_drained_node_gives_up_a_last_worker_only_once_another_serves():
    paper = Paper([model("a", 4)], [node("x", 8)]).settle()
    paper.nodes = [node("x", 8, drained=True)]
    assert paper.settle().where("a") == ["x"]
    assert "x (drained)" in paper.plan.obstacles["a"].reason
    paper.nodes.append(node("y", 8))
    assert (paper.settle().where("a"), paper.fewest) == (["y"], {"a": 1})


def test_a_silent_worker_gets_a_stand_in():
    silent = PlacedReplica("w", "a", "1", (Allocation("x", GIB, GIB),), state="silent")
    plan = place([model("a", 1, high=1)], [node("x", 8), node("y", 8)], [silent])
    assert ([worker.nodes for worker in plan.starts], plan.stops) == ([{"y"}], {})


@pytest.mark.parametrize(
    ("wanted", "low", "high", "nodes", "expected"),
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
    wanted, low, high, nodes, expected
):
    macs = [node(str(number), 8) for number in range(nodes)]
    assert len(place([model("a", 1, low, high=high, wanted=wanted)], macs, []).starts) == expected


def test_two_models_on_a_drained_node_do_not_take_one_free_place_from_each_other():
    paper = Paper([model("p", 4), model("q", 4)], [node("mini", 8)]).settle()
    paper.nodes = [node("mini", 8, drained=True), node("studio", 6)]
    for _ in range(20):
        paper.round(lambda: False)
    assert [worker.model for worker in paper.started] == ["p", "q", "p"]
    assert (paper.settle().where("p"), paper.where("q")) == (["studio"], ["mini"])


def test_a_model_that_stops_for_its_next_version_gets_its_node_back():
    paper = Paper([model("p", 6)], [node("mac", 8)]).settle()
    paper.models = [model("p", 6, version="2", vacated=frozenset(["mac"])), model("q", 7)]
    assert [(w.model, w.version) for w in paper.settle().workers] == [("p", "2")]


def test_a_new_try_of_a_failed_model_takes_only_its_reservation_from_the_others():
    paper = Paper([model("good", 2)], [node("mac", 16)]).settle()
    paper.models.append(model("bad", 2, failed_on=frozenset(["mac"])))
    paper.round()
    assert list(paper.plan.memory_limits.values()) == [(14 * GIB,)]


def layer_counts(worker):
    return {share.node: len(range(*share.layers)) for share in worker.shares}


def test_a_model_is_split_over_the_fewest_macs_in_proportion_to_their_memory():
    nodes = [node("air", 16), node("mini", 32), node("studio", 96)]
    (worker,) = place([large("a", 100)], nodes, []).starts
    assert layer_counts(worker) == {"studio": 30, "mini": 10}
    (worker,) = place([large("a", 130)], nodes, []).starts
    assert layer_counts(worker) == {"studio": 27, "mini": 9, "air": 4}


def test_the_first_mac_takes_fewer_layers_for_the_embeddings():
    (worker,) = place([large("a", 12, rest=4 * GIB)], [node("x", 8), node("y", 8)], []).starts
    assert layer_counts(worker) == {"x": 13, "y": 27}


def test_a_model_that_fits_one_mac_is_split_only_when_asked():
    nodes = [node(name, 8) for name in "xyz"]
    sizes = [place([large("a", 4, shards=n)], nodes, []).starts[0].shares for n in ("auto", 1, 3)]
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
    assert plan.obstacles["a"].reason.endswith(reason)
    assert plan.obstacles["a"].lasting


def test_a_group_is_one_replica_and_there_may_be_several():
    nodes = [node(name, 8) for name in "vwxyz"]
    assert Paper([large("a", 12)], nodes).settle().where("a") == ["v+w"]
    assert Paper([large("a", 12, "all")], nodes).settle().where("a") == ["v+w", "x+y"]
    assert Paper([large("a", 12, "all", pins=("w", "z"))], nodes).settle().where("a") == ["w+z"]


def test_a_drained_member_hands_its_group_over_to_the_others_and_a_spare():
    paper = Paper([large("a", 12)], [node("x", 8), node("y", 8)]).settle()
    paper.nodes[1] = node("y", 8, drained=True)
    assert paper.settle().where("a") == ["x+y"]
    paper.nodes.append(node("z", 8))
    assert paper.settle().where("a") == ["x+z"]


def test_a_changed_group_is_replaced_in_place_or_beside_itself():
    for names, fewest in (("xy", 0), ("wxyz", 1)):
        paper = Paper([large("a", 12)], [node(name, 8) for name in names]).settle()
        paper.models = [large("a", 12, version="2")]
        assert [(w.version, len(w.shares)) for w in paper.settle().workers] == [("2", 2)]
        assert paper.fewest == {"a": fewest}


def test_a_group_does_without_a_mac_that_it_has_lost_unless_it_cannot():
    lost = large("a", 12, shunned=frozenset("x"))
    nodes = [node("x", 9), node("y", 8), node("z", 8)]
    assert Paper([lost], nodes).settle().where("a") == ["y+z"]
    assert Paper([lost], nodes[:2]).settle().where("a") == ["x+y"]


def test_a_group_gives_way_to_a_mac_that_holds_the_model_alone():
    paper = Paper([large("a", 12)], [node("x", 8), node("y", 8)]).settle()
    paper.nodes.append(node("studio", 16))
    assert (paper.settle().where("a"), paper.fewest) == (["studio"], {"a": 1})


def test_a_group_takes_the_place_of_idle_workers_but_leaves_their_minimum():
    nodes = [node("x", 8), node("y", 8)]
    paper = Paper([asked(model("small", 3, wanted=2))], nodes).settle()
    paper.models = [model("small", 3, kept=2), asked(large("a", 11, 0))]
    assert (len(paper.settle().where("small")), len(paper.where("a"))) == (1, 1)


def test_a_model_that_needs_the_extra_goes_only_where_that_is_and_one_that_wants_it_first():
    plain, full = node("plain", 64), node("full", 8, has_extra=True)
    for extra, nodes in {"needed": [{"full"}], "wanted": [{"full"}, {"plain"}]}.items():
        starts = place([model("m", 2, "all", extra=extra)], [plain, full], []).starts
        assert [worker.nodes for worker in starts] == nodes
    obstacle = place([model("m", 2, extra="needed")], [plain], []).obstacles["m"]
    assert obstacle.lasting
    assert "On plain, " in obstacle.reason and "[all]" in obstacle.reason
