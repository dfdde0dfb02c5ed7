"""The one Ray Serve replica that clients reach: every front, over the cluster."""

import asyncio
import contextlib
import functools
import json
import logging
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import ray
from ray import serve

from deployments import ray_internals
from deployments.background import repeat
from deployments.ingress.cluster import ClusterBackend
from deployments.ingress.supervisor import Overview, Supervisor
from deployments.ledger import Ledger
from deployments.ray.cancellation import CancellationRegistry
from deployments.ray.grpc_binding import add_rpc_methods
from servicer.config import parse_config
from servicer.entrypoints import handle as handle_front
from servicer.entrypoints.admin.status import status_report
from servicer.entrypoints.admin.status_schema import StatusJson
from servicer.entrypoints.grpc.entrypoint import GrpcEntrypoint
from servicer.entrypoints.handle import Reply
from servicer.entrypoints.http_app import build_http_app
from servicer.logs import configure_logging
from servicer.serving.service import Service

logger = logging.getLogger(__name__)

# Requests that were routed here just before the stop are still served.
LAST_ARRIVALS_S = 4
SUPERVISE_S = 0.2
REFRESH_NODES_S = 2.0


class Ingress:
    """Its lower-case methods are what a Serve handle can call."""

    async def __init__(self, args: Mapping[str, Any], worker: type, code: str) -> None:  # type: ignore[misc]
        configure_logging()
        ray_internals.make_cancel_reliable()
        ray_internals.make_http_sends_wait()
        context = serve.get_replica_context()
        self._backend = ClusterBackend(Ledger.read(context.app_name), context.app_name)
        # Serve calls `reconfigure` next, from which an unfinished change goes on.
        config = self._backend.ledger.as_served(parse_config(args))
        self._service = Service(config, self._backend)
        # The workers inherit the application's environment.
        code += json.dumps(ray.get_runtime_context().runtime_env, sort_keys=True)
        self._supervisor = Supervisor(
            self._backend, self._service.registry, fleet=context.app_name, worker=worker, code=code
        )
        self._supervisor.configure(config)
        self.grpc_entrypoint = GrpcEntrypoint(self._service)
        self._tickets = CancellationRegistry()
        self._own_handle = serve.get_deployment_handle(context.deployment, context.app_name)
        self._replica = context.replica_id.unique_id
        self._routable_at: float | None = None
        self._is_announced = False
        self._told = ""
        self._tasks = [
            repeat(self._backend.roster.refresh, REFRESH_NODES_S),
            repeat(self._supervise, SUPERVISE_S),
            repeat(self._announce, SUPERVISE_S),
        ]

    async def reconfigure(self, args: Mapping[str, Any]) -> None:
        """Serve calls this with the `args` of each config that it is given."""
        if (config := parse_config(args)) != self._service.config:
            self._service.reconfigure(config)
            self._supervisor.configure(config)
            self._backend.note("the config has changed")

    def __serve_build_asgi_app__(self) -> Any:
        # Serve's proxy adds the request id header itself.
        return build_http_app(self._service, request_id_header=False)

    async def generate(self, request: Mapping[str, Any], ticket: str | None = None) -> Reply:
        attach = functools.partial(self._tickets.attach, ticket)
        return await handle_front.generate(self._service, request, attach)

    async def stream(
        self, request: Mapping[str, Any], ticket: str | None = None
    ) -> AsyncGenerator[Reply, None]:
        attach = functools.partial(self._tickets.attach, ticket)
        async with contextlib.aclosing(
            handle_front.stream(self._service, request, attach)
        ) as kv_chunks:
            async for kv_chunk in kv_chunks:
                yield kv_chunk

    async def embed(self, request: Mapping[str, Any], ticket: str | None = None) -> Reply:
        attach = functools.partial(self._tickets.attach, ticket)
        return await handle_front.embed(self._service, request, attach)

    async def rerank(self, request: Mapping[str, Any], ticket: str | None = None) -> Reply:
        attach = functools.partial(self._tickets.attach, ticket)
        return await handle_front.rerank(self._service, request, attach)

    async def abandon(self, ticket: str) -> None:
        self._tickets.abandon(ticket)

    async def abort(self, request_id: str) -> bool:
        return self._service.abort(request_id)

    async def request_stats(self, request_id: str) -> dict[str, Any]:
        return self._service.monitor.request_stats(request_id)

    async def status(self) -> StatusJson:
        return status_report(self._service)

    async def flush_cache(self, model: str | None = None) -> int:
        return await self._service.flush_cache(model)

    async def overview(self) -> Overview:
        assignments = [seat.assignment for seat in self._backend.seats]
        nodes = self._backend.roster.nodes
        return Overview(self._service.config, nodes, assignments, self._supervisor.outlooks)

    async def drain(self, node: str, drained: bool) -> str:
        return self._supervisor.drain(node, drained=drained)

    async def __del__(self) -> None:
        if hasattr(self, "_tasks"):
            for task in self._tasks:
                task.cancel()
            self._backend.close()

    async def _supervise(self) -> None:
        """Serve tells a replica nothing while it drains, and a health Watch would hold it open."""
        is_routable = self._replica in ray_internals.routable_replicas(self._own_handle)
        now, self._backend.poller.is_in_charge = time.monotonic(), is_routable
        if is_routable:
            self._routable_at = now
        self._service.draining = now > (self._routable_at or now) + LAST_ARRIVALS_S
        if is_routable:
            await self._supervisor.lead()
            self._backend.sweep_disks()
        elif self._service.draining:
            await self._supervisor.follow()

    async def _announce(self) -> None:
        if self._is_announced:
            return
        health, first = self._service.health(), self._service.registry.names[0]
        # The default model is waited for, unless it will not come.
        default, outlook = self._service.model_health(first), self._supervisor.outlooks.get(first)
        is_lost = default.failed or (outlook is not None and outlook.is_hopeless)
        if not (default.serving or (is_lost and health.serving)):
            if health.failed and health.reason != self._told:
                self._told = health.reason
                logger.error("not serving. %s", health.reason)
            return
        host, http_port, grpc_port = await asyncio.to_thread(ray_internals.listening_ports)
        host = "127.0.0.1" if host == "0.0.0.0" else host
        logger.info("ready. HTTP: http://%s:%d  gRPC: %s:%d", host, http_port, host, grpc_port)
        self._is_announced = True


add_rpc_methods(Ingress)
