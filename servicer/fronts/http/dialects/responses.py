"""OpenAI's /v1/responses: its requests in the terms of a chat, and its stored responses."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from servicer.fronts.http.dialects.parameters import (
    Fields,
    Integer,
    Parameters,
    ReasoningSetting,
    Verbosity,
    format_schema,
)
from servicer.fronts.http.dialects.responses_compaction import (
    CompactionReply,
    outlasting,
    summary_request,
)
from servicer.fronts.http.dialects.responses_items import Item, chat_messages, read_item
from servicer.fronts.http.dialects.responses_reply import ResponsesReply
from servicer.fronts.http.dialects.responses_store import ResponseStore, Stored
from servicer.fronts.http.dialects.responses_tools import Callee, chat_choice, chat_tools
from servicer.fronts.http.encoding import encode_json, json_response
from servicer.fronts.http.errors import PreviousResponseError
from servicer.fronts.http.exchange import Arrival, Plan
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError, NotFoundError
from servicer.requests.call import Call, new_request_id
from servicer.requests.trace import Usage
from servicer.service import Service
from servicer.text.fields import Json, objects, required, unsupported
from servicer.text.ignored import Ignored
from servicer.text.prompts import chat_prompt
from servicer.text.tools import is_hosted

_NO_LOGPROBS = "Ask /v1/chat/completions for logprobs."
_WHY_GONE = (
    "It was not stored, is another key's, or has gone through age, lack of room or a restart. "
    "Send the whole conversation in input."
)
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "temperature",
    "top_p",
    "truncation",
)


class TextSetting(Fields):
    format: Json = Field(default_factory=dict)
    verbosity: Verbosity = "medium"


class CacheSetting(Fields):
    prewarm: Literal[False] = False


class ResponsesParameters(Parameters):
    REFUSED: ClassVar[Mapping[str, str]] = {
        "conversation": "Use previous_response_id.",
        "prompt": "Send its text in instructions.",
        "background": "Use stream for a long request.",
        "context_management": "Shorten the conversation in the client.",
        "top_logprobs": _NO_LOGPROBS,
        "moderation": "",
    }

    input: Any = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Integer | None = Field(None, ge=1)
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningSetting = ReasoningSetting()
    text: TextSetting = TextSetting()
    prompt_cache_options: CacheSetting = CacheSetting()
    truncation: Literal["disabled"] = "disabled"
    include: list[str] = Field(default_factory=list, fail_fast=True)
    metadata: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)


async def prepare(store: ResponseStore, service: Service, arrival: Arrival) -> Plan:
    asked, ignored = ResponsesParameters.read(arrival.body)
    model, caller = await service.model(asked.model), arrival.caller.id
    if "message.output_text.logprobs" in asked.include:
        raise unsupported("message.output_text.logprobs", "include", _NO_LOGPROBS)
    ignored += (Ignored("include", entry) for entry in asked.include[:8])
    if asked.text.verbosity != "medium":
        ignored.append(Ignored("text.verbosity"))
    if asked.reasoning.summary:
        ignored.append(Ignored("reasoning.summary"))
    earlier = _earlier_items(store, caller, asked.previous_response_id)
    items = await asyncio.to_thread(_conversation, asked, earlier, store.item_finder(caller))
    compacts = _asks_for_compaction(items)

    def translate() -> tuple[list[Json], list[Json], Mapping[str, Callee]]:
        if compacts:
            return [summary_request(model, items, ignored)], [], {}
        # As at OpenAI, instructions hold for their own request only.
        system = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
        return system + chat_messages(items, ignored), *chat_tools(asked.tools, items, ignored)

    messages, tools, callees = await asyncio.to_thread(translate)
    constraint = asked.constraint(format_schema(asked.text.format, "text.format", nested=False))
    efforts = [item.value for item in items if item.kind == "effort"]
    reasoning = asked.reasoning.model_copy(update={"effort": efforts[-1]} if efforts else {})
    prompt = await chat_prompt(
        model,
        messages,
        constraint=None if compacts else constraint,
        tools=tools,
        tool_choice=None if compacts else chat_choice(asked.tool_choice),
        parallel_tool_calls=asked.parallel_tool_calls,
        thinking=reasoning.thinking(),
        chat_template_kwargs=asked.chat_template_kwargs,
        stream_calls=asked.stream,
        cache_salt=arrival.caller.cache_salt(asked.cache_salt),
    )
    response_id = f"resp_{arrival.request_id}"
    # A client may give the same request id again.
    if store.get(caller, response_id):
        response_id += f"_{new_request_id()}"
    settings = {
        "id": response_id,
        "model": model.name,
        "tools": [
            {"type": "function", **tool}
            for tool, _ in objects(asked.tools, "tools")
            if not is_hosted(tool.get("type"))
        ],
        "tool_choice": asked.tool_choice or "auto",
        "text": {"format": asked.text.format or {"type": "text"}},
        "reasoning": {"effort": reasoning.effort},
        **{name: getattr(asked, name) for name in _ECHOED},
    }
    reply = CompactionReply(settings) if compacts else ResponsesReply(settings, callees)

    def keep(usage: Usage) -> None:
        body = reply.body(usage)
        output = [read_item(item, place) for item, place in objects(body["output"], "output")]
        before = items[:-1] if compacts else items
        before = outlasting(before) if compacts and output else before
        store.put(caller, response_id, encode_json(body), [*before, *output])

    call = Call(model, [prompt], asked.options(asked.max_output_tokens))
    return Plan(call, reply, asked.stream, ignored, keep if asked.store else None)


def router(store: ResponseStore) -> APIRouter:
    routes = APIRouter()
    # A request's id is part of its response's, and may hold slashes.
    path = "/v1/responses/{response_id:path}"

    def find(response_id: str, request: Request) -> Stored:
        if stored := store.get(request.state.caller.id, response_id):
            return stored
        raise NotFoundError(f"Response with id {response_id!r:.300} not found.")

    @routes.get(path)
    async def retrieve(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise InvalidRequestError("A stored response cannot be streamed again.", "stream")
        return json_response(find(response_id, request).body, headers={"cache-control": "no-store"})

    @routes.delete(path)
    async def delete(response_id: str, request: Request) -> Response:
        find(response_id, request)
        store.delete(request.state.caller.id, response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    return routes


def _earlier_items(store: ResponseStore, caller: str, response_id: str | None) -> Sequence[Item]:
    if not response_id:
        return ()
    if stored := store.get(caller, response_id):
        return stored.items
    raise PreviousResponseError(
        f"Previous response with id {response_id!r:.300} not found. {_WHY_GONE}",
        "previous_response_id",
    )


def _conversation(
    asked: ResponsesParameters, earlier: Sequence[Item], find: Callable[[str], Item | None]
) -> list[Item]:
    given = asked.input
    if not (given or earlier or asked.instructions):
        raise InvalidRequestError("input is empty.", "input")
    if isinstance(given, str):
        given = [{"role": "user", "content": given}] if given else []
    if isinstance(given, list):
        limits.require_at_most(len(earlier) + len(given), limits.MESSAGES, "input items", "input")
    items, size = list(earlier), 0
    for fields, place in objects(given, "input"):
        items.append(_item(fields, place, find))
    # A few bytes can name a large item many times.
    for item in items:
        size += sum(map(len, item.texts))
        limits.require_at_most(size, limits.BODY_BYTES, "characters in the conversation", "input")
    return items


def _asks_for_compaction(items: Sequence[Item]) -> bool:
    asks = [item.kind == "compaction_trigger" for item in items]
    if any(asks[:-1]):
        raise InvalidRequestError("A compaction_trigger must be the last item.", "input")
    return any(asks)


def _item(fields: Json, place: str, find: Callable[[str], Item | None]) -> Item:
    kind = fields.get("type") or ("message" if "id" not in fields or "role" in fields else None)
    if kind in ("item_reference", None):
        if found := find(item_id := required(fields, "id", str, place)):
            return found
        raise NotFoundError(f"Item with id {item_id!r:.300} not found. {_WHY_GONE}", "input")
    item = read_item(fields, place)
    # Some clients send a thought back by its id alone.
    return (not item.content and kind == "reasoning" and find(item.id)) or item
