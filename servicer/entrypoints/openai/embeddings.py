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
    model: str = ""
    # The ways in which TEI and Cohere, Jina, and vLLM ask for a cut. In the last, -1 is the limit.
    truncate: bool | Literal["NONE", "END"] | None = None
    truncation: bool | None = None
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1)

    @property
    def cut(self) -> Truncate:
        if length := self.truncate_prompt_tokens:
            return length if length > 0 else True
        if self.truncate is None and self.truncation is None:
            return None
        return self.truncate in (True, "END") or bool(self.truncation)


class EmbeddingParameters(EncoderParameters):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = None


class RerankParameters(EncoderParameters):
    REFUSED: ClassVar[Mapping[str, str]] = {"max_chunks_per_doc": "Split long documents first."}

    query: str
    documents: Any
    top_n: Integer | None = None
    return_documents: bool = False
    rank_fields: list[str] = Field(["text"], min_length=1, max_length=64, fail_fast=True)
    max_tokens_per_doc: Integer | None = Field(None, ge=1)


async def embeddings(service: Service, request: Request, body: Json) -> Response:
    asked, ignored = EmbeddingParameters.read(body)
    vectors, cuts = await pooling.embed(
        service, request, asked.model, asked.input, dimensions=asked.dimensions, truncate=asked.cut
    )
    rest = encode_json({"model": request.trace.model, "usage": _usage(request)})
    data = await asyncio.to_thread(_entries, vectors, asked.encoding_format)
    whole = b'{"object":"list","data":[%s],%s' % (data, rest[1:])
    return json_response(whole, headers=ignored_header(cuts + ignored))


async def rerank(service: Service, request: Request, body: Json) -> Response:
    asked, ignored = RerankParameters.read(body)
    documents = expect(asked.documents, list, "documents")
    limits.require_at_most(len(documents), limits.INPUTS, "entries in documents", "documents")
    texts = [_text(own, asked.rank_fields, f"documents[{n}]") for n, own in enumerate(documents)]
    cut = asked.max_tokens_per_doc or asked.cut
    ranked, cuts = await pooling.rerank(
        service, request, asked.model, asked.query, texts, top_n=asked.top_n, truncate=cut
    )
    results: list[Json] = [{"index": r.index, "relevance_score": r.score} for r in ranked]
    for result in results if asked.return_documents else ():
        own = documents[result["index"]]
        result["document"] = own if isinstance(own, dict) else {"text": own}
    usage = _usage(request)
    meta = {"tokens": {"input_tokens": usage["total_tokens"]}}
    reply = {"id": request.id, "model": request.trace.model, "results": results}
    content = await asyncio.to_thread(encode_json, {**reply, "usage": usage, "meta": meta})
    return json_response(content, headers=ignored_header(cuts + ignored))


def _entries(vectors: Vectors, encoding: str) -> bytes:
    """One at a time, because JSON's encoder would keep the event loop waiting until it is done."""

    def entry(index: int, vector: Vectors) -> bytes:
        is_packed = encoding == "base64"
        value = (
            base64.b64encode(vector.astype("<f4").tobytes()).decode()
            if is_packed
            else vector.tolist()
        )
        return encode_json({"object": "embedding", "index": index, "embedding": value})

    return b",".join([entry(*pair) for pair in enumerate(vectors)])


def _text(document: object, fields: list[str], place: str) -> str:
    if isinstance(document, str):
        return document
    if not (isinstance(document, dict) and all(type(document.get(f)) is str for f in fields)):
        raise InvalidRequestError(
            f"{place} must be a string, or an object with text in {', '.join(fields):.200}.", place
        )
    return "\n".join(f"{field}: " * bool(fields[1:]) + document[field] for field in fields)


def _usage(request: Request) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), request.trace.usage().prompt_tokens)
