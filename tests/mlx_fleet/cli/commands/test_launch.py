"""`launch`, with a stand-in for each agent that prints what it was started with."""

import dataclasses
import json
import os
import subprocess
import sys
import tomllib

import pytest

from tests.support.http_server import serving
from tests.support.scripted import ScriptedBackend
from tests.support.text_models import text_model
from tests.support.watched_fleet import WORKER

NAME = 'org/it\'s "$(a) model"'
AGENT = f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv, {{**os.environ}}]))"


@pytest.fixture(scope="module")
def api():
    model = {"model": str(text_model(context=100_000).facts.folder), "name": NAME, "aliases": "a"}
    with serving({"models": [model]}, ScriptedBackend(model=NAME)) as api:
        yield api


def claude(arguments, environment):
    variables = json.loads(arguments[2])["env"]
    assert variables["ANTHROPIC_API_KEY"] == variables["ANTHROPIC_AUTH_TOKEN"] == ""
    url, length = variables["ANTHROPIC_BASE_URL"], variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]
    return f"{url}/v1", variables["ANTHROPIC_MODEL"], int(length)


def codex(arguments, environment):
    config = tomllib.loads("\n".join(arguments[2:-1:2]))
    url = config["model_providers"][config["model_provider"]]["base_url"]
    return url, config["model"], config["model_context_window"]


def opencode(arguments, environment):
    config = json.loads(environment["OPENCODE_CONFIG_CONTENT"])
    provider, _, model = config["model"].partition("/")
    own = config["provider"][provider]
    return own["options"]["baseURL"], model, own["models"][model]["limit"]["context"]


@pytest.mark.parametrize("read", [claude, codex, opencode])
def test_an_agent_gets_the_fleet_and_the_printed_command_gives_it_the_same(
    api, home, mlx_fleet, monkeypatch, read
):
    (program := home / read.__name__).write_text(AGENT)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MLX_FLEET_API_KEY", "a-secret")
    started = []
    monkeypatch.setattr(os, "execve", lambda path, *rest: started.extend(rest))
    command = ["launch", program.name, "--url", f"{api.server.url}/v1", "--model", "a:latest"]
    assert mlx_fleet(*command, "--", "--model") == (0, "")
    arguments, environment = started
    assert read(arguments, environment) == (f"{api.server.url}/v1", NAME, 100_000)
    assert (arguments[-1], environment["MLX_FLEET_API_KEY"]) == ("--model", "a-secret")

    printed = mlx_fleet(*command, "--print", "--", "--model").output
    assert "a-secret" not in printed + str(arguments)
    script = printed.partition("For another machine")[0]
    pasted, variables = json.loads(subprocess.check_output(["sh", "-c", script]))
    assert pasted[1:] == arguments[1:] and read(pasted, variables) == read(*started)
    assert variables["MLX_FLEET_API_KEY"] == "a-secret" and list(home.iterdir()) == [program]


def test_a_context_that_memory_cuts_short_is_given_as_it_is_with_a_warning(
    api, mlx_fleet, monkeypatch
):
    load = dataclasses.replace(WORKER.load, max_sequence_tokens=40_000)
    workers = (dataclasses.replace(WORKER, model=NAME, load=load),)
    status = dataclasses.replace(api.backend.fleet_status, workers=workers)
    monkeypatch.setattr(api.backend, "fleet_status", status)
    output = mlx_fleet("launch", "claude", "--print", "--url", api.server.url).output
    assert "holds 40,000 tokens" in output and '_CONTEXT_TOKENS": "40000"' in output
    assert "Warning" not in mlx_fleet("launch", "codex", "--print", "--url", api.server.url).output


def test_a_missing_agent_or_model_is_named(api, home, mlx_fleet, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    command = ["launch", "codex", "--url", api.server.url]
    assert "npm install -g @openai/codex" in mlx_fleet(*command).output
    assert "'b' is not served" in mlx_fleet(*command, "--model", "b").output
