"""OpenAI's /v1/embeddings, and /v1/rerank as Cohere's and Jina's clients send it."""

import asyncio
import base64
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from servicer.entrypoints import pooling
from servicer.entrypoints.http.encoding import encode_json, ignored_header, json_response
from servicer.entrypoints.http.parameters import Body, Integer
from servicer.processing.fields import Json, expect
from servicer.processing.pooling_inputs import Truncate
from servicer.protocol import limits
from servicer.protocol.backend import Vectors
from servicer.protocol.errors import InvalidRequestError
from servicer.serving.request import Request
from servicer.serving.service import Service


class EncoderParameters(Body):
    """The body fields that embedding and reranking requests share."""

    model: str = ""
    # The truncation fields: `truncate` is TEI's and Cohere's, `truncation` is Jina's, and
    # `truncate_prompt_tokens` is vLLM's, in which -1 means the model's limit.
    truncate: bool | Literal["NONE", "END"] | None = None
    truncation: bool | None = None
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1)

    @property
    def requested_truncation(self) -> Truncate:
        """The truncation fields as one value: a length, a yes or no, or None if unset."""
        if length := self.truncate_prompt_tokens:
            return length if length > 0 else True
        if self.truncate is None and self.truncation is None:
            return None
        return self.truncate in (True, "END") or bool(self.truncation)


class EmbeddingParameters(EncoderParameters):
    """The body of a request to /v1/embeddings."""

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = None


class RerankParameters(EncoderParameters):
    """The body of a request to /v1/rerank."""

    REFUSED: ClassVar[Mapping[str, str]] = {"max_chunks_per_doc": "Split long documents first."}

    query: str
    documents: Any
    top_n: Integer | None = None
    return_documents: bool = False
    rank_fields: list[str] = Field(["text"], min_length=1, max_length=64, fail_fast=True)
    max_tokens_per_doc: Integer | None = Field(None, ge=1)


async def embeddings(service: Service, request: Request, body: Json) -> Response:
    params, ignored = EmbeddingParameters.read(body)
    vectors, truncations = await pooling.embed(
        service,
        request,
        params.model,
        params.input,
        dimensions=params.dimensions,
        truncate=params.requested_truncation,
    )
    rest = encode_json({"model": request.trace.model, "usage": _usage(request)})
    data = await asyncio.to_thread(_encode_entries, vectors, params.encoding_format)
    # Splice the encoded entries into the object, before the fields of `rest`.
    content = b'{"object":"list","data":[%s],%s' % (data, rest[1:])
    return json_response(content, headers=ignored_header(truncations + ignored))


async def rerank(service: Service, request: Request, body: Json) -> Response:
    params, ignored = RerankParameters.read(body)
    documents = expect(params.documents, list, "documents")
    limits.require_at_most(len(documents), limits.INPUTS, "entries in documents", "documents")
    texts = [
        _document_text(document, params.rank_fields, f"documents[{n}]")
        for n, document in enumerate(documents)
    ]
    truncate = params.max_tokens_per_doc or params.requested_truncation
    ranked, truncations = await pooling.rerank(
        service, request, params.model, params.query, texts, top_n=params.top_n, truncate=truncate
    )
    results: list[Json] = [{"index": r.index, "relevance_score": r.score} for r in ranked]
    if params.return_documents:
        for result in results:
            document = documents[result["index"]]
            result["document"] = document if isinstance(document, dict) else {"text": document}
    usage = _usage(request)
    meta = {"tokens": {"input_tokens": usage["total_tokens"]}}
    reply = {"id": request.id, "model": request.trace.model, "results": results}
    content = await asyncio.to_thread(encode_json, {**reply, "usage": usage, "meta": meta})
    return json_response(content, headers=ignored_header(truncations + ignored))


def _encode_entries(vectors: Vectors, encoding: str) -> bytes:
    """Encode the entries of `data`, joined by commas.

    Each is encoded separately: one long call to the JSON encoder would hold the GIL, and so block
    the event loop.
    """

    def entry(index: int, vector: Vectors) -> bytes:
        if encoding == "base64":
            value: object = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        else:
            value = vector.tolist()
        return encode_json({"object": "embedding", "index": index, "embedding": value})

    return b",".join([entry(*pair) for pair in enumerate(vectors)])


def _document_text(document: object, fields: list[str], path: str) -> str:
    """The text of a document to rerank. Several `rank_fields` become labelled lines."""
    if isinstance(document, str):
        return document
    if not (isinstance(document, dict) and all(type(document.get(f)) is str for f in fields)):
        raise InvalidRequestError(
            f"{path} must be a string, or an object with text in {', '.join(fields):.200}.", path
        )
    if len(fields) == 1:
        return str(document[fields[0]])
    return "\n".join(f"{field}: {document[field]}" for field in fields)


def _usage(request: Request) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), request.trace.usage().prompt_tokens)
