"""The envelope that OpenAI's two completion APIs put round their choices."""

import time

from servicer.entrypoints.http.encoding import Event
from servicer.entrypoints.http.errors import openai_error
from servicer.entrypoints.http.parameters import openai_usage
from servicer.metrics.trace import TokenUsage
from servicer.processing.fields import Json
from servicer.protocol.errors import FleetError


class ChunkedReply:
    def __init__(
        self, reply_id: str, model: str, *, kind: str, chunk_kind: str, include_usage: bool
    ) -> None:
        self._head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}
        self._chunk_head = {**self._head, "object": chunk_kind}
        self._include_usage = include_usage
        if include_usage:
            self._chunk_head["usage"] = None

    def end(self, usage: TokenUsage) -> list[Event]:
        last = {**self._chunk_head, "choices": [], "usage": openai_usage(usage)}
        return [last, "[DONE]"] if self._include_usage else ["[DONE]"]

    def fail(self, error: FleetError) -> list[Event]:
        return [openai_error(error), "[DONE]"]

    def _chunk(self, choice: Json) -> Json:
        return {**self._chunk_head, "choices": [choice]}

    def _whole(self, choices: list[Json], usage: TokenUsage) -> Json:
        return {**self._head, "choices": choices, "usage": openai_usage(usage)}
