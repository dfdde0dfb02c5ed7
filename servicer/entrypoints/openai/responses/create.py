"""OpenAI's /v1/responses: its requests in the terms of a chat."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field

from servicer.entrypoints.http.encoding import encode_json
from servicer.entrypoints.http.errors import PreviousResponseError
from servicer.entrypoints.http.handler import IncomingRequest, PreparedRequest
from servicer.entrypoints.http.parameters import (
    Fields,
    Integer,
    Parameters,
    ReasoningSetting,
    Verbosity,
    format_schema,
)
from servicer.entrypoints.openai.responses.compaction import (
    CompactedReply,
    CompactionReply,
    outlasting,
    summary_request,
)
from servicer.entrypoints.openai.responses.items import (
    Item,
    chat_messages,
    read_item,
)
from servicer.entrypoints.openai.responses.reply import ResponsesReply
from servicer.entrypoints.openai.responses.store import ResponseStore
from servicer.entrypoints.openai.responses.tools import Callee, chat_choice, chat_tools
from servicer.metrics.trace import TokenUsage
from servicer.processing.chat.messages import keep_latest_reasoning
from servicer.processing.chat.tools import is_hosted
from servicer.processing.fields import Json, objects, required, unsupported
from servicer.processing.ignored import Ignored
from servicer.processing.prompts import chat_prompt, count_chat_tokens
from servicer.processing.served_model import ServedModel
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError, NotFoundError
from servicer.serving.call import Call, new_request_id
from servicer.serving.service import Service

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


class ResponsesReasoning(ReasoningSetting):
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class CacheSetting(Fields):
    prewarm: Literal[False] = False


class ResponsesParameters(Parameters):
    REFUSED: ClassVar[Mapping[str, str]] = {
        "conversation": "Use previous_response_id.",
        "prompt": "Send its text in instructions.",
        "background": "Use stream for a long request.",
        "background_options": "Use stream for a long request.",
        "context_management": "Call /v1/responses/compact, or shorten the conversation.",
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
    reasoning: ResponsesReasoning = ResponsesReasoning()
    text: TextSetting = TextSetting()
    prompt_cache_options: CacheSetting = CacheSetting()
    truncation: Literal["disabled"] = "disabled"
    include: list[str] = Field(default_factory=list, fail_fast=True)
    metadata: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Translation:
    """A request in the terms of a chat."""

    asked: ResponsesParameters
    ignored: list[Ignored]
    model: ServedModel
    items: list[Item]
    compacts: bool
    reasoning: ReasoningSetting
    callees: Mapping[str, Callee]
    # The arguments that a prompt and a count of its tokens share.
    chat: Json


async def _translate(
    store: ResponseStore, service: Service, arrival: IncomingRequest, *, compacts: bool = False
) -> _Translation:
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
    if _asks_for_compaction(items):
        items, compacts = items[:-1], True

    def translate() -> tuple[list[Json], list[Json], Mapping[str, Callee]]:
        if compacts:
            return [summary_request(model, items, ignored)], [], {}
        # As at OpenAI, instructions hold for their own request only.
        system = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
        messages = chat_messages(items, ignored)
        if asked.reasoning.context == "current_turn":
            keep_latest_reasoning(messages, 1)
        return system + messages, *chat_tools(asked.tools, items, ignored)

    messages, tools, callees = await asyncio.to_thread(translate)
    if asked.reasoning.context == "all_turns":
        ignored.append(Ignored("reasoning.context", "the model's template decides"))
    efforts = [item.value for item in items if item.kind == "effort"]
    reasoning = asked.reasoning.model_copy(update={"effort": efforts[-1]} if efforts else {})
    chat = {
        "messages": messages,
        "tools": tools,
        "tool_choice": None if compacts else chat_choice(asked.tool_choice),
        "thinking": reasoning.thinking(),
        "chat_template_kwargs": asked.chat_template_kwargs,
        "cache_salt": arrival.caller.cache_salt(asked.cache_salt),
    }
    return _Translation(asked, ignored, model, items, compacts, reasoning, callees, chat)


async def count_tokens(
    store: ResponseStore, service: Service, arrival: IncomingRequest
) -> tuple[int, list[Ignored]]:
    request = await _translate(store, service, arrival)
    count, ignored = await count_chat_tokens(request.model, **request.chat)
    return count, ignored + request.ignored


async def prepare_compaction(
    store: ResponseStore, service: Service, arrival: IncomingRequest
) -> PreparedRequest:
    """/v1/responses/compact, whose output replaces the client's whole conversation."""
    request = await _translate(store, service, arrival, compacts=True)
    asked, model = request.asked, request.model
    if asked.stream:
        raise unsupported(True, "stream", "Send a compaction_trigger to /v1/responses.")
    prompt = await chat_prompt(model, **request.chat)
    reply = CompactedReply({"id": f"resp_{arrival.request_id}"}, outlasting(request.items))
    call = Call(model, [prompt], asked.options(asked.max_output_tokens))
    return PreparedRequest(call, reply, False, request.ignored)


async def prepare(
    store: ResponseStore, service: Service, arrival: IncomingRequest
) -> PreparedRequest:
    request, caller = await _translate(store, service, arrival), arrival.caller.id
    asked, ignored, model = request.asked, request.ignored, request.model
    items, compacts = request.items, request.compacts
    schema = format_schema(asked.text.format, "text.format", ignored, nested=False)
    constraint = asked.constraint(schema)
    prompt = await chat_prompt(
        model,
        **request.chat,
        constraint=None if compacts else constraint,
        parallel_tool_calls=asked.parallel_tool_calls,
        stream_calls=asked.stream,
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
        "reasoning": {"effort": request.reasoning.effort},
        **{name: getattr(asked, name) for name in _ECHOED},
    }
    reply = CompactionReply(settings) if compacts else ResponsesReply(settings, request.callees)

    def keep(usage: TokenUsage) -> None:
        body = reply.body(usage)
        output = [read_item(item, place) for item, place in objects(body["output"], "output")]
        before = outlasting(items) if compacts and output else items
        store.put(caller, response_id, encode_json(body), [*before, *output])

    call = Call(model, [prompt], asked.options(asked.max_output_tokens))
    return PreparedRequest(call, reply, asked.stream, ignored, keep if asked.store else None)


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
