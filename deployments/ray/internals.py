"""The private and alpha Ray APIs that a running fleet uses, and its patches of Serve.

Each patch is installed by an explicit call. tests/deployments/ray/test_internals.py pins each name.
"""

import asyncio
import contextvars
import inspect
import logging
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any

import ray
import uvicorn
from ray import serve
from ray.experimental import internal_kv
from ray.serve import context as serve_context
from ray.serve import handle as serve_handle
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from servicer.entrypoints.http.connections import close_idle_connections
from servicer.protocol.listening import ListenOptions

HEAD_RESOURCE = "node:__internal_head__"
PIN = "pinned_to"
KV_NAMESPACE = "mlx-fleet"
READ_AHEAD_MESSAGES = 16
# Serve's channels between its own processes would otherwise go through the user's http_proxy.
NO_GRPC_PROXY = {"grpc_proxy": ""}


class PinningRouter(RequestRouter):
    """Sends a call to the replica that it names, at once.

    Serve's own queue would first probe the replica, and calls to a frozen one would occupy the
    few routing tasks that all calls share.
    """

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        wanted = pending_request.kwargs.pop(PIN, None)
        if wanted is None and not hasattr(pending_request, PIN):
            return await super()._choose_replica_for_request(pending_request, is_retry=is_retry)
        # Serve retries a failed call without its keyword. The attribute makes that retry fail.
        setattr(pending_request, PIN, wanted)
        for replica_id, replica in self.curr_replicas.items():
            if replica_id.unique_id == wanted:
                return replica
        raise ConnectionError("the replica is gone")

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True
        return [candidate_replicas]


def call(method: Any, *args: Any, replica: str | None = None) -> Any:
    """Call a handle's method outside the current request, whose end would cancel the call."""
    pin = {PIN: replica} if replica else {}
    return contextvars.Context().run(method.remote, *args, **pin)


def unchecked_handle(deployment: str, application: str) -> Any:
    """A handle that is made without asking Serve's controller whether the deployment exists."""
    return serve.get_deployment_handle(deployment, application, _check_exists=False)


def delete_application(name: str) -> None:
    """Tell Serve to delete it, and do not wait until it has."""
    serve.delete(name, _blocking=False)


def run_config_file(path: Path) -> None:
    """Do what `serve run --non-blocking` does."""
    from ray.serve import scripts

    scripts.run.main([str(path), "--non-blocking"], standalone_mode=False)


def routable_replicas(handle: Any) -> set[str]:
    """The replicas that are running and not being stopped, as Serve's controller last said."""
    if not handle.is_initialized:
        handle._init()
    router = handle._router._asyncio_router.request_router
    return {replica_id.unique_id for replica_id in router.curr_replicas} if router else set()


def proxy_options() -> tuple[ListenOptions, bool]:
    """Where Serve's proxy listens, and whether other Macs' ingresses can do likewise. This blocks.

    They cannot where Serve has proxies of its own there, or has options that only a proxy honours.
    """
    controller: Any = serve_context._get_global_client()._controller  # type: ignore[union-attr]
    getters = controller.get_http_config, controller.get_grpc_config, controller.get_proxy_location
    http, grpc, location = ray.get([getter.remote() for getter in getters])
    fields = {**http.model_dump(), "host": http.host or "", "grpc_port": grpc.port}
    has_timeout = http.request_timeout_s or grpc.request_timeout_s
    return ListenOptions.model_validate(fields), location == "HeadOnly" and not has_timeout


def is_deployed(application: str) -> bool:
    """Whether Serve has the application, and is not deleting it. This blocks."""
    status = serve.status().applications.get(application)
    return status is not None and status.status != "DELETING"


def submit_config(config: dict[str, Any]) -> None:
    """Do what `serve deploy` does, without the dashboard that it needs. This blocks."""
    from ray.serve.schema import ServeDeploySchema

    client: Any = serve_context._get_global_client()
    client.deploy_apps(ServeDeploySchema.model_validate(config))


def runtime_env_of(application: str) -> dict[str, Any]:
    """An application's runtime environment, as its config gave it. This blocks."""
    client: Any = serve_context._get_global_client()
    config = client.get_serve_details()["applications"][application].get("deployed_app_config")
    return dict((config or {}).get("runtime_env") or {})


def keep_replicas_of_version(deployment: Any, version: str) -> None:
    """Give a deployment a version of its own, so that a new config does not restart it.

    Serve otherwise takes a hash of `args` for the version. The config then comes as `user_config`.
    """
    settings = deployment._deployment_config
    serialise = type(settings).to_proto_bytes

    def to_proto_bytes(self: Any) -> bytes:
        self.version = version
        return bytes(serialise(self))

    kind = type("OwnVersion", (type(settings),), {"to_proto_bytes": to_proto_bytes})
    object.__setattr__(settings, "__class__", kind)


def read_value(key: str) -> bytes:
    """A value from the head's memory, or nothing. This and the next three block."""
    return internal_kv._internal_kv_get(key, namespace=KV_NAMESPACE) or b""


def store_value(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=KV_NAMESPACE)


