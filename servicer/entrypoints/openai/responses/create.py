"""Translates requests to OpenAI's /v1/responses into chat prompts."""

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
    kept_by_compaction,
    summary_request,
)
from servicer.entrypoints.openai.responses.diagnostics import diagnoser
from servicer.entrypoints.openai.responses.fleet_store import FleetResponseStore
from servicer.entrypoints.openai.responses.items import (
    Item,
    chat_messages,
    read_item,
)
from servicer.entrypoints.openai.responses.reply import ResponsesReply
from servicer.entrypoints.openai.responses.tools import DeclaredTool, chat_choice, chat_tools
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
_NOT_FOUND_ADVICE = (
    "It was not stored, is another key's, or has gone through age, lack of room or a restart. "
    "Send the whole conversation in input."
)
# The request fields that a response repeats.
_ECHOED_FIELDS = (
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
    """The `text` field: the output format and the verbosity."""

    format: Json = Field(default_factory=dict)
    verbosity: Verbosity = "medium"


class ResponsesReasoning(ReasoningSetting):
    """The `reasoning` field. `context` says which turns' reasoning the model sees."""

    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class CacheSetting(Fields):
    """The `prompt_cache_options` field. Prewarming is not supported, so true fails validation."""

    prewarm: Literal[False] = False
    comparison_response_id: str = ""


class ResponsesParameters(Parameters):
    """The body of a request to /v1/responses."""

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
class _TranslatedRequest:
    """A Responses request, translated into a chat."""

    params: ResponsesParameters
    ignored: list[Ignored]
    model: ServedModel
    items: list[Item]
    is_compaction: bool
    reasoning: ReasoningSetting
    declared_tools: Mapping[str, DeclaredTool]
    # The keyword arguments that `chat_prompt` and `count_chat_tokens` share.
    chat: Json


async def _translate(
    store: FleetResponseStore,
    service: Service,
    incoming: IncomingRequest,
    *,
    is_compaction: bool = False,
) -> _TranslatedRequest:
    params, ignored = ResponsesParameters.read(incoming.body)
    model = await service.model(params.model, incoming.caller)
    caller = incoming.caller.id
    if "message.output_text.logprobs" in params.include:
        raise unsupported("message.output_text.logprobs", "include", _NO_LOGPROBS)
    ignored += (Ignored("include", entry) for entry in params.include[:8])
    if params.text.verbosity != "medium":
        ignored.append(Ignored("text.verbosity"))
    if params.reasoning.summary:
        ignored.append(Ignored("reasoning.summary"))
    earlier = await _earlier_items(store, caller, params.previous_response_id)
    referred = await store.items(caller, _referred_ids(params.input))
    items = await asyncio.to_thread(_conversation, params, earlier, referred.get)
    if _asks_for_compaction(items):
        items = items[:-1]
        is_compaction = True

    def translate() -> tuple[list[Json], list[Json], Mapping[str, DeclaredTool]]:
        if is_compaction:
            return [summary_request(model, items, ignored)], [], {}
        # As at OpenAI, instructions apply to this request only, and are not stored as an item.
        system = [{"role": "system", "content": params.instructions}] if params.instructions else []
        messages = chat_messages(items, ignored)
        if params.reasoning.context == "current_turn":
            keep_latest_reasoning(messages, 1)
        tools, declared_tools = chat_tools(params.tools, items, ignored)
        return system + messages, tools, declared_tools

    messages, tools, declared_tools = await asyncio.to_thread(translate)
    if params.reasoning.context == "all_turns":
        ignored.append(Ignored("reasoning.context", "the model's template decides"))
    efforts = [item.value for item in items if item.kind == "effort"]
    reasoning = params.reasoning.model_copy(update={"effort": efforts[-1]} if efforts else {})
    chat = {
        "messages": messages,
        "tools": tools,
        "tool_choice": None if is_compaction else chat_choice(params.tool_choice),
        "thinking": reasoning.thinking(),
        "chat_template_kwargs": params.chat_template_kwargs,
        "cache_salt": incoming.caller.cache_salt(params.cache_salt),
    }
    return _TranslatedRequest(
        params, ignored, model, items, is_compaction, reasoning, declared_tools, chat
    )


async def count_tokens(
    store: FleetResponseStore, service: Service, incoming: IncomingRequest
) -> tuple[int, list[Ignored]]:
    """The prompt's length in tokens, and what the request had that was ignored."""
    request = await _translate(store, service, incoming)
    count, ignored = await count_chat_tokens(request.model, **request.chat)
    return count, ignored + request.ignored


async def prepare_compaction(
    store: FleetResponseStore, service: Service, incoming: IncomingRequest
) -> PreparedRequest:
    """Prepare /v1/responses/compact, whose output replaces the client's whole conversation."""
    request = await _translate(store, service, incoming, is_compaction=True)
    params, model = request.params, request.model
    if params.stream:
        raise unsupported(True, "stream", "Send a compaction_trigger to /v1/responses.")
    prompt = await chat_prompt(model, **request.chat)
    reply = CompactedReply({"id": f"resp_{incoming.request_id}"}, kept_by_compaction(request.items))
    call = Call(model, [prompt], params.options(params.max_output_tokens))
    return PreparedRequest(call, reply, False, request.ignored)


async def prepare(
    store: FleetResponseStore, service: Service, incoming: IncomingRequest
) -> PreparedRequest:
    request = await _translate(store, service, incoming)
    caller = incoming.caller.id
    params, ignored, model = request.params, request.ignored, request.model
    items, is_compaction = request.items, request.is_compaction
    schema = format_schema(params.text.format, "text.format", ignored, nested=False)
    constraint = params.constraint(schema)
    prompt = await chat_prompt(
        model,
        **request.chat,
        constraint=None if is_compaction else constraint,
        parallel_tool_calls=params.parallel_tool_calls,
        stream_calls=params.stream,
    )
    response_id = f"resp_{incoming.request_id}"
    # A client may reuse a request id, which must not overwrite a stored response.
    if await store.get(caller, response_id):
        response_id += f"_{new_request_id()}"
    settings = {
        "id": response_id,
        "model": model.name,
        "tools": [
            {"type": "function", **tool}
            for tool, _ in objects(params.tools, "tools")
            if not is_hosted(tool.get("type"))
        ],
        "tool_choice": params.tool_choice or "auto",
        "text": {"format": params.text.format or {"type": "text"}},
        "reasoning": {"effort": request.reasoning.effort},
        **{name: getattr(params, name) for name in _ECHOED_FIELDS},
        **incoming.served_tier,
    }
    reply = (
        CompactionReply(settings)
        if is_compaction
        else ResponsesReply(settings, request.declared_tools)
    )

    def store_response(usage: TokenUsage) -> None:
        body = reply.body(usage)
        output = [read_item(item, path) for item, path in objects(body["output"], "output")]
        before = kept_by_compaction(items) if is_compaction and output else items
        store.put(caller, response_id, encode_json(body), [*before, *output])

    call = Call(model, [prompt], params.options(params.max_output_tokens))
    if compared := params.prompt_cache_options.comparison_response_id:
        has_summary = any(item.kind == "summary" for item in items)
        reply.diagnose = await diagnoser(
            service, incoming.caller, call, compared, has_summary=has_summary
        )
    return PreparedRequest(
        call, reply, params.stream, ignored, store_response if params.store else None
    )


async def _earlier_items(
    store: FleetResponseStore, caller: str, response_id: str | None
) -> Sequence[Item]:
    if not response_id:
        return ()
    if stored := await store.get(caller, response_id):
        return stored.items
    raise PreviousResponseError(
        f"Previous response with id {response_id!r:.300} not found. {_NOT_FOUND_ADVICE}",
        "previous_response_id",
    )


def _referred_ids(input_items: object) -> set[str]:
    """The ids of the input items that may stand for a stored item."""
    listed = input_items[: limits.MESSAGES] if isinstance(input_items, list) else ()
    return {
        item["id"]
        for item in listed
        if isinstance(item, dict) and isinstance(item.get("id"), str)
        if (item.get("type") or "item_reference") in ("item_reference", "reasoning")
    }


def _conversation(
    params: ResponsesParameters, earlier: Sequence[Item], find: Callable[[str], Item | None]
) -> list[Item]:
    """The earlier items and then the request's input items, with references resolved."""
    input_items = params.input
    if not (input_items or earlier or params.instructions):
        raise InvalidRequestError("input is empty.", "input")
    if isinstance(input_items, str):
        input_items = [{"role": "user", "content": input_items}] if input_items else []
    if isinstance(input_items, list):
        limits.require_at_most(
            len(earlier) + len(input_items), limits.MESSAGES, "input items", "input"
        )
    items = list(earlier)
    for fields, path in objects(input_items, "input"):
        items.append(_resolve_item(fields, path, find))
    # References let a small body repeat a large item many times, so the total is limited too.
    size = 0
    for item in items:
        size += sum(map(len, item.texts))
        limits.require_at_most(size, limits.BODY_BYTES, "characters in the conversation", "input")
    return items


def _asks_for_compaction(items: Sequence[Item]) -> bool:
    is_trigger = [item.kind == "compaction_trigger" for item in items]
    if any(is_trigger[:-1]):
        raise InvalidRequestError("A compaction_trigger must be the last item.", "input")
    return any(is_trigger)


def _resolve_item(fields: Json, path: str, find: Callable[[str], Item | None]) -> Item:
    """Read one input item, or look up the stored item that it refers to."""
    kind = fields.get("type")
    is_bare_id = not kind and "id" in fields and "role" not in fields
    if kind == "item_reference" or is_bare_id:
        item_id = required(fields, "id", str, path)
        if found := find(item_id):
            return found
        raise NotFoundError(
            f"Item with id {item_id!r:.300} not found. {_NOT_FOUND_ADVICE}", "input"
        )
    item = read_item(fields, path)
    # Some clients send a reasoning item back with its id but no content.
    if kind == "reasoning" and not item.content:
        return find(item.id) or item
    return item
