"""One streamed chat request, timed by its sender, over HTTP or to the bare generator."""

import http.client
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from benchmarks.peers.prompts import Messages

HOST = "127.0.0.1"
SILENCE_LIMIT_S = 600
TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


class BenchmarkError(Exception):
    """A contender did not start, or did not do the work that it was given."""


@dataclass(frozen=True)
class Endpoint:
    port: int
    model: str
    banned_tokens: list[int]
    bare: bool = False
    # What one workload has measured for a later one.
    measured: dict[str, Any] = field(default_factory=dict)
    # What can be done to a contender that allows it.
    restart: Callable[[], None] | None = None
    drain_busy_node: Callable[[], None] | None = None


class Call:
    """Connects when it is made, so that `send` is one write and a burst really is simultaneous."""

    def __init__(
        self, endpoint: Endpoint, messages: Messages, max_tokens: int, **sampling: object
    ) -> None:
        self.messages = messages
        self.max_tokens = max_tokens
        self.sent_at = 0.0
        self.ended_at = 0.0
        self.text_times: list[float] = []
        self.text = ""
        self.usage: dict[str, Any] = {}
        self._bare = endpoint.bare
        self._payload = _encode(endpoint, messages, max_tokens, sampling)
        self._error: Exception | None = None
        self._answering = threading.Event()
        self._socket = socket.create_connection((HOST, endpoint.port), SILENCE_LIMIT_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def first_token_s(self) -> float:
        return self.text_times[0] - self.sent_at

    @property
    def is_open(self) -> bool:
        return self._reader.is_alive()

    def abandon(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()

    def send(self) -> None:
        self.sent_at = time.perf_counter()
        self._socket.sendall(self._payload)

    def wait_for_text(self) -> None:
        self._answering.wait()

    def finish(self) -> None:
        """Wait for the end, and refuse a reply that is not as long as every other contender's."""
        self._reader.join()
        if self._error:
            raise BenchmarkError(f"a request failed: {self._error}")
        produced = self.usage.get("completion_tokens")
        if produced != self.max_tokens:
            raise BenchmarkError(f"usage reports {produced} tokens, not {self.max_tokens}")
        if not self.text_times:
            raise BenchmarkError(f"a reply of {produced} tokens had no text")

    def _read(self) -> None:
        try:
            for event in self._events():
                self._record(event, time.perf_counter())
        except Exception as error:
            self._error = error
        finally:
            self._socket.close()
            self._answering.set()

    def _events(self) -> Iterator[dict[str, Any]]:
        if self._bare:
            with self._socket.makefile("rb") as lines:
                yield from map(json.loads, lines)
            return
        with http.client.HTTPResponse(self._socket) as response:
            response.begin()
            if response.status != 200:
                raise BenchmarkError(f"HTTP {response.status}: {response.read(500)!r}")
            for line in response:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    yield json.loads(line[5:])

    def _record(self, event: dict[str, Any], now: float) -> None:
        if event.get("error"):
            raise BenchmarkError(str(event["error"]))
        self.ended_at = now
        self.usage = event.get("usage") or self.usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if text := next(filter(None, map(delta.get, TEXT_FIELDS)), ""):
                self.text += text
                self.text_times.append(now)
                self._answering.set()


def _encode(
    endpoint: Endpoint, messages: Messages, max_tokens: int, sampling: dict[str, object]
) -> bytes:
    request = {
        "model": endpoint.model,
        "messages": messages,
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        # No one way to forbid an early end works everywhere, so all are sent both.
        "logit_bias": dict.fromkeys(endpoint.banned_tokens, -100),
        "ignore_eos": True,
        **sampling,
    }
    body = json.dumps(request).encode() + b"\n"
    if endpoint.bare:
        return body
    head = (
        "POST /v1/chat/completions HTTP/1.1\r\n"
        f"Host: {HOST}:{endpoint.port}\r\n"
        "Content-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body