def delete_value(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=KV_NAMESPACE)


def list_keys(prefix: str) -> list[str]:
    return [key.decode() for key in internal_kv._internal_kv_list(prefix, namespace=KV_NAMESPACE)]


def set_node_memory(node_id: str, memory: int) -> None:
    """Change what a running node offers. This blocks."""
    from ray._private.worker import global_worker

    client = global_worker.gcs_client  # type: ignore[attr-defined]
    client.resize_raylet_resource_instances(node_id, {"memory": memory}, 10)


def current_node_memory() -> dict[str, float]:
    """What each node offers now. `ray.nodes` has only what it offered at its start. This blocks."""
    from ray._private.state import total_resources_per_node

    return {id: own.get("memory", 0) for id, own in total_resources_per_node().items()}


def blank_out_of_serves_log(secrets: list[str]) -> None:
    """Blank secrets in the file where Serve logs `args` just before it calls the builder."""
    if not secrets:
        return
    for handler in logging.getLogger("ray.serve").handlers:
        handler.flush()
        if name := getattr(getattr(handler, "target", handler), "baseFilename", None):
            text = Path(name).read_text()
            for secret in secrets:
                text = text.replace(repr(secret), "'***'")
            Path(name).write_text(text)


def make_cancel_reliable() -> None:
    """Patch Serve, which ignores a cancel between a call's routing and its first read."""
    base: Any = serve_handle._DeploymentResponseBase
    if hasattr(base, "_unreliable_cancel"):
        return

    def cancel_when_routed(routing: Any) -> None:
        if not routing.cancelled() and routing.exception() is None:
            routing.result().cancel()

    def cancel(response: Any) -> None:
        if not response._is_router_running_in_separate_loop:
            response._replica_result_future.add_done_callback(cancel_when_routed)
        response._unreliable_cancel()

    base._unreliable_cancel, base.cancel = base.cancel, cancel


def ignore_controller_while(condition: Callable[[], bool]) -> None:
    """Patch Serve's handles, so that they keep their replicas once the head has been given up.

    After a partition its controller would say that this node's replicas are dead, and the handle
    would block the event loop to ask the control store about the others.
    """
    from ray.serve._private.long_poll import LongPollClient

    client: Any = LongPollClient
    if hasattr(client, "_process_any_update"):
        return

    def process_update(self: Any, updates: object) -> None:
        if not condition():
            self._process_any_update(updates)

    client._process_any_update, client._process_update = client._process_update, process_update


def make_http_sends_wait() -> None:
    """Patch Serve to bound what a replica queues, so that it learns when its reader stalls."""
    from ray.serve._private.replica import UserCallableWrapper

    wrapper: Any = UserCallableWrapper
    if hasattr(wrapper, "_call_without_waiting"):
        return

    def call_http(self: Any, method: Any, scope: Any, receive: Any, send: Any) -> Any:
        unsent = inspect.getclosurevars(send).nonlocals["result_queue"]._message_queue

        async def send_and_wait(message: Any) -> None:
            await send(message)
            while len(unsent) > READ_AHEAD_MESSAGES:
                await asyncio.sleep(0.01)

        return self._call_without_waiting(method, scope, receive, send_and_wait)

    wrapper._call_without_waiting = wrapper._call_http_entrypoint
    wrapper._call_http_entrypoint = call_http


def make_proxy_close_idle_connections() -> None:
    """Patch the HTTP server of Serve's proxy, in whose process this is called."""
    server: Any = uvicorn.Server
    if hasattr(server, "_tick_without_closing"):
        return

    async def on_tick(self: Any, counter: int) -> bool:
        close_idle_connections(self, counter)
        return bool(await self._tick_without_closing(counter))

    server._tick_without_closing, server.on_tick = server.on_tick, on_tick


def make_streams_cancellable(server: Any) -> None:
    """Have the gRPC proxy cancel a stream whose caller leaves while a message is being written.

    The proxy cancels only when it is interrupted in a read, so a task keeps it reading.
    """
    factory = server.service_handler_factory

    def wrapping_factory(service_method: str, streaming_type: Any) -> Any:
        handler = factory(service_method=service_method, streaming_type=streaming_type)
        return _pumped(handler) if streaming_type.name.endswith("_STREAM") else handler

    server.service_handler_factory = wrapping_factory


def _pumped(handler: Callable[[Any, Any], AsyncGenerator[bytes, None]]) -> Any:
    async def behaviour(request: Any, context: Any) -> None:
        messages: asyncio.Queue[bytes | None] = asyncio.Queue()
        room = asyncio.Semaphore(READ_AHEAD_MESSAGES)

        async def pump() -> None:
            try:
                async for message in handler(request, context):
                    messages.put_nowait(message)
                    try:
                        await room.acquire()
                    except asyncio.CancelledError:
                        pumping.cancel()  # again, so that it strikes in the next read
            finally:
                messages.put_nowait(None)

        pumping = asyncio.create_task(pump())
        try:
            while (message := await messages.get()) is not None:
                await context.write(message)
                room.release()
            await pumping
        finally:
            pumping.cancel()

    return behaviour
