"""OpenAI's /v1/chat/completions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import Field

from servicer.entrypoints.http.encoding import Event
from servicer.entrypoints.http.handler import IncomingRequest, PreparedRequest
from servicer.entrypoints.http.parameters import (
    Budget,
    Effort,
    Integer,
    Parameters,
    ReasoningSetting,
    StreamOptions,
    ThinkingSetting,
    Verbosity,
    format_schema,
)
from servicer.entrypoints.openai.chunks import ChunkedReply
from servicer.entrypoints.openai.logprobs import VisibleLogprobs, chat_logprobs
from servicer.metrics.trace import TokenUsage
from servicer.processing.chat.chat_format import ThinkingOptions
from servicer.processing.fields import Json
from servicer.processing.ignored import Ignored
from servicer.processing.output_parsers.parts import (
    Arguments,
    CallStart,
    Part,
    Reasoning,
    Text,
    joined,
)
from servicer.processing.prompts import chat_prompt
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError
from servicer.serving.call import Call
from servicer.serving.choice import Delta
from servicer.serving.service import Service


class ChatParameters(Parameters):
    """The body of a request to /v1/chat/completions."""

    REFUSED: ClassVar[Mapping[str, str]] = {
        "audio": "The model writes only text.",
        "functions": "Use tools.",
        "function_call": "Use tool_choice.",
        "moderation": "",
        "echo": "Use /v1/completions.",
    }

    messages: Any
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = Field(None, ge=1)
    n: Integer = 1
    stop: Any = None
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    response_format: Json = Field(default_factory=dict)
    reasoning_effort: Effort | None = None
    # Other servers' fields for the thinking settings.
    reasoning: ReasoningSetting = ReasoningSetting()
    thinking: ThinkingSetting = ThinkingSetting()
    enable_thinking: bool | None = None
    thinking_token_budget: Budget | None = None
    verbosity: Verbosity = "medium"
    store: bool = False
    web_search_options: Json | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    modalities: list[Literal["text"]] = Field(default_factory=list, fail_fast=True)
    stream_options: StreamOptions = StreamOptions()

    def requested_thinking(self) -> ThinkingOptions:
        """Merge all the thinking fields. An on/off switch wins over an effort level."""
        reasoning = self.reasoning
        switches = (self.enable_thinking, self.thinking.on, reasoning.enabled)
        budgets = (self.thinking_token_budget, self.thinking.budget_tokens, reasoning.max_tokens)
        return ReasoningSetting(
            effort=self.reasoning_effort or reasoning.effort,
            enabled=next((on for on in switches if on is not None), None),
            max_tokens=min((budget for budget in budgets if budget is not None), default=None),
        ).thinking()


async def prepare(service: Service, incoming: IncomingRequest) -> PreparedRequest:
    params, ignored = ChatParameters.read(incoming.body)
    if params.verbosity != "medium":
        ignored.append(Ignored("verbosity"))
    if params.store:
        ignored.append(Ignored("store"))
    if params.web_search_options is not None:
        ignored.append(Ignored("web_search_options"))
    if params.reasoning.summary:
        ignored.append(Ignored("reasoning.summary"))
    model = await service.model(params.model, incoming.caller)
    if params.top_logprobs and not params.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    prompt = await chat_prompt(
        model,
        params.messages,
        stop=params.stop,
        constraint=params.constraint(
            format_schema(params.response_format, "response_format", ignored, nested=True)
        ),
        tools=params.tools,
        tool_choice=params.tool_choice,
        parallel_tool_calls=params.parallel_tool_calls,
        thinking=params.requested_thinking(),
        chat_template_kwargs=params.chat_template_kwargs,
        add_generation_prompt=params.add_generation_prompt,
        continue_final_message=params.continue_final_message,
        stream_calls=params.stream,
        cache_salt=incoming.caller.cache_salt(params.cache_salt),
    )
    options = params.options(
        params.max_tokens if params.max_completion_tokens is None else params.max_completion_tokens,
        logprobs=params.top_logprobs if params.logprobs else None,
    )
    call = Call(model, [prompt], options, params.n)
    return PreparedRequest(call, ChatReply(incoming, call, params), params.stream, ignored)


@dataclass(slots=True)
class _ChatChoice:
    """The output of one choice so far."""

    visible_logprobs: VisibleLogprobs
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    finish_reason: str | None = None
    started_calls: int = 0

    def add(self, part: Part) -> Json | None:
        """Record a part, and return its `delta` object for the stream, if it has one."""
        if isinstance(part, Text):
            self.content.append(part.text)
            return {"content": part.text}
        if isinstance(part, Reasoning):
            self.reasoning.append(part.text)
            return {"reasoning_content": part.text}
        if isinstance(part, Arguments):
            fragment = {"index": self.started_calls - 1, "function": {"arguments": part.text}}
            return {"tool_calls": [fragment]}
        arguments = "" if isinstance(part, CallStart) else part.arguments
        function = {"name": part.name, "arguments": arguments}
        call = {"id": part.id, "type": "function", "function": function}
        if isinstance(part, CallStart):
            self.started_calls += 1
            return {"tool_calls": [{"index": self.started_calls - 1, **call}]}
        self.calls.append(call)
        return None


class ChatReply(ChunkedReply):
    """The Reply for /v1/chat/completions."""

    def __init__(self, incoming: IncomingRequest, call: Call, params: ChatParameters) -> None:
        super().__init__(
            f"chatcmpl-{incoming.request_id}",
            call.model.name,
            incoming.served_tier,
            kind="chat.completion",
            chunk_kind="chat.completion.chunk",
            include_usage=params.stream_options.include_usage,
        )
        self._tokenizer = call.model.tokenizer
        # `params` itself is not kept, so that its messages can be freed.
        self._n = params.n
        self._stop = params.stop
        self._stream = params.stream
        self._wants_logprobs = params.logprobs
        self._choices: dict[int, _ChatChoice] = {}
        self._latest_index = 0

    def begin(self, usage: TokenUsage) -> list[Event]:
        return [self._delta(i, {"role": "assistant", "content": ""}) for i in range(self._n)]

    def read(self, delta: Delta) -> list[Event]:
        self._latest_index = delta.index
        if not (choice := self._choices.get(delta.index)):
            visible_logprobs = VisibleLogprobs(self._tokenizer, self._stop)
            choice = self._choices[delta.index] = _ChatChoice(visible_logprobs)
        changes = [change for part in joined(delta.parts) if (change := choice.add(part))]
        logprobs = []
        if self._wants_logprobs:
            logprobs = chat_logprobs(self._tokenizer, choice.visible_logprobs.read(delta))
        if finish := delta.finish:
            called = choice.calls and finish.reason == "stop"
            choice.finish_reason = "tool_calls" if called else finish.reason
        if not self._stream:
            choice.logprobs += logprobs
            return []

        if logprobs and not changes:
            changes = [{}]  # an empty chunk to carry the logprobs
        # One chunk for each change: clients that show reasoning read only one field of a chunk.
        chunks = [self._delta(delta.index, change) for change in changes]
        if logprobs:
            chunks[-1]["choices"][0]["logprobs"] = {"content": logprobs, "refusal": None}
        if finish:
            chunks.append(self._delta(delta.index, {}, choice.finish_reason))
        return list(chunks)

    def keep_alive(self) -> list[Event]:
        return [self._delta(self._latest_index, {})]

    def body(self, usage: TokenUsage) -> Json:
        return self._full_body(
            [self._describe(*item) for item in sorted(self._choices.items())], usage
        )

    def _delta(self, index: int, change: Json, finish: str | None = None) -> Json:
        # The field is always present: with OpenAI's SDK, reading an absent extension field raises.
        change = {"reasoning_content": None, **change}
        return self._chunk(
            {"index": index, "delta": change, "logprobs": None, "finish_reason": finish}
        )

    def _describe(self, index: int, choice: _ChatChoice) -> Json:
        message: Json = {"role": "assistant", "content": "".join(choice.content), "refusal": None}
        message["reasoning_content"] = "".join(choice.reasoning) or None
        if choice.calls:
            message.update(content=message["content"] or None, tool_calls=choice.calls)
        logprobs = {"content": choice.logprobs, "refusal": None} if self._wants_logprobs else None
        return {
            "index": index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
        }
