"""The config's `callers` and a request's `service_tier`, on every entrypoint."""

import asyncio
import contextlib
import dataclasses
import json

import grpc
import openai
import pytest

from mlx_fleet.cli.config.changes import describe_changes
from servicer.config import ConfigError, parse_config
from servicer.entrypoints import handle
from servicer.entrypoints.grpc.messages import fleet_pb2, mlx_engine_pb2
from servicer.protocol.backend import EngineOutput
from servicer.protocol.errors import InvalidRequestError
from servicer.protocol.status import FleetEvent, FleetStatus, Health
from servicer.serving.admission import QueueEntry
from tests.support.bodies import BODIES, HELLO
from tests.support.grpc_client import complete, engine_stub, fails_with, open_channel, rpc_named
from tests.support.http_server import serving
from tests.support.scripted import ScriptedBackend
from tests.support.text_models import text_model
from tests.support.waiting import wait_until

CALLERS = {
    "nightly": {"priority": "background"},
    "guest": {"models": "open"},
    # It never asks for the other model, whose name its own records would then quote.
    "visitor": {"models": "open"},
    "single": {"max_requests": 1},
}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_text("".join(f"key-{name}  # {name}\n" for name in ("ann", *CALLERS)))
    model = {"model": str(text_model().facts.folder), "max_batch_size": 1, "max_queued_requests": 1}
    models = [{**model, "name": "secret", "aliases": ["private-*"]}, {**model, "name": "open"}]
    config = {"models": models, "api_keys_file": str(keys), "callers": CALLERS}
    with serving(config | {"enable_request_statistics": True}, ScriptedBackend()) as api:
        yield api


@pytest.fixture
def api(team):
    wait_until(lambda: team.service.active_requests == 0)
    vars(team.backend).update(vars(ScriptedBackend(model="secret")))
    team.script("Hi")
    return team


def key(name):
    return {"x-api-key": f"key-{name}"}


@contextlib.contextmanager
def held_open(api, name, **fields):
    """A request that has begun, and does not end until the block does."""
    api.script("Hi", asyncio.Event())
    body = {"prompt": "a", "stream": True, **fields}
    with api.http.stream("POST", "/v1/completions", json=body, headers=key(name)) as response:
        assert response.status_code == 200
        api.script("Hi")
        yield


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("name", "tier", "priority"),
    [
        ("ann", None, "interactive"),
        ("ann", "flex", "background"),
        ("nightly", None, "background"),
        ("nightly", "priority", "background"),
    ],
)
def test_a_request_has_its_keys_priority_and_can_only_lower_it(api, path, name, tier, priority):
    reply = api.http.post(path, json={**BODIES[path], "service_tier": tier}, headers=key(name))
    assert api.backend.requests[-1].priority == priority
    assert ("service_tier" in reply.headers.get("x-mlx-fleet-ignored", "")) == (tier == "priority")
    record = api.http.get(f"/v1/requests/{reply.headers['request-id']}/stats").json()
    assert record["priority"] == priority


def test_openais_replies_say_which_tier_served(api):
    chat, ask = api.openai.chat.completions.create, {"model": "open", "messages": HELLO}
    assert [chat(**ask, service_tier=t).service_tier for t in ("flex", "auto")] == [
        "flex",
        "default",
    ]
    assert {c.service_tier for c in chat(**ask, service_tier="flex", stream=True)} == {"flex"}
    nightly = api.openai.with_options(api_key="key-nightly")
    assert nightly.responses.create(model="open", input="hi").service_tier == "flex"


def test_grpc_and_the_handle_can_ask_for_flex(api):
    with open_channel(api.server.grpc_address) as channel:
        complete(engine_stub(channel), [5], metadata=[("service-tier", "flex")])
        with fails_with(grpc.StatusCode.INVALID_ARGUMENT, "flex"):
            complete(engine_stub(channel), [5], metadata=[("service-tier", "flx")])
    api.server.run(handle.generate(api.service, {"prompt": [5], "service_tier": "flex"}))
    with pytest.raises(InvalidRequestError, match="service_tier"):
        api.server.run(handle.generate(api.service, {"prompt": [5], "service_tier": "flx"}))
    assert [request.priority for request in api.backend.requests] == ["background"] * 2


def test_a_job_that_fills_its_queue_keeps_no_chat_out(api):
    with held_open(api, "nightly", n=2):
        statuses = [
            api.http.post("/v1/completions", json={"prompt": "a"}, headers=key(name)).status_code
            for name in ("nightly", "ann")
        ]
    assert statuses == [429, 200]


