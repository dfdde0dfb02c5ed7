"""Ollama's lists of models, its embeddings and its `format`, on the real engine."""

import json
from datetime import UTC, datetime

import numpy as np
import ollama
import pytest
from mlx.utils import tree_flatten

from servicer.entrypoints.http.encoding import IGNORED_HEADER
from servicer.models.summary import summarise
from tests.support.encoders import mlx_vlms_vector, write_encoder
from tests.support.http_server import serving
from tests.support.tiny_models import make_model, write_tiny_model

LONG = "The capital of France is Paris. " * 40


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), modules=["Pooling"])


@pytest.fixture(scope="module")
def api(tiny_model, encoder, tmp_path_factory):
    reranker = write_encoder(tmp_path_factory.mktemp("reranker"), reranks=True)
    models = [
        {"model": str(tiny_model()), "name": "org/tiny", "max_context_length": 500},
        {"model": str(encoder), "name": "embed:v1", "min_replicas": 0},
        {"model": str(reranker), "name": "reranker"},
    ]
    models[0]["preferred_sampling_params"] = {"repetition_penalty": 1.1}
    with serving({"models": models}) as api:
        yield api


def test_the_lists_have_what_strict_clients_need(api, tiny_model):
    assert api.http.head("/").status_code == 200
    version = api.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)
    for name in ("org/tiny", "embed:v1"):
        api.ollama.show(name)
    tiny, embed = api.http.get("/api/tags").json()["models"]
    assert (tiny["name"], embed["model"]) == ("org/tiny:latest", "embed:v1")
    assert len(tiny["digest"]) == 64 and tiny["digest"] != embed["digest"]
    on_disk = (tiny_model() / "model.safetensors").stat().st_size
    assert tiny["size"] == pytest.approx(on_disk, rel=0.02)
    assert tiny["details"]["families"] == ["llama"] and None not in tiny["details"].values()
    assert api.ollama.list().models[0].modified_at < datetime.now(UTC)
    stays, leaves, *_ = api.ollama.ps().models
    assert stays.context_length == 500 and stays.expires_at.year > leaves.expires_at.year + 20


def test_show_takes_the_older_field_and_gives_the_real_context(api):
    shown = api.http.post("/api/show", json={"name": "tiny:latest"}).json()
    info = shown["model_info"]
    assert info[f"{info['general.architecture']}.context_length"] == 500
    assert info["general.basename"] == "tiny" and shown["capabilities"][0] == "completion"
    assert shown["parameters"].split() == ["num_ctx", "500", "repeat_penalty", "1.1"]
    assert ".Suffix" not in shown["template"]
    assert api.ollama.show("embed:v1").capabilities == ["embedding"]


@pytest.mark.parametrize(("precision", "label"), [("bfloat16", "BF16"), ("4-bit", "4bit")])
def test_parameters_are_counted_whatever_their_precision(tmp_path, precision, label):
    summary = summarise(write_tiny_model(tmp_path, precision=precision), None)
    count = sum(array.size for _, array in tree_flatten(make_model("plain")[0].parameters()))
    assert (summary.parameters, summary.precision) == (count, label)


def test_pull_succeeds_for_a_served_model_and_each_change_names_its_command(api):
    assert api.ollama.pull("tiny").status == "success"
    assert [line.status for line in api.ollama.pull("tiny:latest", stream=True)] == ["success"]
    for command, change in [
        ("mlx-fleet models add", lambda: api.ollama.pull("llama3.2")),
        ("mlx-fleet models add", lambda: api.ollama.create("mine", from_="tiny")),
        ("mlx-fleet models remove", lambda: api.ollama.delete("tiny")),
        ("mlx-fleet reload", lambda: api.ollama.copy("tiny", "other")),
        ("hf upload", lambda: api.ollama.push("tiny")),
    ]:
        with pytest.raises(ollama.ResponseError, match=command):
            change()


def test_embed_normalises_and_truncates_and_the_older_route_does_neither(api, encoder):
    plain = np.array(api.ollama.embeddings("embed:v1", "hello").embedding)
    unit, expected = plain / np.linalg.norm(plain), np.array(mlx_vlms_vector(encoder, "hello"))
    assert abs(np.linalg.norm(plain) - 1) > 0.01
    np.testing.assert_allclose(unit, expected / np.linalg.norm(expected), atol=1e-4)
    reply = api.http.post("/api/embed", json={"model": "embed:v1", "input": ["hello", LONG]})
    np.testing.assert_allclose(reply.json()["embeddings"][0], unit, atol=1e-4)
    assert "input[1]" in reply.headers[IGNORED_HEADER]
    assert len(api.ollama.embed("embed:v1", "hello", dimensions=4).embeddings[0]) == 4
    assert api.ollama.embed("embed:v1", []).embeddings == []
    with pytest.raises(ollama.ResponseError, match="too long"):
        api.ollama.embed("embed:v1", LONG, truncate=False)


def test_format_binds_even_a_random_model(api):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    assert json.loads(api.ollama.generate("tiny", "a", format=schema).response)["a"] in (1, 2)
    options = {"num_predict": 3}
    assert api.ollama.generate("tiny", "a", format="json", options=options).response[0] == "{"
