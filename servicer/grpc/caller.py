"""The other end of an RPC."""

from typing import Any
from urllib.parse import quote, unquote

from servicer.access import presented_key

FORWARDING_KEYS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Caller:
    """Reads a grpc.aio context or Ray Serve's copy of one."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._metadata = dict[str, str](context.invocation_metadata() or ())

    @property
    def model(self) -> str | None:
        return self._metadata.get("model")

    @property
    def key(self) -> str | None:
        return presented_key(
            authorization=self._metadata.get("authorization"),
            x_api_key=self._metadata.get("x-api-key"),
        )

    @property
    def address(self) -> str | None:
        """None behind a proxy, whose own address must not vouch for its callers."""
        if any(key in self._metadata for key in FORWARDING_KEYS):
            return None
        # As in "ipv4:127.0.0.1:5000" and "ipv6:%5B::1%5D:5000".
        host_and_port = unquote(self._context.peer()).partition(":")[2]
        return host_and_port.rpartition(":")[0].strip("[]")

    def tell_request_id(self, request_id: str) -> None:
        self._context.set_trailing_metadata([("x-request-id", quote(request_id, safe=":/"))])
