"""Every entrypoint over the local engine, without Ray."""

import asyncio
import atexit
import contextlib
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator

from servicer.config import FleetConfig
from servicer.engine.core_thread import THREAD_NAME
from servicer.engine.kv_transfer import retention
from servicer.engine.local_backend import LocalBackend
from servicer.entrypoints.http_app import build_http_app
from servicer.entrypoints.listener import Listener
from servicer.keys import configured_keys
from servicer.logs import configure_logging
from servicer.metrics.usage_store import usage_file
from servicer.protocol.listening import ListenOptions
from servicer.serving.service import Service

logger = logging.getLogger(__name__)

DRAIN_S = 60


@contextlib.asynccontextmanager
async def listening(
    service: Service, *, host: str, http_port: int, grpc_port: int
) -> AsyncIterator[Listener]:
    """Serve HTTP and gRPC. A port of 0 takes any free one."""
    options = ListenOptions(host=host, port=http_port, grpc_host=host, grpc_port=grpc_port)
    listener = await Listener(service, build_http_app(service), options).open()
    try:
        yield listener
    finally:
        await listener.stop()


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
    service = Service(config, backend, usage_file=usage_file())
    flushing = asyncio.create_task(service.usage.run())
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
            flushing.cancel()


def _sweep_disk_caches(owner: str, config: FleetConfig) -> None:
    try:
        retention.sweep(
            owner,
            {model.name: "" for model in config.models if model.disk_cache_size},
            takes_unowned=False,
        )
    except OSError as error:
        logger.warning("The disk caches of removed models cannot be deleted: %s", error)


async def _run(service: Service, backend: LocalBackend, addresses: Listener) -> None:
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
