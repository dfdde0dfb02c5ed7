"""The table of RPCs, from which both the standalone server and Ray's proxy are wired."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from servicer.entrypoints.grpc.messages import fleet_pb2, health_pb2, mlx_engine_pb2, reflection_pb2

SERVICES = [
    module.DESCRIPTOR.services_by_name[name]
    for module, name in (
        (mlx_engine_pb2, "MlxEngine"),
        (fleet_pb2, "Fleet"),
        (health_pb2, "Health"),
        (reflection_pb2, "ServerReflection"),
    )
]


@dataclass(frozen=True)
class Rpc:
    """One method of a gRPC service, with its message types and which directions stream."""

    service: str
    name: str
    request_type: Any
    response_type: Any
    streams_in: bool
    streams_out: bool


RPCS = [
    Rpc(
        service.full_name,
        method.name,
        GetMessageClass(method.input_type),
        GetMessageClass(method.output_type),
        method.client_streaming,
        method.server_streaming,
    )
    for service in SERVICES
    for method in service.methods
]


def add_services(server: Any, implement: Callable[[Rpc], Any]) -> None:
    """Register every RPC on a server. `implement` returns the handler function of an RPC."""
    for service in SERVICES:
        rpcs = [rpc for rpc in RPCS if rpc.service == service.full_name]
        handlers = {rpc.name: _handler(rpc, implement(rpc)) for rpc in rpcs}
        server.add_generic_rpc_handlers(
            (grpc.method_handlers_generic_handler(service.full_name, handlers),)
        )


def _handler(rpc: Rpc, behaviour: Any) -> Any:
    shape = "_".join(
        "stream" if streams else "unary" for streams in (rpc.streams_in, rpc.streams_out)
    )
    return getattr(grpc, f"{shape}_rpc_method_handler")(
        behaviour,
        request_deserializer=rpc.request_type.FromString,
        response_serializer=rpc.response_type.SerializeToString,
    )
