"""What the routes for reports share: their query parameters and their kind of response."""

from collections.abc import Mapping, Sequence

from fastapi import Request, Response

from servicer.entrypoints.http.encoding import json_response
from servicer.protocol.errors import InvalidRequestError
from servicer.serving.service import Service


def read_query(service: Service, request: Request, known: Sequence[str]) -> dict[str, str]:
    """The query's parameters, each of which must be known and have one value."""
    for name in request.query_params:
        if name not in known:
            raise InvalidRequestError(f"{name!r:.80} is not a parameter. Use {', '.join(known)}.")
        if len(request.query_params.getlist(name)) > 1 or not request.query_params[name]:
            raise InvalidRequestError(f"{name} must have one value.", name)
    given = dict(request.query_params)
    # A model that has been removed may still have records and usage.
    if model := given.get("model"):
        given["model"] = service.registry.spellings(request.state.caller).find(model) or model
    return given


def uncached_json(value: Mapping[str, object]) -> Response:
    return json_response(dict(value), headers={"cache-control": "no-store"})
