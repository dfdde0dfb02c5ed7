import pytest

from servicer.protocol.errors import InternalError, UnavailableError
from tests.support.http_server import scripted_api

SECRET = "swordfish"
CHAT = {"messages": [{"role": "user", "content": SECRET}]}


@pytest.fixture(scope="module")
def api():
    with scripted_api() as api:
        yield api


@pytest.mark.parametrize(
    ("fields", "fault", "cause"),
    [
        ({"model": "a\x1b\u202e" + "b" * 80 + SECRET}, None, r"It asked for 'a\x1b\u202ebbb"),
        ({"messages": [{"role": "user", "images": [SECRET]}]}, None, "Its image was refused. This"),
        ({"messages": [{"role": SECRET}]}, None, "Its field messages was not valid"),
        ({"logit_bias": {SECRET: 1}}, None, "Its field logit_bias was not valid"),
        ({"regex": f"{SECRET}("}, None, "Its field regex was not valid"),
        ({}, UnavailableError("No worker is left."), "No worker is left."),
        ({}, InternalError(SECRET, public="The model failed."), "The model failed."),
        ({}, KeyError(SECRET), "The server failed with KeyError."),
    ],
)
def test_a_record_says_why_and_never_quotes_the_request(api, fields, fault, cause):
    api.script(*filter(None, [fault]))
    assert not api.http.post("/v1/chat/completions", json=CHAT | fields).is_success
    failed = api.http.get("/v1/requests?only=failed")
    assert cause in failed.json()["data"][0]["cause"]
    assert SECRET not in failed.text + api.http.get("/status").text
