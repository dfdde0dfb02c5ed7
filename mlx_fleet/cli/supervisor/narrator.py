"""Prints the changes of the fleet that an operator would want to see."""

from collections.abc import Sequence

from mlx_fleet.cli.node import progress
from mlx_fleet.cli.node.network import HostPort, is_loopback
from mlx_fleet.cli.supervisor.local_node import LocalNode
from mlx_fleet.cli.supervisor.nodes import NodeSet
from mlx_fleet.cli.supervisor.state import PeerState
from mlx_fleet.cli.terminal.command_log import CommandLog
from servicer.protocol.listening import ListenOptions


class Narrator:
    """Says each thing once, when it becomes true."""

    def __init__(self, log: CommandLog) -> None:
        self.has_been_ready = False
        self._log = log
        self._said: dict[str, str] = {}
        self._node: LocalNode | None = None
        self._workers: dict[str, str] = {}

    def note(self, topic: str, message: str) -> None:
        """Print the message, unless it is empty or the last one on its topic."""
        if message and message != self._said.get(topic):
            self._log.say(message)
        self._said[topic] = message

    def describe_peers(self, own: PeerState, peers: Sequence[PeerState]) -> None:
        others = sorted({f"{p.name} runs {p.release}" for p in peers if p.release != own.release})
        advice = "Macs share their models only when they have the same release."
        self.note("releases", f"{'; '.join(others)}. {advice}" if others else "")

    def describe_nodes(self, nodes: NodeSet, listening: ListenOptions | None) -> None:
        current = nodes.current
        if current and current.joined_with and current is not self._node:
            self._node, self._workers = current, {}
            if not current.is_head:
                self._log.say(f"Joined. The cluster has {current.joined_with} nodes.")
        fault = nodes.port_fault or (current and current.report and current.report.listen_error)
        self.note("ports", f"This Mac takes no requests itself. {fault}" if fault else "")
        missing = {
            name for node in nodes.old if node.is_listening for name in node.handover.missing
        }
        waiting = f"The old node serves until the new cluster has {', '.join(sorted(missing))}."
        self.note("move", waiting if missing else "")
        if not (current and (report := current.report)):
            return
        workers = progress.describe(report.workers)
        for line in progress.changes(self._workers, workers):
            self._log.say(line)
        self._workers = workers
        if not any(worker["state"] in ("downloading", "loading") for worker in report.workers):
            self.note("health", report.reason)
        self.has_been_ready |= report.is_ready
        if report.is_ready and report.is_listening and listening:
            self.note("endpoints", _endpoints(listening, current.facts.address))


def _endpoints(options: ListenOptions, address: str) -> str:
    host = options.host if is_loopback(options.host) else address
    url = f"{'https' if options.ssl_certfile else 'http'}://{HostPort(host, options.port)}"
    return (
        "Ready.\n"
        f"  OpenAI API     {url}/v1\n"
        f"  Anthropic API  {url}\n"
        f"  gRPC           {HostPort(host, options.grpc_port)}\n"
        f"  Status page    {url}/"
    )
