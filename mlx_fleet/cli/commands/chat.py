"""`mlx-fleet chat`."""

import contextlib
import importlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import httpx
import typer

from mlx_fleet.cli.terminal.display import duration, plural, printable
from mlx_fleet.cli.terminal.http_client import (
    DEFAULT_URL,
    TIMEOUT_S,
    EndpointError,
    Url,
    call,
    check_served,
    complain,
    connected,
    fetch_report,
)

Json = dict[str, Any]

HINT = "/clear starts again, Ctrl-C stops a reply, Ctrl-D leaves."


def chat(
    message: Annotated[
        str | None,
        typer.Argument(help="Print the reply to this and exit. Without it, a pipe is read."),
    ] = None,
    url: Url = DEFAULT_URL,
    model: Annotated[str | None, typer.Option(help="Default: the first one served.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply.")] = None,
) -> None:
    """Talk to a model that the fleet serves."""
    opening = [{"role": "system", "content": system}] if system else []
    with connected(url) as client:
        listed = sorted(
            fetch_report(client)["models"], key=lambda m: m.get("task") in ("embed", "rerank")
        )
        served = [entry["name"] for entry in listed]
        if model:
            check_served(model, served)
        options = {
            "model": model or served[0],
            "temperature": temperature,
            "max_tokens": max_tokens,
        }
        settings = {name: value for name, value in options.items() if value is not None}
        if message is None and sys.stdin.isatty():
            _converse(client, settings, opening)
            return
        if message is None or message == "-":
            message = sys.stdin.buffer.read().decode(errors="replace")
        if not message.strip():
            raise EndpointError("The message is empty.")
        _reply(client, settings, [*opening, {"role": "user", "content": message}], [])


def _converse(client: httpx.Client, settings: Json, opening: list[Json]) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives input() line editing and history
    _aside(f"{settings['model']}\n{HINT}")
    messages = list(opening)
    for line in _typed_lines():
        if line == "/clear":
            messages = list(opening)
            _aside("The conversation is forgotten.")
            continue
        question = {"role": "user", "content": line}
        pieces: list[str] = []
        try:
            _aside(_reply(client, settings, [*messages, question], pieces))
        except KeyboardInterrupt:
            _aside("Stopped.")
        except EndpointError as error:
            complain(error)
        if pieces:
            messages += [question, {"role": "assistant", "content": "".join(pieces)}]


def _typed_lines() -> Iterator[str]:
    while True:
        typer.echo()
        try:
            line = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            typer.echo()
            return
        if line in ("/exit", "/quit"):
            return
        if line:
            yield line


def _reply(client: httpx.Client, settings: Json, messages: list[Json], pieces: list[str]) -> str:
    """Print a reply as it comes, keep its text in `pieces`, and return a line of figures."""
    body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    began, first_token_s, tokens, thinking = time.monotonic(), None, 0, False
    try:
        for chunk in _chunks(client, settings | body):
            delta = chunk["choices"][0]["delta"] if chunk["choices"] else {}
            reasoning = delta.get("reasoning_content")
            content = delta.get("content")
            if (reasoning or content) and first_token_s is None:
                first_token_s = time.monotonic() - began
            # Reasoning goes to standard error, so that a pipe gets only the answer.
            if reasoning:
                thinking = True
                typer.secho(printable(reasoning), dim=True, nl=False, err=True)
            if content:
                if thinking:
                    thinking = False
                    typer.echo(err=True)
                pieces.append(content)
                typer.echo(printable(content), nl=False)
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    finally:
        if first_token_s is not None:
            typer.echo(err=thinking)
    elapsed = duration(time.monotonic() - began)
    return f"{plural(tokens, 'token')} in {elapsed}, the first in {duration(first_token_s)}"


def _chunks(client: httpx.Client, body: Json) -> Iterator[Json]:
    with call(
        client,
        "POST",
        "v1/chat/completions",
        content=json.dumps(body),
        headers={"content-type": "application/json"},
        # A model may have to be loaded before the first byte comes.
        timeout=httpx.Timeout(TIMEOUT_S, read=None),
    ) as response:
        # httpx's iter_lines also splits at U+2028 and its like, which a reply may hold.
        rest = b""
        for data in response.iter_bytes():
            *lines, rest = (rest + data).split(b"\n")
            for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                if payload == b"[DONE]":
                    return
                chunk = json.loads(payload)
                if "error" in chunk:
                    raise EndpointError(chunk["error"]["message"])
                yield chunk
    raise EndpointError("The reply was cut off.")


def _aside(text: str) -> None:
    typer.secho(printable(text), dim=True, err=True)
