"""The routes of the status page, /status, /metrics and request statistics."""

import base64
import hashlib
from dataclasses import fields
from importlib.resources import files

from fastapi import APIRouter, Request, Response

from servicer.agents import AGENTS, AgentTarget
from servicer.entrypoints.admin.prometheus import CONTENT_TYPE, render_metrics
from servicer.entrypoints.admin.queries import read_query, uncached_json
from servicer.entrypoints.admin.status import status_report
from servicer.metrics.request_lists import RequestQuery
from servicer.serving.service import Service

SCRIPTS = (
    "dom.js",
    "plots.js",
    "fleet.js",
    "requests.js",
    "usage.js",
    "markdown.js",
    "chat.js",
    "agents.js",
    "main.js",
)


def router(service: Service) -> APIRouter:
    # The handlers are async so that they run on the event loop, which owns the state they read.
    routes = APIRouter()
    html, policy = _assemble_page()

    # Ollama's clients send HEAD to see whether a server is there.
    @routes.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        headers = {
            "content-security-policy": policy,
            "x-content-type-options": "nosniff",
            "referrer-policy": "same-origin",
            "cache-control": "no-cache",
        }
        return Response(html, media_type="text/html", headers=headers)

    @routes.get("/status")
    async def status(request: Request) -> Response:
        return uncached_json(await status_report(service, request.state.caller))

    @routes.get("/metrics")
    async def metrics(request: Request) -> Response:
        return Response(render_metrics(service, request.state.caller), media_type=CONTENT_TYPE)

    @routes.get("/agents")
    async def agents(request: Request, url: str = "", model: str = "") -> Response:
        """The page's commands for coding agents. Only the page knows the address in use."""
        served = await service.model(model, request.state.caller)
        context_length = service.context_length(served.name, service.backend.status().workers)
        target = AgentTarget(url, served.name, context_length or 0, bool(served.vision_processor))
        commands = [
            {
                "title": a.title,
                "script": a.invocation(target).script(),
                "warning": a.warning(target),
            }
            for a in AGENTS.values()
        ]
        return uncached_json({"agents": commands})

    @routes.get("/v1/requests")
    async def recent_requests(request: Request) -> Response:
        records = await service.recent_requests(request.state.caller, _query(service, request))
        return uncached_json({"object": "list", "data": records})

    # A gRPC client chooses its own ids, and they may hold slashes.
    @routes.get("/v1/requests/{request_id:path}/stats")
    async def request_stats(request_id: str, request: Request) -> Response:
        return uncached_json(await service.request_stats(request_id, request.state.caller))

    return routes


def _query(service: Service, request: Request) -> RequestQuery:
    given = read_query(service, request, [field.name for field in fields(RequestQuery)])
    return RequestQuery(given.get("only"), given.get("caller"), given.get("model"))


def _assemble_page() -> tuple[str, str]:
    """The status page as one HTML document, and its content security policy.

    The policy allows only the page's own script and style.
    """
    style = _read("style.css")
    script = "\n".join(_read(name) for name in SCRIPTS)
    html = (
        _read("index.html")
        .replace("<style></style>", f"<style>{style}</style>")
        .replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    )
    policy = (
        f"default-src 'none'; script-src {_csp_hash(script)}; style-src {_csp_hash(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, policy


def _read(name: str) -> str:
    return (files("servicer.entrypoints") / "page" / name).read_text("utf-8")


def _csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
