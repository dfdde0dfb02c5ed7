"""Embeddings and reranking on the real engine, through every entrypoint."""

import asyncio
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import mlx.core as mx
import numpy as np
import openai
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from servicer.auth import OPERATOR
from servicer.config import ModelConfig, parse_config
from servicer.engine.model_runner.pooling import PoolingRunner
from servicer.engine.scheduler.pooling import PoolingInput
from servicer.entrypoints import handle
from servicer.entrypoints.grpc.messages import fleet_pb2
from servicer.entrypoints.openai.embeddings import EmbeddingParameters, RerankParameters
from servicer.processing.served_model import open_model
from servicer.protocol import limits
from servicer.protocol.errors import UnavailableError
from servicer.serving.service import Service
from tests.support.downloads import EMBEDDER, RERANKER
from tests.support.encoders import (
    FAMILIES,
    LONGEST,
    mlx_vlms_score,
    mlx_vlms_vector,
    write_encoder,
    write_mpnet,
)
from tests.support.grpc_client import fails_with, open_channel, rpc_named
from tests.support.http_server import serving
from tests.support.manual import examples
from tests.support.mutations import assert_a_reply_or_a_4xx_with_any_value_replaced
from tests.support.scripted import ScriptedBackend
from tests.support.waiting import wait_until

