"""The port on which a supervisor answers the others, and a Mac that joins with a code."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any

from mlx_fleet.cli.node import tls
from mlx_fleet.cli.node.network import HostPort
from mlx_fleet.cli.supervisor.peer_client import MAX_MESSAGE_BYTES, TIMEOUT_S

MAX_ANONYMOUS_BYTES = 256
MAX_CONNECTIONS = 64

# From a request's body to the answer's. An empty answer is a refusal.
Routes = Mapping[str, Callable[[str], str]]


class PeerServer(socketserver.ThreadingTCPServer):
    """Answers `routes` for holders of the token, and `open_routes` for anyone."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, endpoint: HostPort, token: str, routes: Routes, open_routes: Routes) -> None:
        self.address_family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
        self.routes, self.open_routes = routes, open_routes
        self._context = tls.ssl_context(token, is_server=True)
        self._connections = threading.Semaphore(MAX_CONNECTIONS)
        super().__init__((endpoint.host, endpoint.port), _Handler)
        self.port = self.socket.getsockname()[1]

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._connections.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(TIMEOUT_S)
        try:
            with (
                contextlib.suppress(OSError, ValueError),
                self._context.wrap_socket(request, server_side=True) as connection,
            ):
                _Handler(connection, client_address, self)
        finally:
            self._connections.release()


class _Handler(BaseHTTPRequestHandler):
    server: PeerServer

    def do_POST(self) -> None:
        is_member = bool(self.connection.getpeercert())
        routes = self.server.routes if is_member else self.server.open_routes
        length, answer = int(self.headers.get("content-length", 0)), b""
        if 0 <= length <= (MAX_MESSAGE_BYTES if is_member else MAX_ANONYMOUS_BYTES):
            body = self.rfile.read(length).decode()
            answer = routes[self.path](body).encode() if self.path in routes else b""
        self.send_response_only(200 if answer else 403)
        self.send_header("content-length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, format: str, *args: Any) -> None:
        pass