def test_max_requests_counts_all_models_and_all_ingresses(api, monkeypatch):
    def ask(name):
        client = api.openai.with_options(api_key=f"key-{name}")
        return client.completions.create(model="open", prompt="a").choices[0].text

    with held_open(api, "single", model="secret"):
        with pytest.raises(openai.RateLimitError, match="max_requests of 1"):
            ask("single")
        assert ask("ann") == "Hi"
        queues = api.service._queues()
    wait_until(lambda: api.service.active_requests == 0)
    assert [ask("single") for _ in range(3)] == ["Hi"] * 3
    assert queues == {"secret": [QueueEntry("", "#single", 0, 1, True)]}
    monkeypatch.setattr(api.service.peers, "links", [type("Link", (), {"queues": queues})])
    with pytest.raises(openai.RateLimitError):
        ask("single")


@pytest.mark.parametrize("model", ["secret", "secret:latest", "private-1"])
def test_to_a_key_another_model_is_like_one_that_does_not_exist(api, model):
    others = ["/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1/responses/compact"]
    others += ["/v1/embeddings", "/v1/rerank", "/api/generate", "/api/embed", "/api/embeddings"]
    for path in (*BODIES, *others, "/api/show", "/api/pull"):
        hidden, absent = (
            api.http.post(path, json={"model": name}, headers=key("guest"))
            for name in (model, "?!")
        )
        assert hidden.status_code == 404
        assert str(hidden.json()["error"]).replace(model, "?!") == str(absent.json()["error"])
    for path in (f"/v1/models/{model}", f"/agents?model={model}"):
        assert api.http.get(path, headers=key("guest")).status_code == 404
    metadata = [*key("guest").items(), ("model", model)]
    with open_channel(api.server.grpc_address) as channel:
        for name, message in {
            "GetModelInfo": mlx_engine_pb2.GetModelInfoRequest(),
            "HealthCheck": mlx_engine_pb2.HealthCheckRequest(),
            "FlushCache": fleet_pb2.FlushCacheRequest(),
            "Embed": fleet_pb2.EmbedRequest(),
        }.items():
            with fails_with(grpc.StatusCode.NOT_FOUND):
                rpc_named(channel, name)(message, metadata=metadata)
        with fails_with(grpc.StatusCode.NOT_FOUND):
            complete(engine_stub(channel), [5], metadata=metadata)
    assert api.backend.requests == []


def test_no_list_or_report_names_another_model_to_a_key(api):
    api.http.post("/v1/completions", json={"prompt": "a"}, headers=key("ann"))
    (worker,) = api.backend.fleet_status.workers
    workers = worker, dataclasses.replace(worker, model="open", worker_id="other")
    api.backend.fleet_status = FleetStatus(workers, events=(FleetEvent(0, "secret has loaded"),))
    api.backend.model_health = Health(False, "it is loading")
    for path in (
        "/v1/models",
        "/api/tags",
        "/api/ps",
        "/status",
        "/metrics",
        "/health",
        "/v1/usage",
    ):
        assert "secret" in api.http.get(path, headers=key("ann")).text, path
        assert "secret" not in api.http.get(path, headers=key("visitor")).text, path
    wrong_task = api.http.post("/v1/embeddings", json={"input": "a"}, headers=key("guest"))
    assert "The model open cannot" in wrong_task.text
    reply = api.http.post("/v1/completions", json={"prompt": "a"}, headers=key("guest"))
    assert reply.json()["model"] == "open"


def test_background_work_that_waits_is_not_listed_as_slow(api, monkeypatch):
    monkeypatch.setattr("servicer.metrics.records.SLOW_FIRST_TOKEN_S", -1)
    api.script(EngineOutput(), "Hi")
    for name in ("ann", "nightly"):
        api.http.post("/v1/completions", json={"prompt": "a"}, headers=key(name))
    wait_until(lambda: api.service.active_requests == 0)
    slow = api.http.get("/v1/requests?only=slow").json()["data"]
    assert {record["caller"] for record in slow} == {"ann"}


def test_callers_read_as_people_write_them_and_a_reload_lists_their_changes():
    models = [{"model": "a/b", "name": "coder", "aliases": ["c"]}]
    callers = {"nightly": {"priority": " Background", "models": "c"}, 2024: None}
    before, after = (parse_config({"models": models, "callers": own}) for own in (None, callers))
    assert after.callers.keys() == {"nightly", "2024"}
    assert parse_config(json.loads(after.model_dump_json())) == after
    assert describe_changes(before, after) == [
        "~ callers.nightly: priority interactive -> background, models unset -> ['coder']"
    ]


@pytest.mark.parametrize(
    ("caller", "message"),
    [
        ({"priority": "low"}, "'interactive' or 'background'"),
        (
            {"models": ["codr"]},
            "callers.x.models has 'codr', which is not served; the served models",
        ),
        ({"models": []}, "callers.x.models"),
        ({"max_requests": 0}, "callers.x.max_requests"),
        ({"max_request": 1}, "nearest known key is 'max_requests'"),
    ],
)
def test_a_wrong_caller_is_refused(caller, message):
    with pytest.raises(ConfigError, match=message):
        parse_config({"models": [{"model": "a/b", "name": "coder"}], "callers": {"x": caller}})
