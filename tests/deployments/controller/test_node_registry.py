import asyncio

import pytest

from deployments.controller import controller
from deployments.controller.runtime import Node
from servicer.config import FleetConfig, ModelConfig
from servicer.protocol.errors import NotFoundError
from servicer.protocol.status import Machine
from tests.support.simulated_cluster import revision
from tests.support.waiting import until


class Macs:
    """The controller's runtime. Each Mac calls itself "studio", and sleeping ones do not answer."""

    code = "code"

    def __init__(self):
        self.live, self.asleep = [], set()
        config = FleetConfig(models=[ModelConfig(model="test/m", name="m", min_replicas=0)])
        self.controller = controller.FleetController("fleet", config, self, None)
        self.registry = self.controller._nodes

    async def resolve(self, config):
        return revision()

    async def live_nodes(self):
        return self.live

    async def describe_node(self, node):
        await until(lambda: node.id not in self.asleep or node not in self.live)
        if node not in self.live:
            raise ConnectionError
        return Machine("studio", "chip", 1)

    async def become(self, **addresses):
        self.live = [Node(id, "host", address, 1) for id, address in addresses.items()]
        await self.registry.refresh()
        await asyncio.sleep(0.05)
        return {id: machine.name for id, (machine, _) in self.registry.nodes.items()}


@pytest.fixture
async def macs():
    return Macs()


async def test_macs_of_one_name_stay_apart_and_keep_their_names_and_drains_over_a_restart(macs):
    await macs.become(a="1")
    assert await macs.become(a="1", b="2") == {"a": "studio", "b": "studio-2"}
    assert macs.controller.set_drained("Studio-2.local", drained=True) == "studio-2"
    await macs.become()
    assert list(macs.controller._absent()) == ["studio"]
    assert await macs.become(b2="2") == {"b2": "studio-2"}
    assert macs.controller._spec.drained == ("studio-2",)
    with pytest.raises(NotFoundError, match="The fleet has studio-2"):
        macs.controller.set_drained("air", drained=True)


async def test_two_nodes_at_one_address_are_two_only_if_both_answer(macs):
    await macs.become(old="1")
    macs.asleep.add("old")
    assert await macs.become(old="1", new="1") == {"old": "studio"}
    await macs.become(new="1")
    await until(lambda: not macs.registry.has_unknown_nodes)
    assert await macs.become(new="1") == {"new": "studio"}
    assert await macs.become(new="1", other="1") == {"new": "studio", "other": "studio-2"}
