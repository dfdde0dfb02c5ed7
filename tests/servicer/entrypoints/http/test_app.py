"""The HTTP app's own routes: the list of models, health, unknown paths and request ids."""

import openai
import pytest
from starlette.testclient import TestClient

from servicer.entrypoints.http_app import build_http_app
from servicer.protocol.status import Health
from tests.support.text_models import CONTEXT


def test_both_sdks_list_the_models(api):
    assert [(m.id, m.max_model_len) for m in api.openai.models.list()] == [("tiny", CONTEXT)]
    assert [model.id for model in api.anthropic.models.list()] == ["tiny"]
    assert api.openai.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="Served models: tiny"):
        api.openai.models.retrieve("org/other")


def test_health_is_503_with_the_reason_while_nothing_serves(api, monkeypatch):
    assert api.http.get("/health").json() == {"serving": True, "reason": "", "failed": False}
    monkeypatch.setattr(api.backend, "model_health", Health(False, "no weights", failed=True))
    response = api.http.get("/health")
    assert response.status_code == 503
    assert response.json() == {"serving": False, "reason": "tiny: no weights", "failed": True}


def test_a_wrong_path_or_method_gets_an_error_in_the_apis_shape(api):
    missing, wrong = api.http.post("/chat/completions"), api.http.get("/v1/messages")
    assert (missing.status_code, wrong.status_code) == (404, 405)
    assert "/v1/chat/completions" in missing.json()["error"]["message"]
    assert (wrong.json()["type"], wrong.headers["allow"]) == ("error", "POST")


def test_a_response_carries_the_clients_request_id_if_it_is_a_valid_one(api):
    assert api.http.get("/x", headers={"x-request-id": "mine"}).headers["x-request-id"] == "mine"
    response = api.http.post("/v1/completions", json={}, headers={"x-request-id": "a" * 300})
    assert "request id" in response.json()["error"]["message"]
    assert len(response.headers["x-request-id"]) == 32


def test_behind_a_proxy_that_writes_x_request_id_only_anthropics_header_is_set(api):
    client = TestClient(build_http_app(api.service, request_id_header=False))
    headers = client.get("/v1/nothing", headers={"x-request-id": "mine"}).headers
    assert (headers.get("x-request-id"), headers["request-id"]) == (None, "mine")