TEXTS = ["hello world", "Quick brown foxes jump over lazy dogs. " * 4, "é", "The capital of France"]
LONG = "The capital of France is Paris. " * 40
MANUAL = "docs/retrieval.md"
CROSS_ENCODERS = ["bert", "xlm-roberta", "modernbert"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    return {
        **{family: write_encoder(root / family, family) for family in FAMILIES},
        **{f"re-{f}": write_encoder(root / f"re-{f}", f, reranks=True) for f in CROSS_ENCODERS},
        "raw": write_encoder(root / "raw", modules=["Pooling"]),
        "windowed": write_encoder(root / "windowed", "gemma3_text", sliding_window=4),
    }


@pytest.fixture(scope="module")
def api(folders, tiny_model):
    models = [{"model": str(folder), "name": name} for name, folder in folders.items()]
    models.insert(1, {"model": str(tiny_model()), "name": "chat"})
    with serving({"models": models, "enable_request_statistics": True}) as api:
        yield api


def embed(api, inputs, model="bert", **fields):
    reply = api.http.post("/v1/embeddings", json={"model": model, "input": inputs, **fields})
    assert reply.status_code == 200, reply.text
    return np.array([entry["embedding"] for entry in reply.json()["data"]])


def scores(api, query, documents, model="re-bert", **fields):
    body = {"model": model, "query": query, "documents": documents, **fields}
    results = api.http.post("/v1/rerank", json=body).raise_for_status().json()["results"]
    return [r["relevance_score"] for r in sorted(results, key=lambda result: result["index"])]


def test_real_models_match_sentence_transformers_alone_and_in_a_mixed_batch():
    known = json.loads(Path(__file__).with_name("sentence_transformers.json").read_text())
    with serving({"models": [EMBEDDER, RERANKER]}) as api:
        texts, query, documents = known["texts"], known["query"], known["documents"]
        together = embed(api, texts, EMBEDDER, truncate=True)
        alone = [embed(api, text, EMBEDDER, truncate=True)[0] for text in texts]
        for vectors in (together, alone):
            assert np.abs(np.subtract(vectors, known["vectors"])).max() < 1e-4
        together = scores(api, query, documents, RERANKER, truncate=True)
        alone = [scores(api, query, [own], RERANKER, truncate=True)[0] for own in documents]
        for found in map(np.array, (together, alone)):
            assert np.log(found / (1 - found)) == pytest.approx(known["logits"], abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_mlx_vlms_vectors_in_a_padded_batch(api, folders, family):
    # The SDK asks for base64, which the strict response validation of `api.openai` would refuse.
    with openai.OpenAI(base_url=api.openai.base_url, api_key="unused") as client:
        reply = client.embeddings.create(model=family, input=TEXTS)
    expected = [mlx_vlms_vector(folders[family], text) for text in TEXTS]
    assert np.abs(np.subtract([entry.embedding for entry in reply.data], expected)).max() < 1e-5
    plain = api.openai.embeddings.create(model=family, input=TEXTS, encoding_format="float")
    assert plain.data == reply.data


@pytest.mark.parametrize("family", CROSS_ENCODERS)
def test_each_family_gives_mlx_vlms_scores(api, folders, family):
    expected = [mlx_vlms_score(folders[f"re-{family}"], "what", text) for text in TEXTS]
    assert scores(api, "what", TEXTS, f"re-{family}") == pytest.approx(expected, abs=1e-5)


def test_embedding_gemmas_sliding_layers_keep_to_their_window(api, folders):
    model = api.service.registry.opened("windowed")
    inner = PoolingRunner(folders["windowed"], model.config, model.encoder)._model.layers[0]
    hidden, mask = mx.random.normal((2, 6, 32), key=mx.random.key(0)), mx.zeros((2, 1, 6, 6))
    hidden[1, 1:] = hidden[0, 1:]
    first, second = inner(hidden, mask, None)
    assert (mx.abs(first - second).max(axis=1) > 1e-4).tolist() == [True] * 3 + [False] * 3
    alone = [embed(api, text, "windowed")[0] for text in TEXTS]
    assert np.abs(embed(api, TEXTS, "windowed") - alone).max() < 1e-5


def test_normalising_dimensions_and_token_ids_do_as_the_files_and_the_request_ask(api):
    (whole,), (raw,) = embed(api, "hello"), embed(api, "hello", "raw")
    assert np.linalg.norm(raw) > 2
    assert whole == pytest.approx(raw / np.linalg.norm(raw), abs=1e-6)
    assert embed(api, "hello", dimensions=8)[0] == pytest.approx(raw[:8] / np.linalg.norm(raw[:8]))
    (own,) = api.service.registry.opened("bert").encoder_tokenizer.texts(["hello"], LONGEST)
    for inputs in (own.tokens, [own.tokens], ["world", own.tokens]):
        assert embed(api, inputs)[-1] == pytest.approx(whole, abs=1e-5)
    assert np.linalg.norm(embed(api, "hello", "raw", dimensions=8)) == pytest.approx(1)


def test_a_saved_truncate_dim_and_default_prompt_apply_as_in_sentence_transformers(api, tmp_path):
    saved = {"truncate_dim": 8, "prompts": {"q": "query: "}, "default_prompt_name": "q"}
    folders = [write_encoder(tmp_path / "a"), write_encoder(tmp_path / "b", reranks=True)]
    for folder in folders:
        (folder / "config_sentence_transformers.json").write_text(json.dumps(saved))
    with serving({"models": list(map(str, folders))}) as own:
        assert embed(own, "hello", "") == pytest.approx(embed(api, "query: hello")[:, :8])
        assert scores(own, "what", TEXTS, "") == pytest.approx(scores(api, "query: what", TEXTS))


@pytest.mark.parametrize("setting", [None, True, False])
def test_the_truncate_setting_decides_when_the_request_does_not_and_a_cut_is_named(
    folders, setting
):
    def outcomes(**params):
        bodies = {
            "embeddings": {"input": ["a", LONG]},
            "rerank": {"query": "a", "documents": [LONG]},
        }
        replies = [
            api.http.post(f"/v1/{path}", json=body | params) for path, body in bodies.items()
        ]
        return [r.headers.get("x-mlx-fleet-ignored", r.status_code) for r in replies]

    models = [{"model": str(folders[name]), "truncate": setting} for name in ("bert", "re-bert")]
    with serving({"models": models}) as api:
        assert outcomes() == [
            "tokens beyond 96 (input[1])" if setting else 400,
            400 if setting is False else "tokens beyond 96 (documents[0])",
        ]
        assert (outcomes(truncate=True), outcomes(truncate=False)) == ([200] * 2, [400] * 2)
        if setting:
            with open_channel(api.server.grpc_address) as channel:
                reply = rpc_named(channel, "Embed")(fleet_pb2.EmbedRequest(inputs=[{"text": LONG}]))
            in_python = api.server.run(handle.embed(api.service, {"inputs": LONG}))
            assert reply.ignored == in_python["ignored"] == ["tokens beyond 96 (input[0])"]


def test_mpnet_matches_transformers_in_a_padded_batch(tmp_path):
    known = json.loads(Path(__file__).with_name("transformers_mpnet.json").read_text())
    with serving({"models": [str(write_mpnet(tmp_path))]}) as api:
        found = embed(api, [*TEXTS, LONG], "", truncate=True)
    assert np.abs(found - known["vectors"]).max() < 1e-4


@pytest.mark.parametrize(
    ("ask", "length"),
    [
        ({"truncate": True}, LONGEST),
        ({"truncate": "END"}, LONGEST),
        ({"truncation": True}, LONGEST),
        ({"truncate_prompt_tokens": -1}, LONGEST),
        ({"truncate_prompt_tokens": 10}, 10),
    ],
)
def test_a_cut_input_keeps_its_start_and_its_special_tokens(api, ask, length):
    (whole,) = api.service.registry.opened("bert").encoder_tokenizer.texts([LONG], 10_000)
    by_hand = [*whole.tokens[: length - 1], whole.tokens[-1]]
    for text in (LONG, LONG * 1000, whole.tokens):
        assert embed(api, text, "qwen3", **ask) == pytest.approx(embed(api, by_hand, "qwen3"))


def test_a_rerank_has_the_form_that_cohere_and_jina_send_and_read(api):
    every = scores(api, "what", TEXTS)
    documents = [{"text": text, "id": number} for number, text in enumerate(TEXTS)]
    body = {"query": "what", "documents": documents, "top_n": 2, "return_documents": True, "x": 1}
    reply = api.http.post("/v2/rerank", json=body)
    assert (reply.json()["model"], reply.headers["x-mlx-fleet-ignored"]) == ("re-bert", "x")
    assert reply.json()["results"] == [
        {"index": n, "relevance_score": pytest.approx(every[n]), "document": documents[n]}
        for n in np.argsort(every)[:-3:-1]
    ]
    cut = scores(api, "what", ["hello world", LONG], max_tokens_per_doc=1)
    assert cut[0] == pytest.approx(scores(api, "what", ["hello"], max_tokens_per_doc=1)[0])
    assert len(scores(api, LONG, [LONG, "a"], truncate=True)) == 2


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (
            "embeddings",
            {"input": ["a", LONG]},
            r"input\[1\] is too long: \d{3} tokens.* is 96 tokens",
        ),
        ("embeddings", {"input": LONG * 1000}, r"input\[0\] is too long: over \d+ tokens"),
        ("embeddings", {"input": [1, *[5] * 95, 2], "model": "xlm-roberta"}, "97 tokens.* is 96"),
        ("embeddings", {"input": ["a", ""]}, r"input\[1\] is empty"),
        ("embeddings", {"input": []}, "input is empty"),
        ("embeddings", {"input": [[5, 512]]}, "token id 512.*check_embedding_ctx_length"),
        ("embeddings", {"input": [[182, 415, 331]]}, "another tokenizer's.*check_embedding_ctx"),
        ("embeddings", {"input": [1, 5]}, "lacks the special tokens"),
        ("embeddings", {"input": [5, -1]}, "token id -1"),
        ("embeddings", {"input": [{"text": "a"}]}, "must be a string or an array of token ids"),
        ("embeddings", {"input": ["a"] * (limits.INPUTS + 1)}, "2,049; the limit is 2,048"),
        ("embeddings", {"input": "a", "dimensions": 33}, "from 1 to 32"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("embeddings", {"input": "a", "model": "chat"}, "Use bert, .*This one can generate text"),
        ("embeddings", {"input": "a", "model": "re-bert"}, "This one can rerank"),
        (
            "rerank",
            {"query": "a", "documents": ["a", LONG], "truncate": "NONE"},
            r"documents\[1\] is too long.*96",
        ),
        ("rerank", {"query": " ", "documents": ["a"]}, "query is empty"),
        ("rerank", {"query": "a", "documents": []}, "documents is empty"),
        ("rerank", {"query": "a", "documents": [{"image": "x"}]}, r"documents\[0\] must be"),
        ("rerank", {"query": "a", "documents": ["a"], "top_n": 0}, "top_n"),
        ("rerank", {"query": "a", "documents": ["a"], "max_chunks_per_doc": 3}, "not supported"),
        ("completions", {"prompt": "a", "model": "bert"}, "Use chat. This one can make embeddings"),
    ],
)
def test_a_wrong_request_is_told_what_is_wrong(api, path, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.openai.post(f"/{path}", body=body, cast_to=object)


@pytest.mark.parametrize(
    ("path", "valid", "parameters"),
    [
        ("/v1/embeddings", {"input": ["a", [1, 6, 2]]}, EmbeddingParameters),
        ("/v1/rerank", {"query": "a", "documents": ["b", {"text": "c"}]}, RerankParameters),
    ],
)
def test_a_request_with_any_one_value_replaced_gets_a_reply_or_a_4xx(api, path, valid, parameters):
    fields = parameters.model_fields
    assert_a_reply_or_a_4xx_with_any_value_replaced(api, path, valid, fields=fields)


NUMBERS = st.integers(0, 40) | st.integers(0, 2**32 - 1)
TEXT = st.text(max_size=4) | st.just(LONG)
INPUT = st.builds(dict) | st.builds(dict, text=TEXT)
INPUT |= st.builds(dict, token_ids=st.builds(dict, ids=st.lists(NUMBERS, max_size=3)))
MESSAGES = st.builds(
    fleet_pb2.EmbedRequest,
    inputs=st.lists(INPUT, max_size=3),
    dimensions=st.none() | NUMBERS,
    truncate=st.booleans(),
) | st.builds(
    fleet_pb2.RerankRequest,
    query=TEXT,
    documents=st.lists(TEXT, max_size=3),
    top_n=st.none() | NUMBERS,
    truncate=st.booleans(),
)


@given(MESSAGES)
def test_any_grpc_message_gets_an_answer_for_each_input_or_invalid_argument(api, message):
    name = type(message).__name__.removesuffix("Request")
    with open_channel(api.server.grpc_address) as channel:
        try:
            reply = rpc_named(channel, name)(message)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error.details()
            return
    if name == "Embed":
        assert len(reply.embeddings) == len(message.inputs)
    else:
        assert len(reply.results) == len(message.documents[: message.top_n or None])


def test_grpc_and_the_handle_give_the_same_and_every_request_is_counted(api):
    vectors, expected = embed(api, TEXTS), scores(api, "what", TEXTS)
    with open_channel(api.server.grpc_address) as channel:
        params = fleet_pb2.EmbedRequest(inputs=[{"text": t} for t in TEXTS], request_id="mine")
        reply = rpc_named(channel, "Embed")(params)
        assert np.array([own.values for own in reply.embeddings]) == pytest.approx(vectors)
        ranked = rpc_named(channel, "Rerank")(
            fleet_pb2.RerankRequest(query="what", documents=TEXTS, top_n=1)
        )
        assert [(r.index, r.score) for r in ranked.results] == [
            (np.argmax(expected), max(expected))
        ]
        with fails_with(grpc.StatusCode.FAILED_PRECONDITION, "This one can generate"):
            rpc_named(channel, "Embed")(fleet_pb2.EmbedRequest(model="chat"))
    assert api.server.run(handle.embed(api.service, {"inputs": TEXTS}))["vectors"] == pytest.approx(
        vectors
    )
    record = api.http.get("/v1/requests/mine/stats").json()
    assert (record["model"], record["outcome"], record["completion_tokens"]) == (
        "bert",
        "finished",
        0,
    )
    assert record["prompt_tokens"] == reply.prompt_tokens > 40
    entrypoints = [recent["front"] for recent in api.http.get("/v1/requests").json()["data"][:6]]
    assert entrypoints == ["python", "grpc", "grpc", "grpc", "rerank", "embeddings"]
    listed = {model.id: model.task for model in api.openai.models.list()}
    assert [listed[name] for name in ("bert", "chat", "re-bert")] == ["embed", "generate", "rerank"]
    assert api.openai.completions.create(model="", prompt="a", max_tokens=1).model == "chat"


def test_a_large_request_comes_back_in_order_and_a_failing_input_fails_alone(api, monkeypatch):
    texts = [f"{number} " + "hello " * (number * 7 % 50) for number in range(400)]
    vectors = embed(api, texts)
    run = PoolingRunner.run
    latest = api.http.get("/v1/requests").json()["data"][0]["request_id"]
    assert len(api.service.monitor.traces.get(latest).choices) > 3
    for number in (0, 123, 399):
        assert embed(api, texts[number])[0] == pytest.approx(vectors[number], abs=1e-5)
    held, passes = threading.Event(), []

    def failing(encoder, inputs):
        passes.append(len(inputs))
        held.wait()
        if any(own.tokens[1] == 13 for own in inputs):
            raise RuntimeError("[metal::malloc] Attempting to allocate too much")
        return run(encoder, inputs)

    monkeypatch.setattr(PoolingRunner, "run", failing)
    with ThreadPoolExecutor(4) as pool:

        def ask(first):
            body, headers = {"input": [1, first, 2]}, {"x-request-id": f"r{first}"}
            return pool.submit(api.http.post, "/v1/embeddings", json=body, headers=headers)

        try:
            replies = [ask(11)]
            wait_until(lambda: passes)
            replies += map(ask, (12, 13, 14))
            wait_until(lambda: api.service.backend._engines["bert"]._thread._inbox.qsize() == 3)
            asyncio.run_coroutine_threadsafe(api.service.abort("r14"), api.server.loop)
            replies[3].result()
        finally:
            held.set()
    assert [reply.result().status_code for reply in replies] == [200, 200, 500, 503]
    assert passes == [1, 2, 1, 1]
    assert api.http.get("/v1/requests/r14/stats").json()["outcome"] == "aborted"


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"model_type": "t5"}, {}, "family 't5'.* are bert, xlm-roberta"),
        ({"modules": []}, {}, "name no pooling.*Set `pooling`"),
        ({"architectures": ["BertForSequenceClassification"]}, {}, "classifier with 2 labels"),
        ({"modules": ["Pooling", "Dense"]}, {}, "module of the kind Dense"),
        ({}, {"kv_cache_bits": 8}, "kv_cache_bits has no use"),
        ({}, {"shards": 2}, "never split"),
    ],
)
def test_an_encoder_that_would_be_served_wrongly_is_refused(tmp_path, options, settings, message):
    with pytest.raises(UnavailableError, match=message):
        open_model(ModelConfig(model=str(write_encoder(tmp_path, **options)), **settings))


