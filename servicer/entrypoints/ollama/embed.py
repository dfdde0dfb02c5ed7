"""Ollama's /api/embed, and the older /api/embeddings."""

import asyncio
from typing import Any

from starlette.responses import Response

from servicer.entrypoints import pooling
from servicer.entrypoints.http.encoding import encode_json, ignored_header, json_response
from servicer.entrypoints.http.parameters import Body, Fields, Integer
from servicer.entrypoints.ollama.reply import metrics
from servicer.processing.fields import Json
from servicer.protocol.backend import Vectors
from servicer.serving.request import Request
from servicer.serving.service import Service


class OllamaEmbeddingParameters(Body):
    """The body of a request to /api/embeddings. No option has an effect on an encoder."""

    model: str = ""
    prompt: str = ""
    options: Fields = Fields()


class OllamaEmbedParameters(Body):
    """The body of a request to /api/embed."""

    model: str = ""
    input: Any = None
    truncate: bool | None = None
    dimensions: Integer = 0
    options: Fields = Fields()


async def embed(service: Service, request: Request, body: Json) -> Response:
    """Return vectors of length 1."""
    params, ignored = OllamaEmbedParameters.read(body)
    rows = b""
    if params.input in (None, "", []):
        request.start_empty((await service.model(params.model, request.caller, "embed")).name)
    else:
        vectors, truncations = await pooling.embed(
            service,
            request,
            params.model,
            params.input,
            dimensions=params.dimensions or None,
            truncate=params.truncate,
            truncates_by_default=True,
        )
        ignored += truncations
        rows = await asyncio.to_thread(_encode_rows, pooling.normalised(vectors))
    measured = metrics(request.trace)
    rest = {
        name: measured[name] for name in ("total_duration", "load_duration", "prompt_eval_count")
    }
    fields = encode_json({"model": params.model or request.trace.model, **rest})
    content = b'{"embeddings":[%s],%s' % (rows, fields[1:])
    return json_response(content, headers=ignored_header(ignored))


async def embeddings(service: Service, request: Request, body: Json) -> Response:
    """Return one vector, as the model gives it."""
    params, ignored = OllamaEmbeddingParameters.read(body)
    if not params.prompt:
        request.start_empty((await service.model(params.model, request.caller, "embed")).name)
        return json_response({"embedding": []}, headers=ignored_header(ignored))
    vectors, truncations = await pooling.embed(service, request, params.model, params.prompt)
    headers = ignored_header(ignored + truncations)
    return json_response({"embedding": vectors[0].tolist()}, headers=headers)


def _encode_rows(vectors: Vectors) -> bytes:
    """Encode the rows one by one, since a long call of the JSON encoder would hold the GIL."""
    return b",".join([encode_json(vector.tolist()) for vector in vectors])
