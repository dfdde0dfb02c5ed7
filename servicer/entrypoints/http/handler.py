"""The one way that every dialect's request is read, generated and answered."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from servicer.auth import Identity
from servicer.entrypoints.http.body import read_json
from servicer.entrypoints.http.encoding import Event, encode_events, ignored_header, json_response
from servicer.entrypoints.http.errors import error_response
from servicer.metrics.trace import Entrypoint, TokenUsage
from servicer.processing.fields import Json
from servicer.processing.ignored import Ignored
from servicer.protocol.errors import AbortedError, FleetError, InternalError
from servicer.serving.call import Call
from servicer.serving.choice import Delta
from servicer.serving.request import Request
from servicer.serving.service import Service

logger = logging.getLogger(__name__)

# While tokens arrive that cannot be sent yet, as inside markup.
KEEP_ALIVE_S = 1.0
# A reply with more values than this is put together off the event loop.
INLINE_WEIGHT = 4096

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Reply(Protocol):
    """One answer in one dialect. It is given every delta, whether it is streamed or not."""

    def begin(self, usage: TokenUsage) -> list[Event]: ...

    def read(self, delta: Delta) -> list[Event]: ...

    def keep_alive(self) -> list[Event]: ...

    def end(self, usage: TokenUsage) -> list[Event]: ...

    def fail(self, error: FleetError) -> list[Event]: ...

    def body(self, usage: TokenUsage) -> Json:
        """The whole answer, for a client that asked for no stream."""
        ...


@dataclass(frozen=True, slots=True)
class IncomingRequest:
    body: Json
    request_id: str
    caller: Identity


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    call: Call
    reply: Reply
    stream: bool
    # Beside what its prompts have ignored.
    ignored: Sequence[Ignored] = ()
    # Called before the client sees the end of the reply, or when a stream breaks off.
    on_end: Callable[[TokenUsage], None] | None = None

    def headers(self) -> dict[str, str]:
        of_prompts = (entry for prompt in self.call.prompts for entry in prompt.ignored)
        return ignored_header([*of_prompts, *self.ignored])


Prepare = Callable[[Service, IncomingRequest], Awaitable[PreparedRequest]]


@dataclass(frozen=True, slots=True)
class ApiHandler:
    """The ASGI app of one dialect. It has `prepare` if it generates, and otherwise `answer`."""

    service: Service
    entrypoint: Entrypoint
    prepare: Prepare | None = None
    answer: Callable[[Service, Request, Json], Awaitable[Response]] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self, scope, receive, send).run()


class _Exchange:
    def __init__(self, endpoint: ApiHandler, scope: Scope, receive: Receive, send: Send) -> None:
        self._endpoint = endpoint
        self._scope = scope
        self._receive = receive
        self._send = send
        self._streaming: Reply | None = None
        self._watcher: asyncio.Task[None] | None = None
        # A timeout that never comes by itself: it is how a disconnect cancels just this block.
        self._connection = asyncio.timeout(None)

    async def run(self) -> None:
        endpoint, state = self._endpoint, self._scope["state"]
        try:
            async with self._connection:
                with endpoint.service.open(
                    endpoint.entrypoint, state["request_id"], state["caller"]
                ) as request:
                    try:
                        await self._answer(request)
                    finally:
                        self._stop_watching()
        except FleetError as error:
            await self._refuse(error)
        except Exception as error:
            if not self._connection.expired():
                logger.exception("A request to %s failed", endpoint.entrypoint)
                await self._refuse(InternalError(f"The server failed with {type(error).__name__}."))

    async def _answer(self, request: Request) -> None:
        try:
            body = await read_json(
                HttpRequest(self._scope, self._receive), self._endpoint.service.body_bytes
            )
        except ClientDisconnect:
            self._connection.reschedule(0)
            await asyncio.Future()
            raise
        self._watcher = asyncio.create_task(self._watch())
        service = self._endpoint.service
        service.registry.require_model(body)
        if answer := self._endpoint.answer:
            await self._respond(await answer(service, request, body))
            return
        assert self._endpoint.prepare
        plan = await self._endpoint.prepare(
            service, IncomingRequest(body, request.id, request.caller)
        )
        del body
        request.start(plan.call)
        await request.accepted()
        deliver = self._stream if plan.stream else self._collect
        if not await deliver(request, plan):
            # No dialect has a finish reason for this, and the text must not pass for complete.
            await self._refuse(AbortedError("The request was aborted on the server."))

    async def _stream(self, request: Request, plan: PreparedRequest) -> bool:
        named = {**_STREAM_HEADERS, **plan.headers()}
        headers = [(name.encode(), value.encode()) for name, value in named.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._streaming = plan.reply
        try:
            is_whole = await self._relay(request, plan.reply)
        finally:
            if plan.on_end:
                plan.on_end(request.trace.usage())
        if is_whole:
            await self._write(plan.reply.end(request.trace.usage()), last=True)
        return is_whole

    async def _relay(self, request: Request, reply: Reply) -> bool:
        await self._write(reply.begin(request.trace.usage()))
        written_at = time.monotonic()
        async for delta in request:
            if delta.finish and delta.finish.reason == "abort":
                return False
            events = await _read(reply, delta)
            now = time.monotonic()
            # Each choice has its own beat, and one event does for all of them.
            lone_beat = delta.is_heartbeat and len(request.trace.choices) == 1
            if not events and (lone_beat or now - written_at >= KEEP_ALIVE_S):
                events = reply.keep_alive()
            if events:
                await self._write(events)
                written_at = now
        return True

    async def _collect(self, request: Request, plan: PreparedRequest) -> bool:
        reply, weight = plan.reply, 0
        async for delta in request:
            if delta.finish and delta.finish.reason == "abort":
                return False
            weight += delta.weight + len(delta.prompt_logprobs or ())
            await _read(reply, delta)
        usage = request.trace.usage()
        if plan.on_end:
            plan.on_end(usage)

        def build() -> Response:
            return json_response(reply.body(usage), headers=plan.headers())

        await self._respond(await asyncio.to_thread(build) if weight > INLINE_WEIGHT else build())
        return True

    async def _respond(self, response: Response) -> None:
        self._stop_watching()
        await response(self._scope, self._receive, self._send)

    async def _refuse(self, error: FleetError) -> None:
        self._stop_watching()
        if self._streaming:
            await self._write(self._streaming.fail(error), last=True)
        else:
            await error_response(error, self._scope)(self._scope, self._receive, self._send)

    async def _write(self, events: list[Event], *, last: bool = False) -> None:
        if last:
            # A server reports a finished response as a disconnect.
            self._stop_watching()
        if events:
            data = encode_events(events)
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._connection.reschedule(0)

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()


async def _read(reply: Reply, delta: Delta) -> list[Event]:
    if delta.prompt_logprobs:
        return await asyncio.to_thread(reply.read, delta)
    return reply.read(delta)
