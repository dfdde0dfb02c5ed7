"""The routes of the status page, /status, /metrics and request statistics."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import fields
from importlib.resources import files

from fastapi import APIRouter, Request, Response

from servicer.agents import AGENTS, AgentTarget
from servicer.entrypoints.admin.prometheus import CONTENT_TYPE, render_metrics
from servicer.entrypoints.admin.status import status_report
from servicer.entrypoints.http.encoding import json_response
from servicer.metrics.request_lists import RequestQuery
from servicer.model_names import ModelNames
from servicer.protocol.errors import InvalidRequestError
from servicer.serving.service import Service

SCRIPTS = (
    "dom.js",
    "plots.js",
    "fleet.js",
    "requests.js",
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
        return _json(await status_report(service, request.state.caller))

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(render_metrics(service), media_type=CONTENT_TYPE)

    @routes.get("/agents")
    async def agents(url: str = "", model: str = "") -> Response:
        """The page's commands for coding agents. Only the page knows the address in use."""
        served = await service.model(model)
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
        return _json({"agents": commands})

    @routes.get("/v1/requests")
    async def recent_requests(request: Request) -> Response:
        records = await service.recent_requests(request.state.caller, _query(service, request))
        return _json({"object": "list", "data": records})

    # A gRPC client chooses its own ids, and they may hold slashes.
    @routes.get("/v1/requests/{request_id:path}/stats")
    async def request_stats(request_id: str, request: Request) -> Response:
        return _json(await service.request_stats(request_id, request.state.caller))

    return routes


def _query(service: Service, request: Request) -> RequestQuery:
    known, given = [field.name for field in fields(RequestQuery)], request.query_params
    for name in given:
        if name not in known:
            raise InvalidRequestError(f"{name!r:.80} is not a parameter. Use {', '.join(known)}.")
        if len(given.getlist(name)) > 1 or not given[name]:
            raise InvalidRequestError(f"{name} must have one value.", name)
    # A model that has been removed may still have records.
    model = given.get("model")
    meant = model and ModelNames(service.config.models).find(model)
    return RequestQuery(given.get("only"), given.get("caller"), meant or model)


def _json(value: Mapping[str, object]) -> Response:
    return json_response(dict(value), headers={"cache-control": "no-store"})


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