def test_a_conversion_that_lost_its_pooling_or_moved_its_rope_gives_the_same_vectors(
    folders, tmp_path
):
    bases = {"global_rope_theta": 50, "local_rope_theta": 5}
    nested = {"full_attention": {"rope_theta": 50}, "sliding_attention": {"rope_theta": 5}}
    old, new = (
        write_encoder(tmp_path / n, "modernbert", **more)
        for n, more in (("old", bases), ("new", {"rope_parameters": nested}))
    )
    bare = write_encoder(tmp_path / "bare", "qwen3", modules=[])
    models = [
        {"model": str(bare), "pooling": "LastToken"},
        {"model": str(new), "name": "new"},
        {"model": str(new), "name": "half", "dtype": "float16"},
    ]
    with serving({"models": models}) as api:
        assert embed(api, TEXTS, "")[1] == pytest.approx(
            mlx_vlms_vector(folders["qwen3"], TEXTS[1]), abs=1e-5
        )
        expected = np.array([mlx_vlms_vector(old, text) for text in TEXTS])
        assert embed(api, TEXTS, "new") == pytest.approx(expected, abs=1e-5)
        model = api.service.registry.opened("half")
    inputs = [
        PoolingInput(None, 0, np.array(own.tokens), 99)
        for own in model.encoder_tokenizer.texts(TEXTS, LONGEST)
    ]
    halves = PoolingRunner(new, model.config, model.encoder).run(inputs)
    assert halves / np.linalg.norm(halves, axis=1, keepdims=True) == pytest.approx(
        expected, abs=0.01
    )


