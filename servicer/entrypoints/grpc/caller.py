"""The caller of an RPC: its metadata, its address and its API keys."""

from typing import Any, get_args
from urllib.parse import quote, unquote

from servicer.auth import FORWARDING_HEADERS, AccessRule, Identity, presented_keys
from servicer.processing.fields import unsupported
from servicer.serving.call import ServiceTier
from servicer.serving.request import Request
from servicer.serving.service import Service


class Caller:
    """A view of an RPC's context, which is grpc.aio's or Ray Serve's copy of it."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._metadata: dict[str, str] = dict(context.invocation_metadata() or ())

    @property
    def model(self) -> str | None:
        return self._metadata.get("model")

    @property
    def cache_salt(self) -> str:
        return self._metadata.get("cache-salt", "")

    @property
    def keys(self) -> list[str]:
        return presented_keys(self._metadata)

    @property
    def address(self) -> str | None:
        """The peer's IP address. None behind a proxy, whose address must not earn callers trust."""
        if any(key in self._metadata for key in FORWARDING_HEADERS):
            return None
        # As in "ipv4:127.0.0.1:5000" and "ipv6:%5B::1%5D:5000".
        host_and_port = unquote(self._context.peer()).partition(":")[2]
        return host_and_port.rpartition(":")[0].strip("[]")

    def identity(self, access: AccessRule) -> Identity:
        return access.identify(address=self.address, keys=self.keys)

    def open(self, service: Service, request_id: str) -> Request:
        """Open a request for this caller, and put its id in the trailing metadata."""
        if (tier := self._metadata.get("service-tier", "auto")) not in get_args(ServiceTier):
            raise unsupported(tier, "service-tier", "Use flex for background work, or default.")
        request = service.open("grpc", request_id, self.identity(service.access))
        request.set_service_tier(tier)
        self._context.set_trailing_metadata([("x-request-id", quote(request.id, safe=":/"))])
        return request
