"""Access control and CORS over HTTP."""

import re
import socket

import pytest
from starlette.testclient import TestClient

from servicer.entrypoints.http_app import build_http_app
from tests.support.http_server import scripted_api
from tests.support.surface import routes

KEY = "secret-key"
ALLOWED_ORIGIN = "https://chat.example"


@pytest.fixture(scope="module")
def guarded():
    with scripted_api(
        api_keys=[KEY],
        cors_origins=[f"{ALLOWED_ORIGIN}/"],
        allowed_hosts=["fleet.example"],
        trusted_networks=["10.1.0.0/16"],
    ) as api:
        yield api


def caller_at(address, api):
    """A client inside this process: the address is only written into the request."""
    return TestClient(build_http_app(api.service), "http://localhost", client=(address, 1234))


def test_a_stranger_gets_nothing_but_health_and_the_page_which_holds_no_data(guarded):
    stranger = caller_at("10.2.0.1", guarded)
    paths = {re.sub(r"\{.*?\}", "tiny", route.split()[1]) for route in routes(stranger.app)}
    assert {"/v1/chat/completions", "/v2/rerank", "/v1/responses/tiny", "/metrics"} < paths
    answered = {}
    for path in paths | {"/docs", "/openapi.json", "/health/../status"}:
        for method in ("GET", "POST", "OPTIONS", "DELETE"):
            response = stranger.request(method, path, json={"prompt": "a"})
            assert "tiny" not in response.text and KEY not in response.text
            if response.status_code != 401:
                answered[method, path] = response
    assert set(answered) == {("GET", "/health"), ("GET", "/")}
    assert answered["GET", "/health"].json() == {"serving": True}
    assert not guarded.backend.requests


@pytest.mark.parametrize(
    ("address", "headers", "status"),
    [
        ("10.1.2.3", {}, 404),
        ("10.2.0.1", {"authorization": f"Bearer {KEY}"}, 404),
        ("10.2.0.1", {"x-api-key": KEY}, 404),
        ("10.2.0.1", {"authorization": "Bearer other", "x-api-key": KEY}, 404),
        ("10.2.0.1", {"authorization": "Bearer other"}, 401),
        ("10.2.0.1", {"x-forwarded-for": "127.0.0.1"}, 401),
        ("10.2.0.1", {"origin": ALLOWED_ORIGIN}, 401),
    ],
)
def test_a_trusted_network_or_a_key_lets_a_caller_in(guarded, address, headers, status):
    assert caller_at(address, guarded).get("/v1/nothing", headers=headers).status_code == status


@pytest.mark.parametrize(
    "headers",
    [
        {"x-forwarded-for": "127.0.0.1"},
        {"forwarded": "for=127.0.0.1"},
        {"x-real-ip": "127.0.0.1"},
        {"origin": "https://other.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"host": "other.example", "origin": "http://other.example"},
        {"host": "localhost.other.example"},
    ],
)
def test_a_proxy_or_a_foreign_page_cannot_use_the_trust_in_loopback(guarded, headers):
    assert guarded.http.get("/v1/models", headers=headers).status_code == 401
    assert guarded.http.get("/v1/models", headers={**headers, "x-api-key": KEY}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "localhost:8000", "origin": "http://localhost:8000"},
        {"host": "[::1]:8000"},
        {"host": socket.gethostname()},
        {"host": "Fleet.Example:8000"},
        {"origin": ALLOWED_ORIGIN, "sec-fetch-site": "cross-site"},
    ],
)
def test_loopback_is_trusted_under_its_own_names_and_from_listed_origins(guarded, headers):
    assert guarded.http.get("/v1/models", headers=headers).status_code == 200


def test_cors_is_off_unless_the_origin_is_configured(api, guarded):
    def permission(server, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        response = server.http.options("/v1/chat/completions", headers=headers)
        return response.headers.get("access-control-allow-origin")

    assert permission(guarded, ALLOWED_ORIGIN) == ALLOWED_ORIGIN
    assert permission(guarded, "https://other.example") is None
    assert permission(api, ALLOWED_ORIGIN) is None
