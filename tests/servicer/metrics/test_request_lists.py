"""/v1/requests, with several keys and with statistics off."""

import asyncio

import grpc
import pytest

from servicer.entrypoints.grpc.messages import mlx_engine_pb2
from servicer.metrics import records
from servicer.metrics.request_lists import KEPT_IN_A_LIST, KEPT_WRONG_KEYS
from tests.support.grpc_client import fails_with, open_channel, rpc_named
from tests.support.http_server import serving
from tests.support.scripted import ScriptedBackend
from tests.support.text_models import text_model
from tests.support.waiting import wait_until


@pytest.fixture
def api(tmp_path):
    (keys := tmp_path / "keys.txt").write_text("anns-key # ann\nbos-key # bo\n")
    models = [{"model": str(text_model().facts.folder), "name": n} for n in ("org/a", "org/b")]
    with serving({"models": models, "api_keys_file": str(keys)}, ScriptedBackend()) as api:
        api.script("a")
        yield api


def ask(api, key, **fields):
    return api.http.post("/v1/completions", json={"prompt": "a", **fields}, headers=as_(key))


def as_(key):
    return {"x-api-key": key, "x-forwarded-for": "127.0.0.1"} if key else {}


def listed(api, query="", key=None):
    found = api.http.get(f"/v1/requests?{query}", headers=as_(key)).json()["data"]
    return [(record["caller"], record["model"]) for record in found]


def test_no_key_pushes_out_anothers_requests_or_reads_them(api):
    ask(api, "anns-key", model="b"), ask(api, "anns-key", model="c")
    for _ in range(KEPT_IN_A_LIST + 1):
        ask(api, "bos-key", model="c")
    ask(api, "bos-key")
    anns = [("ann", ""), ("ann", "org/b")]
    assert listed(api, key="anns-key") == listed(api, "caller=ann") == anns
    assert listed(api, "only=failed", "anns-key") == anns[:1]
    assert listed(api, "model=b") == anns[1:] and listed(api, "model=b&caller=bo") == []
    assert listed(api, "caller=bo", "anns-key") == [] and len(listed(api)) == 20


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("only=x", "only must be failed or slow"),
        ("key=ann", "'key' is not a parameter. Use only, caller, model"),
        ("caller=ann&caller=bo", "caller must have one value"),
    ],
)
def test_a_query_that_cannot_be_honoured_is_refused(api, query, cause):
    assert cause in api.http.get(f"/v1/requests?{query}").json()["error"]["message"]


def test_wrong_keys_are_listed_within_a_bound_of_their_own(api, monkeypatch):
    ask(api, "anns-key", model="c")
    for _ in range(KEPT_WRONG_KEYS + 5):
        assert ask(api, "swordfish").status_code == 401
    with monkeypatch.context() as afar, open_channel(api.server.grpc_address) as channel:
        afar.setattr(api.service.access, "_trusts", lambda address: False)
        with fails_with(grpc.StatusCode.UNAUTHENTICATED, "not valid"):
            request = mlx_engine_pb2.GetModelInfoRequest()
            rpc_named(channel, "GetModelInfo")(request, metadata=[("x-api-key", "swordfish")])
    response = api.http.get("/v1/requests?only=failed")
    *wrong, anns = response.json()["data"]
    assert (len(wrong), wrong[0]["front"], anns["caller"]) == (KEPT_WRONG_KEYS, "grpc", "ann")
    assert all("revoked. It came from 127.0.0.1" in record["cause"] for record in wrong)
    assert "swordfish" not in response.text


def test_an_answer_that_stalls_is_slow_and_can_be_opened_without_statistics(api, monkeypatch):
    def stats(response):
        return api.http.get(f"/v1/requests/{response.headers['x-request-id']}/stats")

    assert "statistics are off" in stats(ask(api, None)).text
    monkeypatch.setattr(records, "SLOW_GAP_S", 0.2)
    monkeypatch.setattr(records, "SLOW_TOKENS_PER_S", 0)
    api.script("a", go_on := asyncio.Event(), "b")
    with api.http.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True}) as stream:
        wait_until(lambda: listed(api, "only=slow"))
        api.server.loop.call_soon_threadsafe(go_on.set)
        stream.read()
    ask(api, None)
    record = stats(stream).json()
    assert record["duration_s"] > record["longest_gap_s"] > 0.2 and record["outcome"] == "finished"
