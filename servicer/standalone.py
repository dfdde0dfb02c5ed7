"""Every entrypoint over the local engine, without Ray."""

import asyncio
import atexit
import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import uvicorn

from servicer.config import FleetConfig
from servicer.engine.core_thread import THREAD_NAME
from servicer.engine.kv_transfer import retention
from servicer.engine.local_backend import LocalBackend
from servicer.entrypoints.grpc.server import build_grpc_server
from servicer.entrypoints.http_app import build_http_app
from servicer.keys import configured_keys
from servicer.logs import configure_logging
from servicer.serving.service import Service

logger = logging.getLogger(__name__)

DRAIN_S = 60


@dataclass(frozen=True)
class Addresses:
    """Where a standalone server listens."""

    url: str
    grpc_address: str


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the signals belong to serve_standalone


@contextlib.asynccontextmanager
async def listening(
    service: Service, *, host: str, http_port: int, grpc_port: int
) -> AsyncIterator[Addresses]:
    """Serve HTTP and gRPC. A port of 0 takes any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    name = f"[{host}]" if ":" in host else host

    def bind(port: int, purpose: str) -> socket.socket:
        try:
            return socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            raise OSError(f"Cannot listen for {purpose} on {name}:{port}: {error}") from None

    with bind(http_port, "HTTP") as http_socket:
        # Connections inherit this. asyncio sets it only on sockets that it has made itself.
        http_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # gRPC's own error does not say why a port cannot be used.
        bind(grpc_port, "gRPC").close()
        grpc_server = build_grpc_server(service)
        grpc_port = grpc_server.add_insecure_port(f"{name}:{grpc_port}")
        settings = uvicorn.Config(
            build_http_app(service),
            log_config=None,
            access_log=False,
            lifespan="off",
            proxy_headers=False,
            timeout_keep_alive=90,
            timeout_graceful_shutdown=2,
        )
        http_server = _HttpServer(settings)
        await grpc_server.start()
        serving = asyncio.create_task(http_server.serve([http_socket]))
        try:
            yield Addresses(f"http://{name}:{http_socket.getsockname()[1]}", f"{name}:{grpc_port}")
        finally:
            http_server.should_exit = True
            await asyncio.gather(serving, grpc_server.stop(grace=2))


def serve_standalone(config: FleetConfig, *, host: str, http_port: int, grpc_port: int) -> None:
    """Serve until SIGTERM or SIGINT, then drain. A second signal cuts the drain short."""
    configure_logging()
    configured_keys(config)  # a keys file that cannot be read stops the start
    earlier, status = set(threading.enumerate()), 1
    try:
        asyncio.run(_serve(config, host, http_port, grpc_port))
        status = 0
    finally:
        if any(thread.name == THREAD_NAME for thread in set(threading.enumerate()) - earlier):
            # A load or a long step cannot be interrupted, and Python's shutdown aborts inside MLX.
            atexit.register(os._exit, status)


async def _serve(config: FleetConfig, host: str, http_port: int, grpc_port: int) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    backend = LocalBackend(config)
    service = Service(config, backend)
    async with listening(service, host=host, http_port=http_port, grpc_port=grpc_port) as addresses:
        # Two servers that run side by side have different ports.
        await asyncio.to_thread(_sweep_disk_caches, f"standalone on port {http_port}", config)
        running = asyncio.create_task(_run(service, backend, addresses))
        signalled = asyncio.create_task(signals.get())
        await asyncio.wait([running, signalled], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        running.cancel()
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await running
        finally:
            service.draining = True
            logger.info("stopping, with %d requests to finish", service.active_requests)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(DRAIN_S):
                    while service.active_requests and signals.empty():
                        await asyncio.sleep(0.05)
            await backend.stop()


def _sweep_disk_caches(owner: str, config: FleetConfig) -> None:
    try:
        retention.sweep(
            owner,
            {model.name: "" for model in config.models if model.disk_cache_size},
            takes_unowned=False,
        )
    except OSError as error:
        logger.warning("The disk caches of removed models cannot be deleted: %s", error)


async def _run(service: Service, backend: LocalBackend, addresses: Addresses) -> None:
    """Start the engines, and raise if one dies, so that a supervisor replaces the process."""
    starting = asyncio.create_task(backend.start())
    try:
        while not (await asyncio.wait([starting], timeout=3))[0]:
            for worker in backend.status().workers:
                if worker.progress is not None:
                    logger.info("downloading %s: %.0f%%", worker.model, 100 * worker.progress)
    finally:
        starting.cancel()
    starting.result()
    for name in service.registry.names:
        await service.registry.get(name)
    names = ", ".join(service.registry.names)
    logger.info("%s is ready. HTTP: %s  gRPC: %s", names, addresses.url, addresses.grpc_address)
    await backend.until_an_engine_dies()
