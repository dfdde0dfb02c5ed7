"""Model aliases and their patterns."""

import pytest

from servicer.config import ConfigError, parse_config
from tests.support.http_server import serving
from tests.support.scripted import ScriptedBackend
from tests.support.text_models import text_model

PATHS = ["completions", "chat/completions", "responses", "messages", "messages/count_tokens"]


def models(**aliases):
    folder = str(text_model().facts.folder)
    return {"models": [{"model": folder, "name": n, "aliases": a} for n, a in aliases.items()]}


def test_a_name_wins_then_an_exact_alias_then_the_most_specific_pattern():
    config = models(rest="*", large=["claude-*", "a?[1m]*"], small=["claude-*haiku*", "claude-x"])
    meanings = {
        "small": "small",
        "gpt-5": "rest",
        "org/two\nlines": "rest",
        "claude-opus-4": "large",
        "claude-haiku-4": "small",
        "claude-x": "small",
        "a?[1m]": "large",
        "ab1": "rest",
    }
    with serving(config, ScriptedBackend()) as api:
        api.script("a")
        for requested, meant in meanings.items():
            reply = api.http.post(
                "/v1/completions", json={"model": requested, "prompt": "a"}
            ).json()
            assert reply["model"] == api.backend.requests[-1].model == meant
        assert api.openai.models.retrieve("claude-x").id == "small"


@pytest.mark.parametrize("path", PATHS)
def test_an_unknown_model_is_the_first_error_and_points_to_aliases(api, path):
    body = {"model": "gpt-5", "temperature": "hot", "background": True, "container": "a"}
    response = api.http.post(f"/v1/{path}", json=body)
    assert response.status_code == 404 and "aliases" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", PATHS)
def test_every_api_takes_a_name_with_ollamas_tag(api, path):
    api.script("a")
    chat = {"input": "a", "messages": [{"role": "user", "content": "a"}]}
    body = {"prompt": "a"} if path == "completions" else chat
    response = api.http.post(f"/v1/{path}", json={"model": "tiny:latest", "max_tokens": 1, **body})
    assert response.status_code == 200


@pytest.mark.parametrize("config", [{"a": "*", "b": ["*"]}, {"a": ["b"], "b": []}])
def test_an_alias_cannot_mean_two_models(config):
    with pytest.raises(ConfigError, match="would mean both"):
        parse_config(models(**config))
