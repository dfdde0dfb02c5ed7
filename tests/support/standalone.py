"""The real HTTP and gRPC fronts on free ports, in a thread."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from servicer.engine.local_backend import LocalBackend
from servicer.serving.service import Service
from servicer.standalone import listening


@dataclass
class Server:
    url: str
    grpc_address: str
    service: Service
    loop: asyncio.AbstractEventLoop

    def run(self, coroutine):
        """Run a coroutine on the server's event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)


@contextlib.contextmanager
def running_standalone(config, backend=None):
    """Without a backend, this serves the real engine."""
    started, stop = Future(), asyncio.Event()

    async def serve():
        async with contextlib.AsyncExitStack() as stack:
            service = Service(config, backend or LocalBackend(config))
            if backend is None:
                stack.push_async_callback(service.backend.stop)
                await service.backend.start()
            for name in service.registry.names:
                await service.registry.get(name)
            ports = {"host": "127.0.0.1", "http_port": 0, "grpc_port": 0}
            addresses = await stack.enter_async_context(listening(service, **ports))
            loop = asyncio.get_running_loop()
            started.set_result(Server(addresses.url, addresses.grpc_address, service, loop))
            await stop.wait()

    def run():
        try:
            asyncio.run(serve())
        except Exception as error:
            started.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    server = started.result(180)
    try:
        yield server
    finally:
        server.loop.call_soon_threadsafe(stop.set)
        thread.join(30)
