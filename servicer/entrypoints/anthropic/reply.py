"""Builds the response body and the stream events of Anthropic's /v1/messages."""

import base64
import json
import math
from collections.abc import Iterable

from servicer.entrypoints.http.encoding import Event
from servicer.entrypoints.http.errors import anthropic_error
from servicer.metrics.trace import TokenUsage
from servicer.processing.fields import Json
from servicer.processing.output_parsers.parts import (
    Arguments,
    CallStart,
    ParsedToolCall,
    Reasoning,
    Text,
    joined,
)
from servicer.protocol.errors import FleetError
from servicer.serving.choice import Delta, Finish

# The prefix of every thinking block's signature. Clients drop a block whose signature is empty, and
# this server never verifies one. When the client asks not to see the reasoning, the reasoning
# follows this prefix in base64, and so comes back with the next request.
SIGNATURE_PREFIX = "unsigned:"


class MessagesReply:
    """The Reply for /v1/messages: turns deltas into content blocks and their events."""

    def __init__(
        self,
        request_id: str,
        model: str,
        *,
        show_thinking: bool,
        output_limits: Iterable[int | None],
        diagnostics: Json | None = None,
    ) -> None:
        self._envelope = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "diagnostics": diagnostics,
        }
        self._show_thinking = show_thinking
        self._tokens_left = min(filter(None, output_limits), default=math.inf)
        self._blocks: list[Json] = []
        # The type of the open text or thinking block, and its text so far.
        self._open_type: str | None = None
        self._fragments: list[str] = []
        self._has_tool_call = False
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def begin(self, usage: TokenUsage) -> list[Event]:
        start = {**_usage(usage), "output_tokens": 0}
        message = {**self._envelope, "content": [], **self._stop, "usage": start}
        return [{"type": "message_start", "message": message}]

    def read(self, delta: Delta) -> list[Event]:
        events: list[Event] = []
        self._tokens_left -= len(delta.tokens)
        for part in joined(delta.parts):
            if isinstance(part, CallStart):
                block = {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
                events += [*self._close(), self._start(block)]
            elif isinstance(part, Arguments):
                events.append(self._delta({"type": "input_json_delta", "partial_json": part.text}))
            elif isinstance(part, ParsedToolCall):
                # Clients run a tool call when its block stops. As in Anthropic's own streams, the
                # block of an unfinished call never stops.
                self._blocks[-1]["input"] = json.loads(part.arguments)
                self._has_tool_call = True
                events.append(self._block_event("content_block_stop"))
            else:
                events += self._append_text(part)
        if delta.finish:
            events += self._close()
            self._set_stop_reason(delta.finish)
        return events

    def keep_alive(self) -> list[Event]:
        return [{"type": "ping"}]

    def end(self, usage: TokenUsage) -> list[Event]:
        return [
            {"type": "message_delta", "delta": self._stop, "usage": _usage(usage)},
            {"type": "message_stop"},
        ]

    def fail(self, error: FleetError) -> list[Event]:
        return [anthropic_error(error)]

    def body(self, usage: TokenUsage) -> Json:
        return {**self._envelope, "content": self._blocks, **self._stop, "usage": _usage(usage)}

    def _append_text(self, part: Text | Reasoning) -> list[Event]:
        kind = "text" if isinstance(part, Text) else "thinking"
        events: list[Event] = []
        if kind != self._open_type:
            signature = {"signature": ""} if kind == "thinking" else {}
            events += [*self._close(), self._start({"type": kind, kind: "", **signature})]
            self._open_type = kind
        self._fragments.append(part.text)
        if kind == "text" or self._show_thinking:
            events.append(self._delta({"type": f"{kind}_delta", kind: part.text}))
        return events

    def _start(self, block: Json) -> Json:
        self._blocks.append(dict(block))
        return self._block_event("content_block_start", content_block=block)

    def _delta(self, change: Json) -> Json:
        return self._block_event("content_block_delta", delta=change)

    def _close(self) -> list[Event]:
        """Finish the open text or thinking block, if there is one."""
        if self._open_type is None:
            return []
        events: list[Event] = []
        text = "".join(self._fragments)
        if self._open_type == "thinking":
            signature = SIGNATURE_PREFIX
            if not self._show_thinking:
                signature += base64.b64encode(text.encode()).decode()
                text = ""
            self._blocks[-1]["signature"] = signature
            events.append(self._delta({"type": "signature_delta", "signature": signature}))
        self._blocks[-1][self._open_type] = text
        self._open_type = None
        self._fragments = []
        return [*events, self._block_event("content_block_stop")]

    def _block_event(self, kind: str, **fields: Json) -> Json:
        return {"type": kind, "index": len(self._blocks) - 1, **fields}

    def _set_stop_reason(self, finish: Finish) -> None:
        if finish.reason == "length":
            reason = "model_context_window_exceeded" if self._tokens_left > 0 else "max_tokens"
            self._stop = {"stop_reason": reason, "stop_sequence": None}
        elif self._has_tool_call:
            self._stop = {"stop_reason": "tool_use", "stop_sequence": None}
        else:
            reason = "end_turn" if finish.stop_string is None else "stop_sequence"
            self._stop = {"stop_reason": reason, "stop_sequence": finish.stop_string}


def reasoning_in_signature(signature: str) -> str:
    """The reasoning that this server hid in a signature. Empty for any other signature."""
    if not signature.startswith(SIGNATURE_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(SIGNATURE_PREFIX)).decode()
    except ValueError:
        return ""


def _usage(usage: TokenUsage) -> Json:
    # Unlike OpenAI's prompt_tokens, Anthropic's input_tokens excludes cached tokens.
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
