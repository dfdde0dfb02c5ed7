"""OpenAI's /v1/completions."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from servicer.entrypoints.http.encoding import Event
from servicer.entrypoints.http.handler import IncomingRequest, PreparedRequest
from servicer.entrypoints.http.parameters import (
    Integer,
    Parameters,
    StreamOptions,
    format_schema,
)
from servicer.entrypoints.openai.chunks import ChunkedReply
from servicer.entrypoints.openai.logprobs import CompletionLogprobs, VisibleLogprobs
from servicer.metrics.trace import TokenUsage
from servicer.processing.fields import Json
from servicer.processing.output_parsers.parts import Text
from servicer.processing.prompts import text_prompt
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError
from servicer.serving.call import Call
from servicer.serving.choice import Delta
from servicer.serving.service import Service


class CompletionParameters(Parameters):
    prompt: Any
    suffix: str = ""
    max_tokens: Integer = 16
    n: Integer = 1
    best_of: Integer | None = None
    echo: bool = False
    logprobs: Integer | None = None
    stop: Any = None
    response_format: Json = Field(default_factory=dict)
    stream_options: StreamOptions = StreamOptions()


async def prepare(service: Service, arrival: IncomingRequest) -> PreparedRequest:
    asked, ignored = CompletionParameters.read(arrival.body)
    model = await service.model(asked.model)
    tokenizer = model.tokenizer
    if asked.best_of is not None and asked.best_of > asked.n:
        raise InvalidRequestError("best_of above n is not supported.", "best_of")
    if asked.suffix and asked.echo:
        raise InvalidRequestError("echo cannot be used with suffix.", "suffix")
    several = isinstance(asked.prompt, list) and asked.prompt and type(asked.prompt[0]) is not int
    sources = asked.prompt if several else [asked.prompt]
    limits.require_at_most(len(sources), limits.SEQUENCES, "prompts", "prompt")
    constraint = asked.constraint(
        format_schema(asked.response_format, "response_format", ignored, nested=True)
    )
    prompts = []
    for source in sources:
        prompts.append(
            await text_prompt(
                model,
                source,
                suffix=asked.suffix,
                stop=asked.stop,
                constraint=constraint,
                cache_salt=arrival.caller.cache_salt(asked.cache_salt),
            )
        )
        # The request is refused for this one, so the rest need not be encoded.
        if len(prompts[-1].tokens) > model.facts.context_length:
            break

    echoes = [""] * len(sources)
    prompt_logprobs = None
    if asked.echo:
        echoes = await asyncio.to_thread(
            lambda: [
                s if isinstance(s, str) else tokenizer.decode(s) for s in sources[: len(prompts)]
            ]
        )
        # The engine takes a request for no tokens only as one to score the prompt.
        prompt_logprobs = 0 if asked.logprobs is None and asked.max_tokens == 0 else asked.logprobs
    options = asked.options(
        asked.max_tokens, logprobs=asked.logprobs, prompt_logprobs=prompt_logprobs
    )
    call = Call(model, prompts, options, asked.n)
    return PreparedRequest(
        call, CompletionReply(arrival.request_id, call, asked, echoes), asked.stream, ignored
    )


@dataclass(slots=True)
class _Choice:
    visible: VisibleLogprobs
    table: CompletionLogprobs
    text: list[str] = field(default_factory=list)
    tables: list[Json] = field(default_factory=list)
    finish_reason: str | None = None


class CompletionReply(ChunkedReply):
    def __init__(
        self, request_id: str, call: Call, asked: CompletionParameters, echoes: Sequence[str]
    ) -> None:
        super().__init__(
            f"cmpl-{request_id}",
            call.model.name,
            kind="text_completion",
            chunk_kind="text_completion",
            include_usage=asked.stream_options.include_usage,
        )
        self._call = call
        self._asked = asked
        self._echoes = echoes
        self._choices: dict[int, _Choice] = {}
        self._latest_index = 0

    def begin(self, usage: TokenUsage) -> list[Event]:
        return []

    def read(self, delta: Delta) -> list[Event]:
        self._latest_index = delta.index
        if delta.is_heartbeat:
            return []
        text = ""
        tables: list[Json] = []
        if not (choice := self._choices.get(delta.index)):
            choice, text, tables = self._open(delta)
        text += "".join(part.text for part in delta.parts if isinstance(part, Text))
        # A harness that scores a prompt drops as many entries as it asked for tokens, unseen.
        entries = delta.logprobs if self._asked.echo else choice.visible.read(delta)
        if self._asked.logprobs is not None and entries:
            tables.append(choice.table.of_output(entries))
        choice.finish_reason = delta.finish.reason if delta.finish else None
        if not self._asked.stream:
            choice.text.append(text)
            choice.tables += tables
        elif text or tables or delta.finish:
            return [self._chunk(self._describe(delta.index, text, tables, choice.finish_reason))]
        return []

    def keep_alive(self) -> list[Event]:
        return [self._chunk(self._describe(self._latest_index, "", [], None))]

    def body(self, usage: TokenUsage) -> Json:
        choices = [
            self._describe(index, "".join(choice.text), choice.tables, choice.finish_reason)
            for index, choice in sorted(self._choices.items())
        ]
        return self._whole(choices, usage)

    def _open(self, delta: Delta) -> tuple[_Choice, str, list[Json]]:
        tokenizer, source = self._call.model.tokenizer, delta.index // self._call.n
        choice = _Choice(
            VisibleLogprobs(tokenizer, self._asked.stop), CompletionLogprobs(tokenizer)
        )
        self._choices[delta.index] = choice
        echo, tables = self._echoes[source], []
        if self._asked.logprobs is not None and delta.prompt_logprobs is not None:
            first = self._call.prompts[source].tokens[0]
            tables.append(choice.table.of_prompt(first, delta.prompt_logprobs, echo))
        return choice, echo, tables

    def _describe(self, index: int, text: str, tables: list[Json], finish: str | None) -> Json:
        logprobs = None
        if self._asked.logprobs is not None:
            logprobs = {
                column: [value for table in tables for value in table[column]]
                for column in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
            }
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}
