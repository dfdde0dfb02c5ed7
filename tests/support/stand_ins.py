"""Stand-ins for what the commands talk to: a Mac's system tools, and a Ray head."""

import contextlib
import json
import platform
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import grpc
from ray.core.generated import gcs_service_pb2 as messages
from ray.core.generated import gcs_service_pb2_grpc as stubs

from mlx_fleet.cli.node import tls
from mlx_fleet.cli.node.ray_node import VERSION_LABEL, fleet_version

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
    """Answers the two calls of `ask_head`, to script versions that one machine cannot have."""

    token = "the-right-token"

    def __init__(self):
        self.ray_version = metadata.version("ray")
        self.python_version = platform.python_version()
        self.fleet_version = fleet_version()
        self.other_node_ports = []
        self.offered = []
        self.memory = self.port = 0

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def InternalKVGet(self, request, context):
        self.offered.append(dict(context.invocation_metadata()).get("authorization"))
        if self.offered[-1] != f"Bearer {self.token}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "")
        facts = {"ray_version": self.ray_version, "python_version": self.python_version}
        return messages.InternalKVGetReply(value=json.dumps(facts).encode())

    def GetAllNodeInfo(self, request, context):
        nodes = [
            {
                "node_manager_address": "127.0.0.1",
                "node_manager_port": port,
                "resources_total": {"memory": self.memory},
                "is_head_node": port == self.port,
                "labels": {VERSION_LABEL: self.fleet_version},
            }
            for port in [self.port, *self.other_node_ports]
        ]
        return messages.GetAllNodeInfoReply(node_info_list=nodes)

    @contextlib.contextmanager
    def listening(self, *, encrypted=True):
        server = grpc.server(ThreadPoolExecutor(2))
        stubs.add_InternalKVGcsServiceServicer_to_server(self, server)
        stubs.add_NodeInfoGcsServiceServicer_to_server(self, server)
        own = tls.credentials(self.token)
        pair = (own.key.encode(), own.certificate.encode())
        credentials = grpc.ssl_server_credentials([pair], own.authority.encode(), True)
        if encrypted:
            self.port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            self.port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield self
        finally:
            server.stop(0).wait()
