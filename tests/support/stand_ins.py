"""Stand-ins for what the commands talk to: a Mac's system tools, and another Mac of a fleet."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
from ray.core.generated import gcs_service_pb2 as messages
from ray.core.generated import gcs_service_pb2_grpc as stubs

from mlx_fleet.cli.node import tls
from mlx_fleet.cli.node.network import HostPort
from mlx_fleet.cli.node.ray_node import installed_release
from mlx_fleet.cli.supervisor.peer_client import PeerMessage
from mlx_fleet.cli.supervisor.peer_server import PeerServer
from mlx_fleet.cli.supervisor.record import FleetRecord
from mlx_fleet.cli.supervisor.state import ClusterInfo, PeerState

LAUNCHCTL = """
case $1 in
  print) [ -e "$MAC/loaded" ] && echo 'state = running' ;;
  bootstrap) [ -e "$3" ] && [ ! -e "$MAC/loaded" ] && touch "$MAC/loaded" ;;
  bootout) rm "$MAC/loaded" ;;
esac
"""
# The real install would change the file's owner, which only root may do.
INSTALL = 'cp "$7" "$8" && chmod "$2" "$8"'


class StandInMac:
    """Shell scripts under the names of macOS's tools. Each notes how it was called."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "calls").touch()
        self.tool("sudo", 'exec "$@"')
        self.tool("install", INSTALL)
        self.tool("launchctl", LAUNCHCTL)
        self.tool("caffeinate", "exec sleep 60")
        self.tool("sysctl", "echo 0")
        self.tool("fdesetup", "echo FileVault is Off.")
        self.tool("pmset", "echo \"Now drawing from 'AC Power'\"")
        self.tool("networksetup", r"printf 'Hardware Port: Wi-Fi\nDevice: en1\n'")

    def tool(self, name, script):
        path = self.folder / name
        path.write_text(f'#!/bin/sh\nMAC=${{0%/*}}\necho {name} "$@" >>"$MAC/calls"\n{script}\n')
        path.chmod(0o755)

    def calls(self, name):
        lines = (self.folder / "calls").read_text().splitlines()
        return [line.split()[1:] for line in lines if line.split()[0] == name]


class StandInHead(stubs.InternalKVGcsServiceServicer, stubs.NodeInfoGcsServiceServicer):
    """A supervisor and its Ray head, to script releases and nodes that one machine cannot have."""

    token = "the-right-token"

    def __init__(self):
        self.release = installed_release()
        self.record = FleetRecord()
        self.other_node_ports = []
        # The tokens that Ray's head was sent, and the bodies that the supervisor was.
        self.offered, self.asked = [], []
        self.memory = self.port = self.ray_port = 0

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def InternalKVGet(self, request, context):
        self.offered.append(dict(context.invocation_metadata()).get("authorization"))
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "")

    def GetAllNodeInfo(self, request, context):
        self.offered.append(dict(context.invocation_metadata()).get("authorization"))
        nodes = [
            {
                "node_manager_address": "127.0.0.1",
                "node_manager_port": port,
                "resources_total": {"memory": self.memory},
                "is_head_node": port == self.ray_port,
            }
            for port in [self.ray_port, *self.other_node_ports]
        ]
        return messages.GetAllNodeInfoReply(node_info_list=nodes)

    def _exchange(self, body):
        self.asked.append(body)
        address = f"127.0.0.1:{self.ray_port}"
        cluster = ClusterInfo(id="c", term=1, head="h", address=address, release=self.release)
        state = PeerState(id="h", name="studio", release=self.release)
        return PeerMessage(state=state, record=self.record, cluster=cluster).model_dump_json()

    @contextlib.contextmanager
    def listening(self, *, encrypted=True):
        server = grpc.server(ThreadPoolExecutor(2))
        stubs.add_InternalKVGcsServiceServicer_to_server(self, server)
        stubs.add_NodeInfoGcsServiceServicer_to_server(self, server)
        own = tls.credentials(self.token)
        pair = (own.key.encode(), own.certificate.encode())
        credentials = grpc.ssl_server_credentials([pair], own.authority.encode(), True)
        if encrypted:
            self.ray_port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            self.ray_port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        routes = {"/exchange": self._exchange}
        with PeerServer(HostPort("127.0.0.1", 0), self.token, routes, {}) as supervisor:
            self.port = supervisor.port
            supervisor.start()
            try:
                yield self
            finally:
                supervisor.shutdown()
                server.stop(0).wait()
