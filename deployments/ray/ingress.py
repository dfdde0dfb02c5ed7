"""The ingress: the Serve replica that holds the entrypoints, a router and the controller."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import ray
from ray import serve

from deployments.background import repeat
from deployments.controller.controller import FleetController
from deployments.ray import internals
from deployments.ray.cancellation import CancellationRegistry
from deployments.ray.grpc_binding import add_rpc_methods
from deployments.ray.runtime import RayRuntime
from deployments.router.router import Router
from deployments.spec import ModelRevision
from deployments.status import RouterDemand, RoutingTable
from deployments.worker.model_distribution import open_revision
from servicer.config import ModelConfig, parse_config
from servicer.entrypoints import handle as handle_entrypoint
from servicer.entrypoints.admin.status import status_report
from servicer.entrypoints.admin.status_schema import StatusJson
from servicer.entrypoints.grpc.entrypoint import GrpcEntrypoint
from servicer.entrypoints.handle import Reply
from servicer.entrypoints.http_app import build_http_app
from servicer.logs import configure_logging
from servicer.processing.served_model import ServedModel
from servicer.protocol.errors import UnavailableError
from servicer.serving.model_registry import ModelRegistry
from servicer.serving.service import Service

logger = logging.getLogger(__name__)

ROUND_S = 0.2
DEMAND_S = 0.5
# Requests that Serve routed here just before it began to stop this replica are still served.
LAST_ARRIVALS_S = 4


class Ingress:
    """One ingress. A Serve handle calls its public methods, and `add_rpc_methods` adds gRPC's.

    It runs the controller while Serve routes to it. Before and after, its router follows the
    table in the state store, as any further router does.
    """

    async def __init__(self, args: Mapping[str, Any], worker: type, code: str) -> None:  # type: ignore[misc]
        configure_logging()
        internals.make_cancel_reliable()
        internals.make_http_sends_wait()
        context = serve.get_replica_context()
        # The workers inherit the application's environment.
        code += json.dumps(ray.get_runtime_context().runtime_env, sort_keys=True)
        self._runtime = RayRuntime(context.app_name, worker, code)
        self._router = Router(self._runtime.connect, self._flush_disk_caches)
        self._service = Service(parse_config(args), self._router, ModelRegistry())
        self._controller: FleetController | None = None
        self.grpc_entrypoint = GrpcEntrypoint(self._service)
        self._cancellations = CancellationRegistry()
        self._name, self._process = context.app_name, context.replica_id.unique_id
        self._own_handle = serve.get_deployment_handle(context.deployment, context.app_name)
        self._routable_at: float | None = None
        self._other_routers: list[RouterDemand] = []
        self._round = asyncio.Lock()
        self._announced = ""
        self._tasks = [repeat(self._run_round, ROUND_S), repeat(self._exchange_demands, DEMAND_S)]

    async def reconfigure(self, args: Mapping[str, Any]) -> None:
        """Serve calls this with the `args` of each config that it is given."""
        if (config := parse_config(args)) != self._service.config:
            self._service.reconfigure(config)
            if self._controller:
                self._controller.configure(config)

    def __serve_build_asgi_app__(self) -> Any:
        # Serve's proxy adds the request id header itself.
        return build_http_app(self._service, request_id_header=False)

    async def generate(self, request: Mapping[str, Any], ticket: str | None = None) -> Reply:
        attach = functools.partial(self._cancellations.attach, ticket)
        return await handle_entrypoint.generate(self._service, request, attach)

    async def stream(
        self, request: Mapping[str, Any], ticket: str | None = None
    ) -> AsyncGenerator[Reply, None]:
        attach = functools.partial(self._cancellations.attach, ticket)
        replies = handle_entrypoint.stream(self._service, request, attach)
        async with contextlib.aclosing(replies):
            async for reply in replies:
                yield reply

    async def embed(self, request: Mapping[str, Any], ticket: str | None = None) -> Reply:
        attach = functools.partial(self._cancellations.attach, ticket)
        return await handle_entrypoint.embed(self._service, request, attach)

    async def rerank(self, request: Mapping[str, Any], ticket: str | None = None) -> Reply:
        attach = functools.partial(self._cancellations.attach, ticket)
        return await handle_entrypoint.rerank(self._service, request, attach)

    async def abandon(self, ticket: str) -> None:
        self._cancellations.abandon(ticket)

    async def abort(self, request_id: str) -> bool:
        return self._service.abort(request_id)

    async def request_stats(self, request_id: str) -> dict[str, Any]:
        return self._service.monitor.request_stats(request_id)

    async def status(self) -> StatusJson:
        return status_report(self._service)

    async def flush_cache(self, model: str | None = None) -> int:
        return await self._service.flush_cache(model)

    async def routing_table(self) -> RoutingTable:
        """The table after a new round, which has seen all that was asked before this call."""
        return (await self._current_controller()).table

    async def resolve(self, config: ModelConfig) -> ModelRevision | str:
        """The revision that the controller would find for this config, or why it finds none."""
        try:
            return await self._runtime.resolve(config)
        except UnavailableError as error:
            return str(error)

    async def reread_files(self) -> None:
        """Resolve every model again, so that new files under an old name are rolled out."""
        (await self._current_controller()).configure(self._service.config, rereads_files=True)

    async def drain(self, node: str, drained: bool) -> str:
        return (await self._current_controller()).set_drained(node, drained=drained)

    async def __del__(self) -> None:
        for task in getattr(self, "_tasks", ()):
            task.cancel()

    async def _current_controller(self) -> FleetController:
        await self._run_round()
        if self._controller is None:
            raise UnavailableError("The fleet's ingress is starting or stopping. Try again.")
        return self._controller

    async def _flush_disk_caches(self, model: str) -> int:
        return await self._controller.flush_disk_caches(model) if self._controller else 0

    def _demand(self) -> RouterDemand:
        return self._router.demand(self._service.revisions_in_use(), self._service.registry.opening)

    async def _exchange_demands(self) -> None:
        """Store this router's demand and read the others', for whichever ingress controls."""
        await asyncio.to_thread(self._runtime.store.write_demand, self._demand())
        demands = await asyncio.to_thread(self._runtime.store.read_demands)
        self._other_routers = [demand for demand in demands if demand.router != self._router.id]

    async def _run_round(self) -> None:
        async with self._round:
            # Serve tells a replica nothing while it drains it, so the replica asks Serve's router.
            is_routable = self._process in internals.routable_replicas(self._own_handle)
            service, store, now = self._service, self._runtime.store, time.monotonic()
            if is_routable:
                self._routable_at = now
            service.draining = now > (self._routable_at or now) + LAST_ARRIVALS_S
            if is_routable and self._controller is None:
                await self._exchange_demands()
                last = await asyncio.to_thread(store.read_table)
                self._controller = FleetController(self._name, service.config, self._runtime, last)
            elif self._controller and not is_routable:
                await self._controller.close()
                self._controller = None
            table: RoutingTable | None
            if self._controller:
                table = await self._controller.run_round([self._demand(), *self._other_routers])
            else:
                table = await asyncio.to_thread(store.read_table)
            if table:
                await self._follow(table)
            await self._announce()

    async def _follow(self, table: RoutingTable) -> None:
        """Route by the table, and bind new requests to the revisions that it says serve."""
        await self._router.apply(table)
        registry = self._service.registry
        for name in table.models.keys() & registry.names:
            if serving := table.spec.models[name].serving:
                old = registry.opened(name)
                keeps_old = old is not None and self._router.routes((name, old.revision_digest))
                opener = functools.partial(self._open, serving)
                registry.serve(name, (serving.key, serving.config), opener, keeps_old=keeps_old)
            elif table.models[name].resolve_error:
                registry.refuse(name, table.models[name].health)
        self._service.monitor.note_workers(self._router.status().workers)

    async def _open(self, revision: ModelRevision) -> ServedModel:
        try:
            model = await open_revision(revision.config, revision.manifests[0])
        except UnavailableError:
            if self._controller:
                self._controller.reread(revision.config.name)
            raise
        return dataclasses.replace(model, revision_digest=revision.key[1])

    async def _announce(self) -> None:
        """Log the line that says that the fleet is ready, or until then why it has failed."""
        if self._announced == "ready":
            return
        if self._service.is_ready:
            host, http_port, grpc_port = await asyncio.to_thread(internals.listening_ports)
            host = "127.0.0.1" if host == "0.0.0.0" else host
            logger.info("ready. HTTP: http://%s:%d  gRPC: %s:%d", host, http_port, host, grpc_port)
            self._announced = "ready"
        elif (health := self._service.health()).failed and health.reason != self._announced:
            logger.error("not serving. %s", health.reason)
            self._announced = health.reason


add_rpc_methods(Ingress)