async def test_a_model_that_does_not_open_is_passed_over_for_another_task(folders, tmp_path):
    config = parse_config({"models": [str(tmp_path / "missing"), str(folders["bert"])]})
    service = Service(config, ScriptedBackend())
    assert (await service.model(None, OPERATOR, "embed")).task == "embed"
    with pytest.raises(UnavailableError, match="does not exist"):
        await service.model(None, OPERATOR)


def test_without_the_extra_the_message_names_the_command(folders, monkeypatch):
    monkeypatch.setattr("servicer.extra.has_extra", lambda: False)
    with (
        pytest.raises(UnavailableError, match=r"install.*\[all\]"),
        serving({"models": [str(folders["bert"])]}),
    ):
        pass


def test_the_manuals_config_answers_its_curl_commands():
    (config,), (commands,) = examples(MANUAL, "yaml"), examples(MANUAL, "sh", start="curl")
    with serving(yaml.safe_load(config)) as api:
        lines = commands.replace("http://127.0.0.1:8000", api.server.url).splitlines()
        vectors, ranking = (json.loads(subprocess.check_output(["sh", "-c", n])) for n in lines)
    assert [len(entry["embedding"]) for entry in vectors["data"]] == [384, 384]
    assert [result["index"] for result in ranking["results"]] == [0, 1]
