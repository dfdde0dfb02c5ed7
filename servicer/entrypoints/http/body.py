"""Reads a request's JSON body within the limits."""

import asyncio
import json
import math
import re
from typing import Any, NoReturn

from starlette.requests import Request

from servicer.entrypoints.http.errors import BodyTimeoutError, BodyTooLargeError
from servicer.models.tokenizer import well_formed
from servicer.processing.fields import Json
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError

# A body up to this size is parsed on the event loop, which is faster than waking a thread.
INLINE_BYTES = 16 * 1024

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


async def read_json(request: Request, limit: int) -> Json:
    """Read and parse a body that must be a JSON object of at most `limit` bytes."""
    if (coding := request.headers.get("content-encoding", "identity")) != "identity":
        raise InvalidRequestError(f"Content-Encoding {coding!r:.40} is refused. Send plain JSON.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        _require_size(int(declared[:20]), limit)
    body, loop = bytearray(), asyncio.get_running_loop()
    began = loop.time()
    try:
        async with asyncio.timeout(limits.SLOW_SENDER_S) as deadline:
            async for chunk in request.stream():
                body += chunk
                _require_size(len(body), limit)
                earned = began + len(body) / limits.MIN_BODY_BYTES_PER_S
                deadline.reschedule(min(loop.time(), earned) + limits.SLOW_SENDER_S)
    except TimeoutError:
        message = f"The body stopped coming, or came too slowly, after {len(body):,} bytes."
        raise BodyTimeoutError(message, public=message) from None
    return _parse(body) if len(body) <= INLINE_BYTES else await asyncio.to_thread(_parse, body)


def _require_size(size: int, limit: int) -> None:
    if size > limit:
        raise BodyTooLargeError(f"The body has at least {size:,} bytes; the limit is {limit:,}.")


def _parse(body: bytearray) -> Json:
    # Memory and time grow with the number of values, so that number is checked before parsing.
    if len(body) > limits.JSON_VALUES:
        count = sum(body.count(mark) for mark in b",[{")
        limits.require_at_most(count, limits.JSON_VALUES, "JSON values (commas and brackets)")
    try:
        text = body.decode("utf-8-sig")
        # The C parser holds the GIL except in Python callbacks. The two lambdas change no value:
        # they exist to give the event loop a turn.
        value = json.loads(
            text,
            parse_constant=_refuse_number,
            parse_float=_finite,
            parse_int=lambda literal: int(literal),
            object_hook=lambda fields: fields,
        )
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error!s:.200}.") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    _require_shallow(value)
    if _SURROGATE_ESCAPE.search(text):
        value = json.loads(well_formed(json.dumps(value, ensure_ascii=False)))
    return dict(value)


def _refuse_number(literal: str) -> NoReturn:
    raise ValueError(f"{literal} is not a finite number")


def _finite(literal: str) -> float:
    number = float(literal)
    return number if math.isfinite(number) else _refuse_number(literal)


def _require_shallow(value: Json) -> None:
    level: list[Any] = [value]
    for _ in range(limits.JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> InvalidRequestError:
    return InvalidRequestError(
        f"The JSON nests too deeply; the limit is {limits.JSON_DEPTH} levels."
    )
