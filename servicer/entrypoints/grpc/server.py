"""The gRPC server of a process that opens its own ports."""

import asyncio
import contextlib
from typing import Any

import grpc

from servicer.entrypoints.grpc.entrypoint import GrpcEntrypoint, RpcFailedError
from servicer.entrypoints.grpc.rpcs import Rpc, add_services
from servicer.protocol import limits
from servicer.serving.service import Service


def build_grpc_server(service: Service, *, shares_port: bool) -> grpc.aio.Server:
    entrypoint = GrpcEntrypoint(service)

    def implement(rpc: Rpc) -> Any:
        # Responses are written, not yielded: grpc.aio leaves a generator open on a disconnect.
        async def behaviour(message: Any, context: Any) -> Any:
            try:
                if not rpc.streams_out:
                    return await entrypoint.unary(rpc, message, context)
                async with contextlib.aclosing(
                    entrypoint.stream(rpc, message, context)
                ) as responses:
                    async for response in responses:
                        await context.write(response)
            except RpcFailedError as failure:
                await context.abort(failure.code, failure.details, context.trailing_metadata())
            except grpc.aio.InternalError:
                raise asyncio.CancelledError from None  # a write to a caller that has left
            return None

        return behaviour

    server = grpc.aio.server(
        options=[
            # With port reuse, a second server on a taken port would start without an error.
            ("grpc.so_reuseport", int(shares_port)),
            # A message a little over the limit gets the entrypoint's, clearer refusal.
            ("grpc.max_receive_message_length", 2 * limits.BODY_BYTES),
            # A client's channel connects again by itself.
            ("grpc.max_connection_idle_ms", int(1000 * limits.IDLE_GRPC_CONNECTION_S)),
            ("grpc.server_handshake_timeout_ms", int(1000 * limits.SLOW_SENDER_S)),
        ]
    )
    add_services(server, implement)
    return server
