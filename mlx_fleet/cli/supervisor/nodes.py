"""This Mac's Ray nodes: the one in the chosen cluster, and those that it is leaving."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace

from deployments.supervision import IngressReport, NodeOrders
from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node.network import HostPort, check_free_ports, parse_endpoint
from mlx_fleet.cli.supervisor.handover import Handover, next_step
from mlx_fleet.cli.supervisor.local_node import LocalNode
from mlx_fleet.cli.supervisor.replication import Replication
from mlx_fleet.cli.supervisor.state import HeadedCluster, PeerState
from servicer.addresses import is_own_address
from servicer.protocol.listening import ListenOptions

# A node that shares its machine with another may get no ingress. That is assumed at this age.
NO_INGRESS_AFTER_S = 90


class NodeSet:
    """Gives each node its orders, and so takes the ports and the memory from one to the next."""

    def __init__(self, own_id: str, memory: int, nodes: Sequence[LocalNode]) -> None:
        # None while this Mac has chosen no cluster.
        self.current: LocalNode | None = None
        self.old = list(nodes)
        # Why the ports cannot be opened, if so.
        self.port_fault = ""
        self._id, self._memory = own_id, memory

    @property
    def all(self) -> list[LocalNode]:
        return [*self.old, self.current] if self.current else list(self.old)

    @property
    def serving(self) -> LocalNode | None:
        """The node whose ingress callers reach, or else the current one."""
        return next((node for node in reversed(self.all) if node.is_listening), self.current)

    def described(self, own: PeerState, peers: Sequence[PeerState]) -> PeerState:
        """This Mac's state, with what the others need to know of its nodes."""
        current, serving, heads = self.current, self.serving, []
        for node in filter(lambda node: node.is_head, self.all):
            members = sum(peer.cluster == node.cluster.id for peer in peers)
            node.has_slept &= not members
            # After an upgrade, it stays the head of the Macs that have yet to be upgraded.
            is_kept = node is current or node.cluster.release != own.release
            heads.append(
                HeadedCluster(
                    cluster=node.cluster,
                    size=members + (node is current),
                    is_open=is_kept and not own.is_leaving,
                    has_slept=node.has_slept,
                    is_up=bool(node.joined_with),
                )
            )
        open_clusters = {h.cluster for peer in peers for h in peer.heads if h.is_open}
        is_settled = current and (current.is_head or current.cluster in open_clusters)
        report = serving.report if serving else None
        return own.model_copy(
            update={
                "has_stopped": own.is_leaving and not self.all,
                "cluster": current.cluster.id if current and is_settled else None,
                "heads": tuple(heads),
                "uses": tuple(node.group for node in self.all if node.is_in_use),
                "moves": {node.group: node.handover.shared for node in self.old if current},
                "is_serving": bool(report and report.is_listening and report.is_ready),
            }
        )

    def make_current(self, node: LocalNode | None) -> None:
        self.old = [other for other in self.all if other is not node]
        self.current = node
        if node:
            node.handover = Handover()
            node.may_listen = node.is_listening
        for other in self.old:
            other.handover = replace(other.handover, switched_at=None, blocked_since=None)

    def remove(self, node: LocalNode) -> None:
        node.stop()
        self.old = [other for other in self.old if other is not node]
        self.current = None if self.current is node else self.current

    def advance(self, peers: Sequence[PeerState], listening: ListenOptions | None) -> None:
        """Take a step in each handover. A Mac without a current node keeps what it has."""
        if (current := self.current) is None:
            return
        new = current.report
        hosts = {parse_endpoint(peer.address, 0).host for peer in peers}
        is_beside_another = current.facts.address in hosts and not current.is_head
        is_overdue = current.last_report is None and current.age_s > NO_INGRESS_AFTER_S
        has_no_ingress = is_beside_another and is_overdue
        for node in list(self.old):
            node.handover = next_step(
                node.handover,
                old=node.report,
                new=IngressReport() if has_no_ingress else new,
                group=node.group,
                is_head=node.is_head,
                own_id=self._id,
                peers=peers,
                now=time.monotonic(),
            )
            if node.handover.switched_at is not None and (current.is_listening or has_no_ingress):
                node.may_listen = False
            # One that has no ingress is kept for the others' sake until the new one is in place.
            if node.handover.has_ended and (
                node.last_report or current.joined_with or not node.joined_with
            ):
                self.remove(node)
        holders = [node for node in self.old if node.is_listening]
        if new and listening and not current.may_listen:
            is_handed_over = all(node.handover.switched_at is not None for node in holders)
            current.may_listen = is_handed_over and (bool(holders) or self._are_free(listening))

    def give_orders(
        self, replication: Replication, *, is_leaving: bool = False, evicts: bool = False
    ) -> None:
        shared = NodeOrders(
            keys=replication.keys,
            keys_checked_at=replication.keys_checked_at,
            drained=replication.drained,
        )
        current, ingresses = self.current, [node for node in self.old if node.report]
        for node in self.all:
            own: dict[str, object] = {"is_headless": not node.has_head}
            if node.may_listen and not is_leaving:
                own["listening"] = replication.listening
            if node is current:
                reports = [other.last_report for other in self.old if other.last_report]
                own["held_bytes"] = sum(report.held_bytes for report in reports)
                own["preloads"] = tuple(m for r in reports if r.is_listening for m in r.loaded)
                own["sibling"] = ingresses[-1].facts.folder if ingresses else None
            elif current:
                own["retires_to_bytes"] = self._memory // 2
                own["evicts"] = node.handover.evicted_at is not None
                own["sibling"] = current.facts.folder
            if evicts:
                own |= {"retires_to_bytes": self._memory, "evicts": True}
            with contextlib.suppress(OSError):  # on a full disk the last orders stand
                shared.model_copy(update=own).write(node.facts.folder)

    def _are_free(self, options: ListenOptions) -> bool:
        """An ingress shares its ports, and so would not notice another node's or fleet's there."""
        host = options.host if is_own_address(options.host) else "0.0.0.0"
        http, grpc = HostPort(host, options.port), HostPort("0.0.0.0", options.grpc_port)
        try:
            check_free_ports({"--http-port": http, "--grpc-port": grpc})
            self.port_fault = ""
        except CommandError as error:
            self.port_fault = str(error)
        return not self.port_fault
