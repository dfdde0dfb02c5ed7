"""The middleware that runs before every route: request ids, CORS and the access check."""

import contextlib
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from servicer.auth import FORWARDING_HEADERS, presented_keys
from servicer.entrypoints.http.encoding import IGNORED_HEADER
from servicer.entrypoints.http.errors import error_response, route_path
from servicer.protocol import limits
from servicer.protocol.errors import FleetError, UnauthenticatedError, UnavailableError
from servicer.serving.call import new_request_id
from servicer.serving.service import Service

# These need no authentication. The status page holds no data, and prompts for a key if the server
# wants one.
UNAUTHENTICATED_PATHS = ("/health", "/")
EXPOSED_HEADERS = ("request-id", "x-request-id", "retry-after", "x-should-retry", IGNORED_HEADER)


class RequestIds:
    """Puts `request_id` in the request's state and in the response's headers."""

    def __init__(self, app: ASGIApp, *, headers: tuple[bytes, ...]) -> None:
        self._app = app
        self._headers = headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id = Headers(scope=scope).get("x-request-id") or new_request_id()
        scope["state"] = {**scope.get("state", {}), "request_id": request_id}
        is_valid = request_id.isprintable() and len(request_id) <= limits.REQUEST_ID_CHARACTERS
        value = (request_id if is_valid else new_request_id()).encode("latin-1")

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = [(name, value) for name in self._headers]
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        await self._app(scope, receive, send_with_id)


class Cors:
    """Starlette's CORS middleware, rebuilt whenever a reload changes `cors_origins`."""

    def __init__(self, app: ASGIApp, *, service: Service) -> None:
        self._service = service
        self._app = self._wrapped = app
        self._origins: list[str] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (origins := _allowed_origins(self._service)) != self._origins:
            self._origins = origins
            self._wrapped = CORSMiddleware(
                self._app,
                allow_origins=origins,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=EXPOSED_HEADERS,
            )
        await (self._wrapped if origins else self._app)(scope, receive, send)


class AccessGuard:
    """Refuses a caller without access, and puts `trusted` and `caller` in the request's state."""

    def __init__(self, app: ASGIApp, *, service: Service) -> None:
        self._app = app
        self._service = service
        machine = socket.gethostname().lower()
        short = machine.partition(".")[0]
        self._own_hosts = ("localhost", machine, short, f"{short}.local")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            # Codex tries a WebSocket first. Only this status sends it to HTTP without five retries.
            await Response("There are no WebSockets here.", 426)(scope, receive, send)
            return
        if scope["type"] == "http":
            refusal = self._refusal(scope)
            scope["state"]["trusted"] = refusal is None
            if refusal and not (
                route_path(scope) in UNAUTHENTICATED_PATHS and scope["method"] in ("GET", "HEAD")
            ):
                if isinstance(refusal, UnauthenticatedError) and presented_keys(
                    Headers(scope=scope)
                ):
                    self._service.monitor.note_wrong_key("http", _address_of(scope))
                await error_response(refusal, scope)(scope, receive, send)
                return
        await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> FleetError | None:
        """Identify the caller, and return the error to refuse it with, or None if it has access."""
        headers = Headers(scope=scope)
        distrust_reason = self._distrust_reason(headers)
        address = scope["client"][0] if scope.get("client") and not distrust_reason else None
        keys = presented_keys(headers)
        scope["state"]["caller"] = self._service.access.identify(address=address, keys=keys)
        try:
            self._service.access.check(address=address, keys=keys)
        except UnauthenticatedError as error:
            return UnauthenticatedError(f"{error.message} {distrust_reason}".strip(), error.param)
        except UnavailableError as error:
            return error
        return None

    def _distrust_reason(self, headers: Headers) -> str:
        """The reason not to trust the caller for its address. Empty if there is no such reason."""
        if any(name in headers for name in FORWARDING_HEADERS):
            return "A forwarded request is not trusted for its address."
        # DNS rebinding: a web page whose name resolves to this machine would count as same-origin.
        host = headers.get("host")
        if host is not None and not self._is_own_host(_host_name(host)):
            return "A request under this Host name is not trusted; see allowed_hosts."
        origin = headers.get("origin")
        if origin and origin != "*" and origin.lower() in _allowed_origins(self._service):
            return ""
        foreign = origin is not None and origin.lower().partition("://")[2] != (host or "?").lower()
        if foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return "A web page from another origin is not trusted; see cors_origins."
        return ""

    def _is_own_host(self, name: str) -> bool:
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(name)
            return True
        listed = map(_host_name, self._service.config.allowed_hosts)
        announced = f"{self._service.config.name}.local"
        return bool(name) and name in (*self._own_hosts, announced, *listed)


def _address_of(scope: Scope) -> str | None:
    """The peer's address. Behind Serve's proxy, a forwarding header may have put any text there."""
    with contextlib.suppress(ValueError, TypeError):
        return str(ipaddress.ip_address(scope["client"][0])).partition("%")[0]
    return None


def _allowed_origins(service: Service) -> list[str]:
    """The configured origins as a browser writes them."""
    return [origin.strip().rstrip("/").lower() for origin in service.config.cors_origins]


def _host_name(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").rstrip(".")
    except ValueError:
        return ""
