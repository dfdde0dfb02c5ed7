import asyncio
import json
import os
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
import ray

import mlx_fleet
from deployments.ray.settings import REPLICA_ENVIRONMENT
from servicer.entrypoints.grpc.messages import mlx_engine_pb2 as pb
from tests.support.grpc_client import complete, engine_stub, generate_request, open_channel
from tests.support.http_server import websocket_status
from tests.support.mlx_engine_contract import ENDLESS, KEY, TINY, MlxEngineContract
from tests.support.model_cases import WEATHER_TOOL
from tests.support.waiting import wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


@pytest.fixture
def endpoint(fleet):
    return fleet


class TestThroughRay(MlxEngineContract):
    pass


def test_smollm2_wakes_from_zero_and_answers_on_every_front(fleet):
    assert not fleet.workers("smol")
    assert fleet.client.generate(QUESTION, model="smol", temperature=0).text == ANSWER

    chat = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="none").chat.completions
    ask = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 60}
    with chat.stream(**ask) as stream:
        assert stream.get_final_completion().choices[0].message.content == ANSWER

    city = {"enum": ["Paris", "Rome"]}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    schema["additionalProperties"] = False
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    reply = chat.create(**ask, response_format=shape).choices[0].message
    assert json.loads(reply.content)["city"] in city["enum"]

    tool = {"type": "function", "function": {**WEATHER_TOOL["function"], "parameters": schema}}
    forced = chat.create(**ask, tools=[tool], tool_choice="required", parallel_tool_calls=False)
    (call,) = forced.choices[0].message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments)["city"] in city["enum"]

    messages = anthropic.Anthropic(base_url=fleet.url, api_key="none").messages
    ask = {"model": "smol", "messages": QUESTION, "max_tokens": 60}
    with messages.stream(**ask, extra_body={"temperature": 0}) as stream:
        assert stream.get_final_text() == ANSWER

    with open_channel(fleet.grpc_address) as channel:
        words = {"temperature": 0, "max_tokens": 1, "metadata": [("model", "smol")]}
        over_grpc = complete(engine_stub(channel), "The capital of France is", **words)
    plain = fleet.client.generate(
        "The capital of France is", model="smol", temperature=0, max_tokens=1
    )
    assert (plain.text, plain.token_ids) == (" Paris", list(over_grpc.output_ids))


def test_what_agents_send_by_default_crosses_ray(fleet):
    assert websocket_status(fleet.url) == 426
    responses = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="none").responses
    ask = {"model": "tiny", "max_output_tokens": 8, "extra_body": {"min_tokens": 8}}
    raw = responses.with_raw_response.create(**ask, input="hello", tools=[{"type": "web_search"}])
    assert "web_search" in raw.headers["x-mlx-fleet-ignored"]
    first = raw.parse()
    second = responses.create(**ask, input="more", previous_response_id=first.id)
    assert first.usage.output_tokens == 8
    assert second.usage.input_tokens > first.usage.total_tokens
    assert responses.retrieve(first.id).output_text == first.output_text
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    tools = [{"type": "web_search"}]
    output = fleet.client.generate(QUESTION, model="tiny", choice=["yes", "no"], tools=tools)
    assert output.text in ("yes", "no") and "web_search" in str(output.ignored)


def test_the_python_client_and_the_plain_handle_agree(fleet):
    from ray import serve

    client = fleet.client
    options = {"model": "tiny", "seed": 1, "max_tokens": 20, "logprobs": 1, "ignore_eos": True}

    async def asynchronously():
        pieces = [piece async for piece in client.stream_async("hello", **options)]
        return await client.generate_async("hello", **options), pieces

    whole = client.generate("hello", **options)
    later, pieces = asyncio.run(asynchronously())
    plain = serve.get_app_handle("mlx-fleet").generate.remote({"prompt": "hello", **options})
    assert whole.text == later.text == "".join(p.text for p in pieces) == plain.result()["text"]
    assert whole.token_ids == [entry.token_id for entry in whole.logprobs]
    assert whole.usage.completion_tokens == 20
    assert client.request_stats(whole.request_id)["front"] == "python"
    assert client.status()["serving"]
    with pytest.raises(mlx_fleet.InvalidRequestError, match="nearest known key is 'top_p'"):
        client.generate("hello", topp=1)
    with pytest.raises(mlx_fleet.NotFoundError, match="tiny"):
        next(client.stream("hello", model="other"))


