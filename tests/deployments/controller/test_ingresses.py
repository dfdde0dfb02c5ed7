from deployments.controller.ingresses import wanted_ingresses
from deployments.controller.runtime import Node

HEAD = Node("head", "", "10.0.0.1", 0, is_head=True)


def nodes_with_one(*addresses, applications=()):
    nodes = [HEAD, *(Node(f"node{n}", "", address, 0) for n, address in enumerate(addresses))]
    return wanted_ingresses("fleet", nodes, applications)


def test_each_machine_but_the_heads_gets_one_ingress():
    found = nodes_with_one("10.0.0.1", "127.0.0.1", "10.0.0.2", "10.0.0.2", "10.0.0.3")
    assert list(found.values()) == ["node2", "node4"]


def test_an_ingress_stays_on_its_node_when_another_joins_on_that_machine():
    running = nodes_with_one("10.0.0.1", "10.0.0.2")
    assert nodes_with_one("10.0.0.2", "10.0.0.2", applications=running) == running
