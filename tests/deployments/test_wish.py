"""What is learnt of a model before it is placed, and when."""

import asyncio
from dataclasses import replace

import pytest

from deployments.controller.autoscaler import Autoscaler
from deployments.controller.placement import NodeCapacity, place
from deployments.controller.placement.needs import GIB
from deployments.ingress import wish as wish_module
from servicer.config import ModelConfig
from servicer.models.footprint import LayerFootprint
from servicer.models.layers import LayerSizes
from tests.support.waiting import until

DIVISION = LayerFootprint(LayerSizes((GIB,) * 20, 0), 0, 0)
LARGE, SMALL, OTHER = (
    NodeCapacity(id, id, gib * GIB) for id, gib in [("a", 64), ("b", 16), ("c", 16)]
)


class Layers:
    """Stands in for the disks and the Hub."""

    def __init__(self):
        self.answer, self.asked = DIVISION, 0

    async def measure(self, config):
        self.asked += 1
        return self.answer


@pytest.fixture
def layers(monkeypatch):
    layers = Layers()
    monkeypatch.setattr(wish_module, "measure_division", layers.measure)
    monkeypatch.setattr(wish_module, "MEASURE_AGAIN_S", 0.01)
    return layers


@pytest.fixture
def measured(tiny_model, layers):
    async def make(**keys):
        config = ModelConfig(model=str(tiny_model()), memory="21GiB", **keys)
        wish = wish_module.Wish(config, "code", Autoscaler())
        await until(lambda: not wish.is_measuring)
        return wish

    return make


@pytest.mark.parametrize(
    ("shards", "nodes"), [("auto", [LARGE, SMALL]), ("auto", [SMALL]), (1, [SMALL, OTHER])]
)
async def test_a_model_that_no_group_could_run_is_measured_once_and_without_its_layers(
    measured, layers, shards, nodes
):
    tasks = asyncio.all_tasks()
    wish = await measured(shards=shards)
    wish.note_nodes(nodes)
    assert wish.as_model().footprint.least == 21 * GIB
    assert (layers.asked, asyncio.all_tasks()) == (0, tasks)


async def test_a_new_ingress_leaves_a_group_alone_while_it_reads_the_layers(measured, layers):
    nodes, first, second = [SMALL, OTHER], await measured(), await measured()
    first.note_nodes(nodes)
    await until(lambda: first.is_sized)
    (group,) = place([first.as_model()], nodes, []).starts
    assert [share.layers for share in group.shares] == [(0, 10), (10, 20)]

    second.note_nodes(nodes)
    assert second.is_measuring
    plan = place([second.as_model()], nodes, [replace(group, id="group")])
    assert (plan.stops, plan.obstacles) == ({}, {})


async def test_a_model_runs_whole_while_its_layers_are_sought_for_when_its_mac_goes(
    measured, layers
):
    layers.answer, wish, nodes = None, await measured(), [LARGE, SMALL, OTHER]
    wish.note_nodes(nodes)
    await until(lambda: layers.asked > 1)
    assert [worker.nodes for worker in place([wish.as_model()], nodes, []).starts] == [{"a"}]
    layers.answer = DIVISION
    await until(lambda: wish.division)
    wish.note_nodes(nodes[1:])
    (group,) = place([wish.as_model()], nodes[1:], []).starts
    assert group.nodes == {"b", "c"}


async def test_a_model_that_must_be_split_says_so_until_its_layers_are_known(measured, layers):
    layers.answer = None
    wish = await measured(shards=2)
    assert "cannot be split yet" in wish.fault
    assert wish.as_model().footprint is None
    layers.answer = DIVISION
    await until(lambda: wish.is_sized)
    assert (wish.fault, wish.as_model().division) == ("", DIVISION)
