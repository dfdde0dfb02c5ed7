"""Runs an RPC: checks access, calls its method, and turns failures into statuses."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from grpc import StatusCode

from servicer.entrypoints.grpc.caller import Caller
from servicer.entrypoints.grpc.methods import RpcMethods
from servicer.entrypoints.grpc.rpcs import Rpc
from servicer.protocol import errors, limits
from servicer.serving.service import Service

logger = logging.getLogger(__name__)

# Health checks need no authentication.
UNAUTHENTICATED_RPCS = frozenset({"Check", "Watch", "HealthCheck"})
STATUS_CODES: dict[type[Exception], StatusCode] = {
    errors.InvalidRequestError: StatusCode.INVALID_ARGUMENT,
    errors.DuplicateRequestError: StatusCode.ALREADY_EXISTS,
    errors.NotFoundError: StatusCode.NOT_FOUND,
    errors.UnauthenticatedError: StatusCode.UNAUTHENTICATED,
    errors.PreconditionError: StatusCode.FAILED_PRECONDITION,
    errors.OverloadedError: StatusCode.RESOURCE_EXHAUSTED,
    errors.AbortedError: StatusCode.ABORTED,
    errors.UnavailableError: StatusCode.UNAVAILABLE,
}


class RpcFailedError(Exception):
    """The status with which the gRPC server must end an RPC."""

    def __init__(self, code: StatusCode, details: str) -> None:
        super().__init__(code, details)
        self.code = code
        self.details = details


class GrpcEntrypoint:
    """Dispatches RPCs to their methods, for both our own server and Ray Serve's proxy."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._methods = RpcMethods(service)

    async def unary(self, rpc: Rpc, message: Any, context: Any) -> Any:
        with _as_status(rpc):
            return await self._dispatch(rpc, message, context)

    async def stream(self, rpc: Rpc, message: Any, context: Any) -> AsyncGenerator[Any, None]:
        with _as_status(rpc):
            async with contextlib.aclosing(self._dispatch(rpc, message, context)) as responses:
                async for response in responses:
                    yield response

    def _dispatch(self, rpc: Rpc, message: Any, context: Any) -> Any:
        caller = Caller(context)
        if rpc.name not in UNAUTHENTICATED_RPCS:
            try:
                self._service.access.check(address=caller.address, keys=caller.keys)
            except errors.UnauthenticatedError:
                if caller.keys:
                    self._service.monitor.note_wrong_key("grpc", caller.address)
                raise
        if not rpc.streams_in:
            limits.require_at_most(message.ByteSize(), limits.BODY_BYTES, "bytes in the message")
        if not hasattr(self._methods, rpc.name):
            raise RpcFailedError(StatusCode.UNIMPLEMENTED, f"{rpc.name} is not implemented.")
        return getattr(self._methods, rpc.name)(message, caller)


@contextlib.contextmanager
def _as_status(rpc: Rpc) -> Iterator[None]:
    """Turn any exception into an RpcFailedError."""
    try:
        yield
    except RpcFailedError:
        raise
    except errors.FleetError as error:
        codes = (code for kind, code in STATUS_CODES.items() if isinstance(error, kind))
        raise RpcFailedError(next(codes, StatusCode.INTERNAL), error.message) from None
    except Exception as error:
        logger.exception("%s failed", rpc.name)
        details = f"The server failed with {type(error).__name__}."
        raise RpcFailedError(StatusCode.INTERNAL, details) from None
