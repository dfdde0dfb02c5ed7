"""The front behind the Serve handle. Requests and replies are plain dictionaries."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from servicer.config import describe, unknown_key
from servicer.entrypoints import pooling
from servicer.processing.ignored import describe_ignored
from servicer.processing.output_parsers.parts import ParsedToolCall, Reasoning, Text
from servicer.processing.prompts import Prompt, chat_prompt, text_prompt
from servicer.processing.served_model import ServedModel
from servicer.processing.structured_output.constraints import Regex, Schema, sole
from servicer.protocol.errors import InvalidRequestError
from servicer.protocol.sampling import SamplingFields
from servicer.serving.call import Call, Options
from servicer.serving.choice import Delta
from servicer.serving.request import Request
from servicer.serving.service import Service

Reply = dict[str, Any]
Asked = TypeVar("Asked", bound=BaseModel)
OnOpen = Callable[[Request], None]

JOINED_FIELDS = ("text", "reasoning", "tool_calls", "token_ids", "logprobs")
USAGE_FIELDS = ("prompt_tokens", "completion_tokens", "cached_tokens")
CHAT_FIELDS = ("tools", "tool_choice", "chat_template_kwargs")


class HandleRequest(SamplingFields):
    """docs/python.md describes these."""

    prompt: str | list[int] | None = None
    messages: list[Any] | None = None
    model: str | None = None
    request_id: str | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None


class EncoderRequest(BaseModel):
    model: str | None = None
    request_id: str | None = None
    truncate: bool | None = None


class EmbedRequest(EncoderRequest):
    inputs: Any
    dimensions: int | None = None


class RerankRequest(EncoderRequest):
    query: str
    documents: list[str] = Field(fail_fast=True)
    top_n: int | None = None


async def stream(
    service: Service, fields: Mapping[str, Any], on_open: OnOpen | None = None
) -> AsyncGenerator[Reply, None]:
    """Yield each new piece of the output. The last has a finish reason and the usage."""
    with _opened(service, fields, on_open) as request:
        asked = _parse(HandleRequest, fields)
        model = await service.model(asked.model)
        names = {field.name for field in dataclasses.fields(Options)}
        options = Options(asked.given(), **asked.model_dump(include=names, exclude_none=True))
        prompt = await _prompt(asked, model, request.caller.cache_salt(options.cache_salt))
        request.start(Call(model, [prompt], options))
        ignored = describe_ignored(prompt.ignored)
        async for delta in request:
            if not delta.is_heartbeat:
                yield {**_reply(request, delta), "ignored": ignored}


async def generate(
    service: Service, fields: Mapping[str, Any], on_open: OnOpen | None = None
) -> Reply:
    async with contextlib.aclosing(stream(service, fields, on_open)) as replies:
        pieces = [reply async for reply in replies]
    whole = dict(pieces[-1])
    for name in JOINED_FIELDS:
        items = [item for piece in pieces for item in piece[name]]
        whole[name] = "".join(items) if isinstance(whole[name], str) else items
    return whole


async def embed(
    service: Service, fields: Mapping[str, Any], on_open: OnOpen | None = None
) -> Reply:
    with _opened(service, fields, on_open) as request:
        asked = _parse(EmbedRequest, fields)
        vectors, ignored = await pooling.embed(
            service,
            request,
            asked.model,
            asked.inputs,
            dimensions=asked.dimensions,
            truncate=asked.truncate,
        )
        return {**pooling.summary(request, ignored), "vectors": vectors}


async def rerank(
    service: Service, fields: Mapping[str, Any], on_open: OnOpen | None = None
) -> Reply:
    with _opened(service, fields, on_open) as request:
        asked = _parse(RerankRequest, fields)
        ranked, ignored = await pooling.rerank(
            service,
            request,
            asked.model,
            asked.query,
            asked.documents,
            top_n=asked.top_n,
            truncate=asked.truncate,
        )
        return {
            **pooling.summary(request, ignored),
            "results": [{"index": own.index, "score": own.score} for own in ranked],
        }


@contextlib.contextmanager
def _opened(
    service: Service, fields: Mapping[str, Any], on_open: OnOpen | None
) -> Iterator[Request]:
    request_id = fields.get("request_id") if isinstance(fields, Mapping) else None
    with service.open("python", request_id if isinstance(request_id, str) else None) as request:
        if on_open:
            on_open(request)
        service.registry.require_model(fields)
        yield request


def _parse(kind: type[Asked], fields: Mapping[str, Any]) -> Asked:
    for key in fields if isinstance(fields, Mapping) else ():
        if key not in kind.model_fields:
            raise InvalidRequestError(unknown_key(str(key)[:100], kind.model_fields))
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InvalidRequestError(describe(error)[:1000]) from None


async def _prompt(asked: HandleRequest, model: ServedModel, cache_salt: str) -> Prompt:
    stop = [asked.stop] if isinstance(asked.stop, str) else asked.stop or []
    chat = {name: value for name in CHAT_FIELDS if (value := getattr(asked, name)) is not None}
    constraint = sole(
        [
            None if asked.json_schema is None else Schema(asked.json_schema),
            None if asked.regex is None else Regex(asked.regex),
            None if asked.choice is None else Regex.of_choices(asked.choice, "choice"),
        ]
    )
    if asked.messages is not None and asked.prompt is None:
        return await chat_prompt(
            model, asked.messages, stop=stop, constraint=constraint, cache_salt=cache_salt, **chat
        )
    if asked.prompt is None or asked.messages is not None:
        raise InvalidRequestError("Give either prompt or messages.", "prompt")
    for name in chat:
        raise InvalidRequestError(f"{name} needs messages, not a plain prompt.", name)
    return await text_prompt(
        model, asked.prompt, stop=stop, constraint=constraint, cache_salt=cache_salt
    )


def _reply(request: Request, delta: Delta) -> Reply:
    parts = delta.parts
    usage = request.trace.usage() if delta.finish else None
    return {
        "request_id": request.id,
        "model": request.trace.model,
        "text": "".join(part.text for part in parts if isinstance(part, Text)),
        "reasoning": "".join(part.text for part in parts if isinstance(part, Reasoning)),
        "tool_calls": [
            {"id": part.id, "name": part.name, "arguments": part.arguments}
            for part in parts
            if isinstance(part, ParsedToolCall)
        ],
        "token_ids": list(delta.tokens),
        "logprobs": [
            {"token_id": entry.token, "logprob": entry.logprob, "top": dict(entry.top)}
            for entry in delta.logprobs
        ],
        "finish_reason": delta.finish.reason if delta.finish else None,
        "usage": {name: getattr(usage, name) for name in USAGE_FIELDS} if usage else None,
    }
