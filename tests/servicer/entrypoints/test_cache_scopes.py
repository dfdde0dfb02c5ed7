"""Which callers share cached prompts, on every entrypoint."""

import pytest

from servicer.config import parse_config
from servicer.entrypoints import handle
from servicer.entrypoints.grpc.messages import mlx_engine_pb2
from servicer.models import image_files
from servicer.processing.structured_output import compile_check
from servicer.protocol.status import FleetStatus
from tests.support.bodies import BODIES, HELLO
from tests.support.engines import random_prompt
from tests.support.grpc_client import engine_stub, open_channel
from tests.support.http_server import serving
from tests.support.scripted import ScriptedBackend
from tests.support.vision_models import picture, user, write_vision_model

KEYS = ["key-of-ann", "key-of-bob"]
ANN, BOB = KEYS
SECRET = random_prompt(40, seed=1)


def post(api, path, key, **body):
    headers = {"x-api-key": key} if key else {}
    return api.http.post(path, json=body, headers=headers).raise_for_status()


def cached_tokens(api, key, prompt=SECRET, **body):
    reply = post(api, "/v1/completions", key, prompt=prompt, max_tokens=1, **body)
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = write_vision_model(tmp_path_factory.mktemp("vision"), "qwen3_vl")
    config = {"models": [{"model": str(folder), "name": "tiny"}], "api_keys": KEYS}
    with serving(config, ScriptedBackend()) as api:
        api.backend.fleet_status = FleetStatus()
        api.script("{}")
        yield api


def test_a_right_guess_at_another_keys_prompt_looks_like_a_wrong_one(tiny_model):
    with serving({"models": [str(tiny_model())], "api_keys": KEYS}) as api:
        cached_tokens(api, ANN)
        cached_tokens(api, BOB, (*SECRET[:20], 1))
        guesses = [(*SECRET[:20], token, 1) for token in (SECRET[20] + 1, SECRET[20])]
        assert [cached_tokens(api, BOB, guess) for guess in guesses] == [20, 20]
        assert cached_tokens(api, ANN) == 39
        # A trusted caller may send anything as a key, and then counts as having none.
        assert [cached_tokens(api, key) for key in (None, "unused", None)] == [0, 39, 39]


def test_sharing_is_a_setting_and_a_cache_salt_narrows_any_scope(tiny_model):
    config = {"models": [str(tiny_model())], "api_keys": KEYS}
    with serving({**config, "shared_prefix_cache": True}) as api:
        assert [cached_tokens(api, key) for key in (ANN, BOB, None)] == [0, 39, 39]
        assert [cached_tokens(api, key, cache_salt="x") for key in (ANN, BOB)] == [0, 39]
        api.service.reconfigure(parse_config(config))
        asks = [(ANN, "x"), (BOB, "x"), (ANN, "y"), (ANN, ""), (ANN, "x")]
        assert [cached_tokens(api, key, cache_salt=salt) for key, salt in asks] == [0, 0, 0, 0, 39]


def test_every_entrypoint_gives_a_caller_the_same_salt(scripted):
    def salts(key, requested):
        scripted.backend.requests.clear()
        for path in BODIES.keys() - {"/api/chat"}:  # Ollama's API has no field for a salt
            reply = post(scripted, path, key, **BODIES[path], cache_salt=requested)
            assert "x-mlx-fleet-ignored" not in reply.headers
        with open_channel(scripted.server.grpc_address) as channel:
            metadata = [("x-api-key", key or "unused"), ("cache-salt", requested)]
            message = mlx_engine_pb2.GenerateRequest(text="hello")
            list(engine_stub(channel).Generate(message, metadata=metadata))
        if key is None:
            fields = {"prompt": "hello", "cache_salt": requested}
            scripted.server.run(handle.generate(scripted.service, fields))
        (salt,) = {request.cache_salt for request in scripted.backend.requests}
        return salt

    found = [salts(key, requested) for key in (None, ANN, BOB) for requested in ("", "x")]
    assert (found[0], len(set(found))) == ("", 6)


@pytest.mark.parametrize(
    ("module", "slow_step", "body"),
    [
        (image_files, "normalised", {"messages": [user(picture(71), "What is it?")]}),
        (compile_check, "_run_compiler", {"messages": HELLO, "regex": "[{}]{2,71}"}),
        (compile_check, "_run_compiler", {"messages": HELLO, "guided_json": {"title": "71"}}),
    ],
)
def test_an_image_or_a_schema_is_no_quicker_because_another_key_sent_it(
    scripted, monkeypatch, module, slow_step, body
):
    calls, run = [], getattr(module, slow_step)
    monkeypatch.setattr(module, slow_step, lambda *given: calls.append(given) or run(*given))

    def slow_steps(key):
        calls.clear()
        post(scripted, "/v1/chat/completions", key, **body)
        return len(calls)

    first, again, other = map(slow_steps, (ANN, ANN, BOB))
    assert (first > 0, again, other) == (True, 0, first)
