"""The shared HTTP handler: heartbeats, errors, disconnects and aborts, on every API."""

import asyncio
import json
import socket
import threading

import anthropic
import openai
import pytest

from servicer.entrypoints.http import handler
from servicer.protocol import errors
from servicer.protocol.backend import EngineOutput
from tests.support.bodies import HELLO
from tests.support.model_cases import WEATHER_TOOL
from tests.support.text_models import CONTEXT
from tests.support.trained_model import call_markup
from tests.support.waiting import wait_until

# OpenAI's SDK marks all of /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

BODIES = {
    "/v1/completions": {"prompt": "hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 99},
}
each_path = pytest.mark.parametrize("path", BODIES)


def stream_with_sdk(api, path):
    client = {
        "/v1/completions": openai.OpenAI(base_url=api.openai.base_url, api_key="a").completions,
        "/v1/chat/completions": api.openai.chat.completions,
        "/v1/responses": api.openai.responses,
        "/v1/messages": api.anthropic.messages,
    }[path]
    return list(client.create(model="tiny", stream=True, **BODIES[path]))


def send_raw(api, path, body, request_id, *, missing_bytes=0):
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", api.http.base_url.port))
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nx-request-id: {request_id}\r\n"
    connection.sendall(f"{head}content-length: {len(data) + missing_bytes}\r\n\r\n".encode() + data)
    return connection


@pytest.fixture
def closed_traces(api, monkeypatch):
    traces = []
    monkeypatch.setattr(api.service.monitor, "closed", traces.append)
    return traces


@each_path
def test_each_heartbeat_becomes_an_event_that_the_sdk_accepts(api, path):
    api.script("a")
    sent = len(api.events(path, **BODIES[path]))
    read = len(stream_with_sdk(api, path))
    api.script(EngineOutput(), "a")
    assert len(api.events(path, **BODIES[path])) == sent + 1
    # Anthropic's SDK skips a ping.
    assert len(stream_with_sdk(api, path)) == (read if path == "/v1/messages" else read + 1)


def test_the_stream_stays_alive_while_a_tool_call_is_written(api, monkeypatch):
    monkeypatch.setattr(handler, "KEEP_ALIVE_S", 0)
    api.script(call_markup("get_weather", city="Paris"))
    events = api.events("/v1/chat/completions", messages=HELLO, tools=[WEATHER_TOOL])
    assert events[1]["choices"] == [
        {"index": 0, "delta": {"reasoning_content": None}, "logprobs": None, "finish_reason": None}
    ]


@each_path
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (errors.OverloadedError("full"), 429),
        (errors.UnavailableError("no worker"), 503),
        (errors.ContextLengthError("no memory"), 400),
        (errors.InternalError("broken"), 500),
    ],
)
def test_a_fault_before_the_first_token_is_a_status_and_not_a_stream(api, path, error, status):
    api.script(error)
    response = api.http.post(path, json={**BODIES[path], "stream": True})
    assert (response.status_code, response.json()["error"]["message"]) == (status, error.message)
    assert ("retry-after" in response.headers) == (status in (429, 503))
    shape = anthropic.types.ErrorResponse if path == "/v1/messages" else openai.types.ErrorObject
    shape.model_validate(response.json() if path == "/v1/messages" else response.json()["error"])


@each_path
def test_a_fault_in_the_middle_of_a_stream_makes_the_sdk_raise(api, path, closed_traces):
    api.script("one two", errors.UnavailableError("the worker is lost"))
    with pytest.raises((openai.APIError, anthropic.APIError), match="the worker is lost"):
        stream_with_sdk(api, path)
    assert [trace.outcome for trace in closed_traces] == ["failed"]


@each_path
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_generation(api, path, stream, closed_traces):
    api.script("one", asyncio.Event())
    with send_raw(api, path, {**BODIES[path], "stream": stream}, "leaving"):
        wait_until(lambda: api.backend.generating)
    wait_until(lambda: closed_traces and not api.backend.generating)
    assert [trace.outcome for trace in closed_traces] == ["aborted"]


def test_a_disconnect_in_the_middle_of_the_body_is_an_abort(api, closed_traces):
    with send_raw(api, "/v1/completions", {}, "leaving", missing_bytes=10):
        wait_until(lambda: api.service.active_requests)
    assert [trace.outcome for trace in wait_until(lambda: closed_traces)] == ["aborted"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_finished_request_is_counted_once_as_finished(api, stream, closed_traces):
    api.script("one two")
    api.http.post("/v1/chat/completions", json={"messages": HELLO, "stream": stream})
    assert [trace.outcome for trace in wait_until(lambda: closed_traces)] == ["finished"]


def test_an_aborted_request_is_an_error_that_is_not_retried_and_its_id_is_taken_until_then(api):
    api.script("one", asyncio.Event())
    replies = []

    def post():
        headers = {"x-request-id": "twice"}
        replies.append(api.http.post("/v1/completions", json={"prompt": "a"}, headers=headers))

    first = threading.Thread(target=post)
    first.start()
    wait_until(lambda: api.backend.generating)
    post()
    asyncio.run_coroutine_threadsafe(api.service.abort("twice"), api.server.loop)
    first.join()
    assert [reply.status_code for reply in replies] == [409, 503]
    assert {reply.headers["x-should-retry"] for reply in replies} == {"false"}


@each_path
def test_the_id_of_a_reply_finds_its_statistics(api, path):
    api.script("one")
    response = api.http.post(path, json=BODIES[path])
    assert response.json()["id"].endswith(response.headers["x-request-id"])
    wait_until(lambda: api.http.get(f"/v1/requests/{response.json()['id']}/stats").is_success)


@each_path
def test_an_unknown_model_is_a_404_that_lists_the_served_ones(api, path):
    response = api.http.post(path, json={**BODIES[path], "model": "gpt-4"})
    assert response.status_code == 404
    assert "Served models: tiny" in response.json()["error"]["message"]


def test_an_over_long_prompt_is_refused_with_both_numbers(api):
    with pytest.raises(openai.BadRequestError, match=f"5000 tokens.* {CONTEXT} tokens") as refusal:
        api.openai.completions.create(model="tiny", prompt=[5] * 5000)
    assert refusal.value.code == "context_length_exceeded"
