"""Stops this Mac's nodes without cutting a request, its own or another Mac's."""

from collections.abc import Callable, Sequence
from typing import Protocol

from mlx_fleet.cli.node.ray_node import DRAIN_S
from mlx_fleet.cli.supervisor.local_node import LocalNode
from mlx_fleet.cli.supervisor.nodes import NodeSet
from mlx_fleet.cli.supervisor.state import PeerState

# How long a head whose models run nowhere else waits for the others' new cluster.
SUCCESSION_S = 120
# How long the workers have to let go of their streams, and to finish their disk caches.
REMOVAL_S = 20


class Wait(Protocol):
    """Keeps the ports shut and the state shared until a condition on the peers holds."""

    def __call__(
        self, is_done: Callable[[Sequence[PeerState]], bool], limit_s: float, evicts: bool
    ) -> None: ...


def leave(
    nodes: NodeSet,
    wait: Wait,
    peers: Callable[[], Sequence[PeerState]],
    is_hurried: Callable[[], bool],
) -> None:
    def users(node: LocalNode, among: Sequence[PeerState]) -> list[PeerState]:
        return [peer for peer in among if node.group in peer.uses]

    def is_drained(among: Sequence[PeerState]) -> bool:
        leaving = [peer for peer in among if peer.is_leaving]
        return not any(node.is_in_use or users(node, leaving) for node in nodes.all)

    def is_replaceable(node: LocalNode, among: Sequence[PeerState]) -> bool:
        return not (node.report and users(node, among)) or node.report.is_redundant

    wait(is_drained, DRAIN_S, evicts=False)
    # Ray drains a member whose head stays, and the controller then places its models elsewhere.
    staying = {h.cluster for peer in peers() for h in peer.heads if not peer.is_leaving}
    members = [n for n in nodes.all if n.has_head and n.cluster in staying]
    others = [node for node in nodes.all if node not in members]
    if not peers():
        for node in filter(lambda node: node.is_head, list(others)):
            node.delete_application(is_hurried, REMOVAL_S)
            others.remove(node)
    if others:
        wait(
            lambda among: all(is_replaceable(n, among) for n in others), SUCCESSION_S, evicts=False
        )
        wait(
            lambda _: not any(n.report and n.report.held_bytes for n in others),
            REMOVAL_S,
            evicts=True,
        )
    for node in nodes.all:
        node.stop(grace_s=DRAIN_S + 5 if node in members else 0, is_hurried=is_hurried)
        nodes.remove(node)
