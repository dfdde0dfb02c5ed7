"""Encodes JSON bodies, streams of events, and the header that lists a request's ignored parts."""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import quote

from starlette.responses import Response

from servicer.processing.fields import Json
from servicer.processing.ignored import Ignored, describe_ignored

IGNORED_HEADER = "x-mlx-fleet-ignored"
HEADER_BYTES = 2048

# A string event is sent verbatim, for OpenAI's closing [DONE].
Event = Json | str

# The output is ASCII: some clients split a stream into lines at U+2028 and U+0085.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode_json(body: Json | list[float]) -> bytes:
    return _encode(body).encode()


def ignored_header(ignored: Iterable[Ignored]) -> dict[str, str]:
    """The header that lists what was ignored, or no header if nothing was.

    Users' text is percent-encoded, and the list is cut to a size that proxies accept.
    """
    entries = [quote(entry, " #$();/[]", errors="replace") for entry in describe_ignored(ignored)]
    sizes = itertools.accumulate(len(entry) + 2 for entry in entries)
    shown = [entry for entry, size in zip(entries, sizes, strict=True) if size <= HEADER_BYTES]
    if more := len(entries) - len(shown):
        shown.append(f"and {more} more")
    return {IGNORED_HEADER: ", ".join(shown).strip()} if shown else {}


def json_response(
    body: Json | bytes, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    headers = {"x-content-type-options": "nosniff", **(headers or {})}
    return Response(
        body if isinstance(body, bytes) else _encode(body), status, headers, "application/json"
    )


def _server_sent_events(events: Iterable[Event]) -> bytes:
    """Encode server-sent events.

    An event's "type" is also its SSE event name, as in the Messages and Responses APIs.
    """
    lines = []
    for event in events:
        if isinstance(event, str):
            lines.append(f"data: {event}\n\n")
        elif name := event.get("type"):
            lines.append(f"event: {name}\ndata: {_encode(event)}\n\n")
        else:
            lines.append(f"data: {_encode(event)}\n\n")
    return "".join(lines).encode()


def _json_lines(events: Iterable[Event]) -> bytes:
    return "".join(f"{_encode(event)}\n" for event in events).encode()


@dataclass(frozen=True, slots=True)
class StreamFormat:
    """How a stream's events go into a response body."""

    media_type: str
    encode: Callable[[Iterable[Event]], bytes]


SERVER_SENT_EVENTS = StreamFormat("text/event-stream; charset=utf-8", _server_sent_events)
JSON_LINES = StreamFormat("application/x-ndjson", _json_lines)
