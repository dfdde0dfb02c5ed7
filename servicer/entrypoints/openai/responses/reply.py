"""Builds the response body and the stream events of OpenAI's /v1/responses."""

import contextlib
import itertools
import json
import time
import uuid
from collections.abc import Mapping
from typing import Any

import pydantic_core

from servicer.entrypoints.http.encoding import Event
from servicer.entrypoints.http.errors import openai_error
from servicer.entrypoints.openai.responses.diagnostics import Diagnose
from servicer.entrypoints.openai.responses.items import CUSTOM_INPUT
from servicer.entrypoints.openai.responses.tools import DeclaredTool
from servicer.metrics.trace import TokenUsage
from servicer.processing.fields import Json
from servicer.processing.output_parsers.parts import (
    Arguments,
    CallStart,
    ParsedToolCall,
    Text,
    joined,
)
from servicer.protocol.errors import FleetError, OverloadedError
from servicer.serving.choice import Delta

# The types of content that are streamed in deltas, as the names of their events spell them.
OUTPUT_TEXT = "output_text"
REASONING_TEXT = "reasoning_text"
ARGUMENTS = "function_call_arguments"
TOOL_INPUT = "custom_tool_call_input"


class ResponsesReply:
    """The Reply for /v1/responses: turns deltas into output items and their events."""

    def __init__(self, settings: Json, declared_tools: Mapping[str, DeclaredTool]) -> None:
        self._envelope = {
            "object": "response",
            "created_at": int(time.time()),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **settings,
        }
        # Set if the request asks for cache diagnostics.
        self.diagnose: Diagnose | None = None
        self._declared_tools = declared_tools
        self._sequence_numbers = itertools.count()
        self._done: list[Json] = []
        # The open output item: its type of content, the item, and its text so far.
        self._open_type: str | None = None
        self._item: Json = {}
        self._fragments: list[str] = []
        # The number of characters of a custom tool's input that have been sent.
        self._input_sent = 0
        self._status = "in_progress"

    def begin(self, usage: TokenUsage) -> list[Event]:
        return [self._event("created", response=self._response()), *self.keep_alive()]

    def read(self, delta: Delta) -> list[Event]:
        events: list[Event] = []
        for part in joined(delta.parts):
            if isinstance(part, CallStart):
                events += [*self._close("completed"), self._start_call(part)]
            elif isinstance(part, Arguments):
                self._fragments.append(part.text)
                if self._open_type == TOOL_INPUT:
                    events += self._more_input(_input_so_far("".join(self._fragments)))
                else:
                    events.append(self._item_event(f"{ARGUMENTS}.delta", delta=part.text))
            elif isinstance(part, ParsedToolCall):
                events += self._end_call(part)
            else:
                kind = OUTPUT_TEXT if isinstance(part, Text) else REASONING_TEXT
                if kind != self._open_type:
                    events += self._close("completed") + self._start(kind)
                self._fragments.append(part.text)
                events.append(self._text_event("delta", delta=part.text))
        if delta.finish:
            self._status = "incomplete" if delta.finish.reason == "length" else "completed"
            events += self._close(self._status)
        return events

    def keep_alive(self) -> list[Event]:
        # Codex's idle timer counts events only, not comments.
        return [self._event("in_progress", response=self._response())]

    def end(self, usage: TokenUsage) -> list[Event]:
        return [self._event(self._status, response=self.body(usage))]

    def fail(self, error: FleetError) -> list[Event]:
        detail = openai_error(error)["error"]
        code = "invalid_prompt" if detail["type"] == "invalid_request_error" else "server_error"
        fault = {
            "code": "rate_limit_exceeded" if isinstance(error, OverloadedError) else code,
            "message": error.message,
        }
        # Codex reads the first event. The SDK raises only for the second.
        return [
            self._event(
                "failed", response={**self._response(), "status": "failed", "error": fault}
            ),
            {
                **detail,
                "type": "error",
                "sequence_number": next(self._sequence_numbers),
                "error": detail,
            },
        ]

    def body(self, usage: TokenUsage) -> Json:
        """The response object.

        A response that broke off has one too, because its client may still refer to its items.
        """
        incomplete_details = (
            {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        )
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        body = {**self._response(), "incomplete_details": incomplete_details, "usage": counts}
        if self.diagnose:
            body |= self.diagnose(usage)
        if self._status == "in_progress":
            partial = (
                [{**self._item, **self._partial_content(), "status": "incomplete"}]
                if self._open_type
                else []
            )
            body.update(status="cancelled", output=self._done + partial)
        return body

    def _response(self) -> Json:
        return {**self._envelope, "status": self._status, "output": self._done}

    def _start_call(self, call: CallStart) -> Json:
        tool = self._declared_tools.get(call.name) or DeclaredTool({"name": call.name})
        fields = {"call_id": call.id, **tool.names}
        if tool.is_custom:
            self._open_type = TOOL_INPUT
            self._input_sent = 0
            return self._add("ctc", type="custom_tool_call", input="", **fields)
        self._open_type = ARGUMENTS
        return self._add("fc", type="function_call", arguments="", **fields)

    def _more_input(self, text: str) -> list[Event]:
        """The event for the part of a custom tool's input that has not been sent yet."""
        new = text[self._input_sent :]
        self._input_sent += len(new)
        return [self._item_event(f"{TOOL_INPUT}.delta", delta=new)] if new else []

    def _end_call(self, call: ParsedToolCall) -> list[Event]:
        events: list[Event]
        if self._open_type == TOOL_INPUT:
            final = {"input": _complete_input(call.arguments)}
            events = [
                *self._more_input(final["input"]),
                self._item_event(f"{TOOL_INPUT}.done", **final),
            ]
        else:
            final = {"arguments": call.arguments}
            events = [self._item_event(f"{ARGUMENTS}.done", name=self._item["name"], **final)]
        self._open_type = None
        self._fragments = []
        return [*events, self._complete("completed", **final)]

    def _start(self, kind: str) -> list[Event]:
        self._open_type = kind
        if kind == OUTPUT_TEXT:
            added = self._add("msg", type="message", role="assistant", content=[])
        else:
            added = self._add("rs", type="reasoning", summary=[], content=[])
        return [added, self._item_event("content_part.added", content_index=0, part=self._part())]

    def _close(self, status: str) -> list[Event]:
        """Finish the open item, if there is one. A tool call that is still open is incomplete."""
        if self._open_type is None:
            return []
        events: list[Event]
        if self._open_type == TOOL_INPUT:
            # No "done" event: a partial input looks like a complete one, and Codex runs any call
            # whose item is done.
            self._done.append({**self._item, **self._partial_content(), "status": "incomplete"})
            events = []
        elif self._open_type == ARGUMENTS:
            events = [self._complete("incomplete", **self._partial_content())]
        else:
            part = self._part()
            events = [
                self._text_event("done", text=part["text"]),
                self._item_event("content_part.done", content_index=0, part=part),
                self._complete(status, content=[part]),
            ]
        self._open_type = None
        self._fragments = []
        return events

    def _partial_content(self) -> Json:
        if self._open_type == TOOL_INPUT:
            return {"input": _input_so_far("".join(self._fragments))}
        if self._open_type == ARGUMENTS:
            return {"arguments": "".join(self._fragments)}
        return {"content": [self._part()]}

    def _part(self) -> Json:
        extra: Json = {"annotations": [], "logprobs": []} if self._open_type == OUTPUT_TEXT else {}
        return {"type": self._open_type, "text": "".join(self._fragments), **extra}

    def _add(self, prefix: str, **fields: Any) -> Json:
        self._item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        return self._event("output_item.added", output_index=len(self._done), item=self._item)

    def _complete(self, status: str, **fields: Any) -> Json:
        item = {**self._item, "status": status, **fields}
        self._done.append(item)
        return self._event("output_item.done", output_index=len(self._done) - 1, item=item)

    def _text_event(self, stage: str, **fields: Any) -> Json:
        if self._open_type == OUTPUT_TEXT:
            fields["logprobs"] = []
        return self._item_event(f"{self._open_type}.{stage}", content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._done), **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {
            "type": f"response.{kind}",
            "sequence_number": next(self._sequence_numbers),
            **fields,
        }


def _input_so_far(arguments: str) -> str:
    """A custom tool's input, from the partial JSON of the call's arguments."""
    with contextlib.suppress(ValueError):
        partial = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
        if isinstance(text := partial.get(CUSTOM_INPUT), str):
            return text
    return ""


def _complete_input(arguments: str) -> str:
    """A custom tool's input, from the call's complete arguments.

    A model may give the text under another parameter name. Arguments of any other shape are passed
    on as they were written.
    """
    parsed = json.loads(arguments)
    text = next(iter(parsed.values())) if len(parsed) == 1 else parsed.get(CUSTOM_INPUT)
    return text if isinstance(text, str) else arguments