def test_of_200_streams_dropped_at_random_moments_none_goes_on(fleet):
    body = {"model": "tiny", "prompt": "hello", **ENDLESS}

    def drop_grpc(pause, streamed):
        call = stub.Generate(generate_request([5], stream=streamed, **ENDLESS), metadata=TINY)
        time.sleep(pause)
        call.cancel()

    def drop_http(pause, streamed):
        content = json.dumps({**body, "stream": streamed})
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        with socket.create_connection(("127.0.0.1", fleet.http_port)) as connection:
            connection.sendall(
                f"{head}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
            )
            time.sleep(pause)

    def drop_handle(pause, streamed):
        async def read():
            if not streamed:
                await fleet.client.generate_async(**body)
            async for _ in fleet.client.stream_async(**body):
                pass

        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(read(), pause))

    chance = random.Random(0)
    drops = [
        ((drop_grpc, drop_http, drop_handle)[n % 3], 10 ** chance.uniform(-3.5, -0.5), n % 4 > 0)
        for n in range(200)
    ]
    before = fleet.status()["requests_by_outcome"]
    with open_channel(fleet.grpc_address) as channel, ThreadPoolExecutor(4) as pool:
        stub = engine_stub(channel)
        list(pool.map(lambda drop: drop[0](*drop[1:]), drops))
        # A stream that leaked would run for minutes.
        wait_until(lambda: not stub.GetServerInfo(pb.GetServerInfoRequest()).active_requests, 15)
    marker = fleet.client.generate("hello", model="tiny", max_tokens=1)
    wait_until(lambda: fleet.is_idle("tiny"), 15)
    after = fleet.status()["requests_by_outcome"]
    assert marker.finish_reason
    assert after["aborted"] - before["aborted"] > 10
    assert after["finished"] - before["finished"] == 1


def test_a_forwarded_header_gains_no_trust_through_rays_proxy(fleet):
    for header in ({"x-forwarded-for": "127.0.0.1"}, {"host": "elsewhere.invalid"}):
        assert httpx.get(f"{fleet.url}/status", headers=header, trust_env=False).status_code == 401
        assert httpx.get(f"{fleet.url}/health", headers=header, trust_env=False).json() == {
            "serving": True
        }


def test_no_log_or_status_holds_a_key(fleet):
    logs = [
        path
        for path in (fleet.scratch / "ray").rglob("*")
        if path.suffix in (".log", ".err", ".out")
    ]
    texts = {path.name: path.read_text(errors="replace") for path in logs}
    assert any("'api_keys'" in text for text in texts.values())
    assert [name for name, text in texts.items() if KEY in text] == []
    assert KEY not in json.dumps(fleet.status())


def test_ray_does_not_hold_a_replicas_blas_to_one_core(fleet):
    @ray.remote(num_cpus=0, runtime_env={"env_vars": REPLICA_ENVIRONMENT})
    def threads():
        return os.environ.get("OMP_NUM_THREADS")

    assert ray.get(threads.remote(), timeout=60) == os.environ.get("OMP_NUM_THREADS")


@pytest.mark.long
def test_serves_proxy_closes_silent_and_half_sent_connections(fleet):
    connections = [socket.create_connection(("127.0.0.1", fleet.http_port), 90) for _ in range(300)]
    for connection in connections[100:]:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n")
    for connection in connections[200:]:
        connection.sendall(b"Content-Length: 99\r\n\r\n{")
    answers = []
    for connection in connections:
        with connection, connection.makefile("rb") as file:
            answers.append(file.read()[:12])
    assert answers == [b""] * 200 + [b"HTTP/1.1 408"] * 100
