"""Decides which nodes get an ingress of their own. It is a pure function."""

from collections.abc import Collection, Iterable

from deployments.controller.runtime import Node


def ingress_prefix(fleet: str) -> str:
    """The start of the name of each such ingress's application. The client looks for it too."""
    return f"{fleet}.ingress-"


def wanted_ingresses(
    fleet: str, nodes: Iterable[Node], applications: Collection[str]
) -> dict[str, str]:
    """The node of each ingress, by its application's name: one for each machine but the head's."""
    named = {ingress_prefix(fleet) + node.id[:12]: node for node in nodes}
    taken, wanted = {node.address for node in named.values() if node.is_head}, {}
    for name in sorted(named, key=lambda name: (name not in applications, name)):
        node = named[name]
        if node.address not in taken and not node.address.startswith("127."):
            taken.add(node.address)
            wanted[name] = node.id
    return wanted
