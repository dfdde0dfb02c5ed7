"""The HTTP and gRPC servers of a process that opens its own ports."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Iterator
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from servicer.addresses import family_of, host_and_port
from servicer.entrypoints.grpc.server import build_grpc_server
from servicer.entrypoints.http.connections import close_idle_connections
from servicer.protocol.listening import ListenOptions
from servicer.serving.service import Service

# After the port has closed, an idle connection may still bring a request for this long. Closing it
# at once could cross that request. Clients commonly drop an idle connection after 5 s.
IDLE_GRACE_S = 6
LAST_WRITES_S = 2
_NO_LIMIT_S = 7 * 24 * 3600


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the signals belong to the process

    async def on_tick(self, counter: int) -> bool:
        close_idle_connections(self, counter)
        return await super().on_tick(counter)


class Listener:
    """Serves from `open` until `stop`. `release` leaves the ports to a successor before that."""

    def __init__(
        self, service: Service, app: ASGIApp, options: ListenOptions, *, shares_ports: bool = False
    ) -> None:
        """With `shares_ports`, a successor can listen before this one has released the ports."""
        self.options, self._app = options, app
        self._released_at: float | None = None
        with contextlib.ExitStack() as on_failure:
            self._socket = _bind(options.host, options.port, "HTTP", shares_ports)
            on_failure.enter_context(self._socket)
            # Connections inherit this. asyncio sets it only on sockets that it has made itself.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            settings = uvicorn.Config(
                self._serve_request,
                interface="asgi3",
                log_config=None,
                access_log=False,
                lifespan="off",
                proxy_headers=False,
                root_path=options.root_path,
                timeout_keep_alive=options.keep_alive_timeout_s,
                timeout_graceful_shutdown=LAST_WRITES_S,
                ssl_certfile=options.ssl_certfile,
                ssl_keyfile=options.ssl_keyfile,
                ssl_keyfile_password=options.ssl_keyfile_password,
                ssl_ca_certs=options.ssl_ca_certs,
            )
            settings.load()
            if not shares_ports:  # gRPC's own error does not say why a port cannot be used
                _bind(options.grpc_host, options.grpc_port, "gRPC", shares_ports).close()
            self._grpc = build_grpc_server(service, shares_port=shares_ports)
            grpc_port = self._grpc.add_insecure_port(
                host_and_port(options.grpc_host, options.grpc_port)
            )
            on_failure.pop_all()
        self._http = _HttpServer(settings)
        scheme = "https" if options.ssl_certfile else "http"
        self.url = f"{scheme}://{host_and_port(options.host, self._socket.getsockname()[1])}"
        self.grpc_address = host_and_port(options.grpc_host, grpc_port)
        self._tasks: list[asyncio.Task[Any]] = []

    async def open(self) -> Self:
        await self._grpc.start()
        self._tasks.append(asyncio.create_task(self._http.serve([self._socket.dup()])))
        while not (self._http.started or self._tasks[0].done()):
            await asyncio.sleep(0.005)
        return self

    @property
    def is_released(self) -> bool:
        return self._released_at is not None

    @property
    def is_finished(self) -> bool:
        """Whether it is released, and no HTTP request is running or still to be expected."""
        state = self._http.server_state
        if self._released_at is None or state.tasks:
            return False
        return not state.connections or time.monotonic() > self._released_at + IDLE_GRACE_S

    def release(self) -> None:
        """Take no new connection. Running requests go on, and each connection ends after one."""
        if self.is_released:
            return
        self._released_at = time.monotonic()
        self._tasks.append(asyncio.create_task(self._grpc.stop(grace=_NO_LIMIT_S)))
        for server in self._http.servers:
            server.close()
        # Closing the socket would reset the connections that wait to be accepted.
        with self._socket, contextlib.suppress(OSError):
            self._socket.setblocking(False)
            while True:
                self._tasks.append(asyncio.create_task(self._adopt(self._socket.accept()[0])))

    async def stop(self) -> None:
        """Close the ports, and cut what is still running after a moment."""
        self._socket.close()
        self._http.should_exit = True
        await asyncio.gather(self._grpc.stop(grace=LAST_WRITES_S), *self._tasks)

    async def _adopt(self, connection: socket.socket) -> None:
        http: Any = self._http
        protocol = http.config.http_protocol_class(
            config=http.config, server_state=http.server_state, app_state=http.lifespan.state
        )
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol, connection, ssl=http.config.ssl
            )

    async def _serve_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_close(message: Message) -> None:
            if self.is_released and message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        await self._app(scope, receive, send_with_close)


def _bind(host: str, port: int, purpose: str, is_shared: bool) -> socket.socket:
    family = family_of(host)
    try:
        return socket.create_server((host, port), family=family, backlog=1024, reuse_port=is_shared)
    except OSError as error:
        where = host_and_port(host, port)
        raise OSError(f"Cannot listen for {purpose} on {where}: {error}") from None
