"""The reply and the events of OpenAI's /v1/responses."""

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
from servicer.entrypoints.openai.responses.items import CUSTOM_INPUT
from servicer.entrypoints.openai.responses.tools import Callee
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

# The kinds of content that grow.
ANSWER, THOUGHT, ARGUMENTS = "output_text", "reasoning_text", "function_call_arguments"
INPUT = "custom_tool_call_input"


class ResponsesReply:
    def __init__(self, settings: Json, callees: Mapping[str, Callee]) -> None:
        self._head = {
            "object": "response",
            "created_at": int(time.time()),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **settings,
        }
        self._callees = callees
        self._numbers = itertools.count()
        self._done: list[Json] = []
        # The item that is still growing: its kind of content, itself, and its text so far.
        self._open: str | None = None
        self._item: Json = {}
        self._pieces: list[str] = []
        # How much of a custom tool's input has been sent.
        self._sent = 0
        self._status = "in_progress"

    def begin(self, usage: TokenUsage) -> list[Event]:
        return [self._event("created", response=self._response()), *self.keep_alive()]

    def read(self, delta: Delta) -> list[Event]:
        events: list[Event] = []
        for part in joined(delta.parts):
            if isinstance(part, CallStart):
                events += [*self._close("completed"), self._start_call(part)]
            elif isinstance(part, Arguments):
                self._pieces.append(part.text)
                if self._open == INPUT:
                    events += self._more_input(_input_so_far("".join(self._pieces)))
                else:
                    events.append(self._item_event(f"{ARGUMENTS}.delta", delta=part.text))
            elif isinstance(part, ParsedToolCall):
                events += self._end_call(part)
            else:
                kind = ANSWER if isinstance(part, Text) else THOUGHT
                if kind != self._open:
                    events += self._close("completed") + self._start(kind)
                self._pieces.append(part.text)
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
            {**detail, "type": "error", "sequence_number": next(self._numbers), "error": detail},
        ]

    def body(self, usage: TokenUsage) -> Json:
        """Also of a response that was broken off, whose items its client may still refer to."""
        cut = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        body = {**self._response(), "incomplete_details": cut, "usage": counts}
        if self._status == "in_progress":
            begun = [{**self._item, **self._so_far(), "status": "incomplete"}] if self._open else []
            body.update(status="cancelled", output=self._done + begun)
        return body

    def _response(self) -> Json:
        return {**self._head, "status": self._status, "output": self._done}

    def _start_call(self, call: CallStart) -> Json:
        callee = self._callees.get(call.name) or Callee({"name": call.name})
        fields = {"call_id": call.id, **callee.names}
        if callee.is_custom:
            self._open, self._sent = INPUT, 0
            return self._add("ctc", type="custom_tool_call", input="", **fields)
        self._open = ARGUMENTS
        return self._add("fc", type="function_call", arguments="", **fields)

    def _more_input(self, text: str) -> list[Event]:
        new, self._sent = text[self._sent :], max(self._sent, len(text))
        return [self._item_event(f"{INPUT}.delta", delta=new)] if new else []

    def _end_call(self, call: ParsedToolCall) -> list[Event]:
        events: list[Event]
        if self._open == INPUT:
            whole = {"input": _whole_input(call.arguments)}
            events = [*self._more_input(whole["input"]), self._item_event(f"{INPUT}.done", **whole)]
        else:
            whole = {"arguments": call.arguments}
            events = [self._item_event(f"{ARGUMENTS}.done", name=self._item["name"], **whole)]
        self._open, self._pieces = None, []
        return [*events, self._complete("completed", **whole)]

    def _start(self, kind: str) -> list[Event]:
        self._open = kind
        if kind == ANSWER:
            added = self._add("msg", type="message", role="assistant", content=[])
        else:
            added = self._add("rs", type="reasoning", summary=[], content=[])
        return [added, self._item_event("content_part.added", content_index=0, part=self._part())]

    def _close(self, status: str) -> list[Event]:
        if self._open is None:
            return []
        events: list[Event]
        if self._open == INPUT:
            # Half an input looks like a whole one, and Codex runs any call whose item is done.
            self._done.append({**self._item, **self._so_far(), "status": "incomplete"})
            events = []
        elif self._open == ARGUMENTS:
            events = [self._complete("incomplete", **self._so_far())]
        else:
            part = self._part()
            events = [
                self._text_event("done", text=part["text"]),
                self._item_event("content_part.done", content_index=0, part=part),
                self._complete(status, content=[part]),
            ]
        self._open, self._pieces = None, []
        return events

    def _so_far(self) -> Json:
        if self._open == INPUT:
            return {"input": _input_so_far("".join(self._pieces))}
        if self._open == ARGUMENTS:
            return {"arguments": "".join(self._pieces)}
        return {"content": [self._part()]}

    def _part(self) -> Json:
        extra: Json = {"annotations": [], "logprobs": []} if self._open == ANSWER else {}
        return {"type": self._open, "text": "".join(self._pieces), **extra}

    def _add(self, prefix: str, **fields: Any) -> Json:
        self._item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        return self._event("output_item.added", output_index=len(self._done), item=self._item)

    def _complete(self, status: str, **fields: Any) -> Json:
        item = {**self._item, "status": status, **fields}
        self._done.append(item)
        return self._event("output_item.done", output_index=len(self._done) - 1, item=item)

    def _text_event(self, stage: str, **fields: Any) -> Json:
        if self._open == ANSWER:
            fields["logprobs"] = []
        return self._item_event(f"{self._open}.{stage}", content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._done), **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _input_so_far(arguments: str) -> str:
    with contextlib.suppress(ValueError):
        begun = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
        if isinstance(text := begun.get(CUSTOM_INPUT), str):
            return text
    return ""


def _whole_input(arguments: str) -> str:
    """A model may give the one text under another name. Anything else goes on as it was written."""
    given = json.loads(arguments)
    text = next(iter(given.values())) if len(given) == 1 else given.get(CUSTOM_INPUT)
    return text if isinstance(text, str) else arguments
