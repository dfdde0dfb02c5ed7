"""The replies of Ollama's /api/chat and /api/generate."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime

from servicer.entrypoints.http.encoding import Event
from servicer.entrypoints.http.errors import ollama_error
from servicer.entrypoints.ollama.parameters import OllamaChatParameters, OllamaParameters
from servicer.entrypoints.openai.logprobs import VisibleLogprobs, chat_logprobs
from servicer.metrics.trace import TokenUsage, Trace
from servicer.processing.fields import Json
from servicer.processing.output_parsers.parts import ParsedToolCall, Part, Reasoning, Text
from servicer.processing.served_model import ServedModel
from servicer.protocol.errors import FleetError
from servicer.serving.choice import Delta


class OllamaReply:
    """The Reply for both APIs. A stream's lines and the whole body have one form."""

    def __init__(
        self,
        model: ServedModel,
        params: OllamaParameters,
        trace: Trace,
        context: Sequence[int] = (),
    ) -> None:
        """With the prompt's tokens in `context`, the reply returns them and its own."""
        self._name, self._tokenizer, self._trace = (
            params.model or model.name,
            model.tokenizer,
            trace,
        )
        self._is_chat, self._stream = isinstance(params, OllamaChatParameters), params.stream
        self._visible_logprobs = VisibleLogprobs(model.tokenizer, params.options.stop)
        self._context = list(context)
        # What has not been sent yet.
        self._parts: list[Part] = []
        self._logprobs: list[Json] = []
        self._sent_calls = 0
        self._done_reason = ""

    def begin(self, usage: TokenUsage) -> list[Event]:
        return []

    def read(self, delta: Delta) -> list[Event]:
        self._parts += (p for p in delta.parts if isinstance(p, Text | Reasoning | ParsedToolCall))
        self._logprobs += chat_logprobs(self._tokenizer, self._visible_logprobs.read(delta))
        if self._context:
            self._context += delta.tokens
        if delta.finish:
            self._done_reason = delta.finish.reason
        return [self._take()] if self._stream and (self._parts or self._logprobs) else []

    def keep_alive(self) -> list[Event]:
        return [self._take()]

    def end(self, usage: TokenUsage) -> list[Event]:
        return [self.body(usage)]

    def fail(self, error: FleetError) -> list[Event]:
        return [ollama_error(error)]

    def body(self, usage: TokenUsage) -> Json:
        return {
            **self._take(),
            "done": True,
            "done_reason": self._done_reason,
            **_non_empty(context=self._context),
            **metrics(self._trace),
        }

    def _take(self) -> Json:
        """The line with all that has not been sent."""
        line = output_line(self._name, self._is_chat, self._parts, self._sent_calls)
        line |= _non_empty(logprobs=self._logprobs)
        self._sent_calls += sum(isinstance(part, ParsedToolCall) for part in self._parts)
        self._parts, self._logprobs = [], []
        return line


def output_line(name: str, is_chat: bool, parts: Sequence[Part] = (), first_call: int = 0) -> Json:
    text = "".join(part.text for part in parts if isinstance(part, Text))
    thinking = "".join(part.text for part in parts if isinstance(part, Reasoning))
    calls = [part for part in parts if isinstance(part, ParsedToolCall)]
    others = _non_empty(
        thinking=thinking,
        tool_calls=[_tool_call(call, index) for index, call in enumerate(calls, first_call)],
    )
    output: Json = {"response": text, **others}
    if is_chat:
        output = {"message": {"role": "assistant", "content": text, **others}}
    return {"model": name, "created_at": timestamp(), **output, "done": False}


def metrics(trace: Trace) -> Json:
    """A request's counts, and its durations in nanoseconds. The load is its wait for a worker."""
    usage, now = trace.usage(), trace.now()
    waited_s = min((choice.queued_s or 0 for choice in trace.choices), default=0)
    first_token_at = min((choice.first_token_at or now for choice in trace.choices), default=now)
    seconds = {
        "total_duration": now - trace.received_at,
        "load_duration": waited_s,
        "prompt_eval_duration": first_token_at - trace.received_at - waited_s,
        "eval_duration": now - first_token_at,
    }
    # Clients divide by these.
    durations = {name: max(1, round(value * 1e9)) for name, value in seconds.items()}
    counts = {"prompt_eval_count": usage.prompt_tokens, "eval_count": usage.completion_tokens}
    return durations | counts


def timestamp(seconds: float | None = None) -> str:
    """A time, or now, in the form that Go's and Python's clients both read."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def _tool_call(call: ParsedToolCall, index: int) -> Json:
    function = {"index": index, "name": call.name, "arguments": json.loads(call.arguments)}
    return {"id": call.id, "function": function}


def _non_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
