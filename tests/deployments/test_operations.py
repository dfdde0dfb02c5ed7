"""An operator's changes to the real cluster, by the real commands. They end with `down`."""

import contextlib
import dataclasses
import functools
import json
import shutil
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import ollama
import pytest
from playwright.sync_api import expect

import mlx_fleet
from mlx_fleet.cli.errors import CommandError
from servicer.config import ConfigError
from servicer.entrypoints.grpc.messages import health_pb2
from servicer.models.digests import short_hash
from tests.support.browser import open_tab, running_browser
from tests.support.commands import invoke
from tests.support.encoders import mlx_vlms_score, mlx_vlms_vector, write_encoder
from tests.support.engines import random_prompt, reference
from tests.support.fleet import frozen, send_signal
from tests.support.grpc_client import open_channel, rpc_named
from tests.support.mlx_engine_contract import KEY
from tests.support.pipelines import write_split_model
from tests.support.streams import GREEDY, Stream
from tests.support.tiny_models import write_tiny_model
from tests.support.vision_models import NO_MARKERS, mlx_vlms_pass, picture, user, write_vision_model
from tests.support.waiting import wait_until


def ids(fleet, model):
    return {node: worker["worker_id"] for node, worker in fleet.workers(model).items()}


@contextlib.contextmanager
def under_load(fleet, model):
    """Each entrypoint asks again and again, and must be answered. Yields the answers that came."""
    over, seen = threading.Event(), set()

    def ask(entrypoint):
        while not over.wait(1):
            stream = Stream(entrypoint, model, (5, 6), {**GREEDY, "max_tokens": 12}).run(fleet)
            assert stream.finish_reason == "length"
            if entrypoint != "http":
                seen.add(tuple(stream.output))

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(ask, entrypoint) for entrypoint in ("grpc", "http", "handle")]
        try:
            yield seen
        finally:
            over.set()
        for client in clients:
            client.result()


def test_models_are_added_changed_and_removed_while_another_goes_on_undisturbed(
    fleet, reload, tmp_path
):
    before, uptime = ids(fleet, "tiny"), fleet.status()["uptime_s"]
    history = list(range(3, 103))
    fleet.client.generate(history, model="tiny", max_tokens=1)
    extra = {"model": "test/tiny", "name": "extra", "nodes": "left", "max_replicas": 1}
    extra["disk_cache_size"] = "20MB"
    prompts = fleet.scratch / "left/cache/mlx-fleet/prompts" / short_hash("extra")
    with under_load(fleet, "tiny") as answers:
        with pytest.raises(ConfigError, match="nearest known key is 'nodes'"):
            reload({**extra, "node": "left"})
        output = reload(extra, cors_origins="http://friend.example")
        assert {"+ extra: added", "- huge: removed", "extra on left: serving"} < set(
            output.split("\n")
        )
        preflight = {"origin": "http://friend.example", "access-control-request-method": "GET"}
        assert httpx.options(fleet.url, headers=preflight, trust_env=False).status_code == 200
        memory_limits = [fleet.workers(name)["left"]["granted_bytes"] for name in ("tiny", "extra")]
        assert sum(memory_limits) <= 20 << 30

        other = {**extra, "model": str(write_tiny_model(tmp_path, num_hidden_layers=1))}
        with under_load(fleet, "extra") as versions:
            assert "its workers will be replaced" in reload(other)
            wait_until(lambda: len(versions) > 1)
        assert len(versions) == 2

        fleet.client.generate(history, model="extra", max_tokens=1)
        wait_until(lambda: list(prompts.glob("*.piece")))

        # `serve run` does the same as `reload`.
        config = json.loads(fleet.config_path.read_text())["applications"][0]["args"]
        fleet.deploy({**config, "models": config["models"][:2]})
        wait_until(lambda: not fleet.workers("extra") and not prompts.exists(), 100)
    assert (ids(fleet, "tiny"), len(answers)) == (before, 1)
    assert fleet.status()["uptime_s"] > uptime
    assert fleet.client.generate(history, model="tiny", max_tokens=1).usage.cached_tokens == 99


@pytest.mark.long
def test_models_add_serves_a_model_and_remove_undoes_that(fleet, reload, tmp_path):
    reload()
    config, good = ("--config", fleet.config_path), write_tiny_model(tmp_path / "good")
    before = fleet.config_path.read_bytes()
    assert ": serving" in invoke("models", "add", good, "--name", "added", *config)
    client = ollama.Client(fleet.url, trust_env=False)
    assert client.generate("added:latest", "a", options={"num_predict": 1}).eval_count == 1
    assert {entry.model: entry.size > 0 for entry in client.list().models}["added:latest"]
    assert "- added: removed" in invoke("models", "remove", "added", *config)
    assert fleet.config_path.read_bytes() == before


@pytest.mark.long
def test_two_keys_with_one_long_system_prompt_keep_their_own_caches(fleet, reload, tmp_path):
    """On a second turn, after a failover and after a restart."""
    folder = write_tiny_model(tmp_path, max_position_embeddings=32_768, num_hidden_layers=1)
    own = {"name": "long", "nodes": ["left", "right"], "min_replicas": 2, "speculation": False}
    reload({"model": str(folder), "disk_cache_size": "1GB", **own}, api_keys=[KEY, *"abc"])
    fleet.wait_for("long", {"left", "right"})
    history = dict.fromkeys("abc", random_prompt(20_000, seed=22))

    def turn(key, *, kill=False):
        """The tokens that were cached, and the nodes that the request ran on."""
        history[key] += (5, 6, 7)
        body = {"model": "long", "prompt": history[key], "max_tokens": 300 if kill else 2}
        body |= {"stream": True, "ignore_eos": True}
        url, headers = f"{fleet.url}/v1/completions", {"x-api-key": key}
        with httpx.stream(
            "POST", url, json=body, headers=headers, timeout=200, trust_env=False
        ) as reply:
            stats = functools.partial(fleet.client.request_stats, reply.headers["request-id"])
            if kill:
                fleet.process(wait_until(lambda: stats()["nodes"])[0], "worker-long").kill()
            assert b'"finish_reason":"length"' in reply.read()
        return stats()["cached_tokens"], stats()["nodes"]

    assert [turn(key)[0] for key in "ab"] == [0, 0]
    assert min(turn(key)[0] for key in "ab") >= 20_000
    assert len(turn("a", kill=True)[1]) == 2
    assert turn("a")[0] >= 20_000
    fleet.wait_for("long", {"left", "right"})
    assert turn("b")[0] >= 20_000
    before = ids(fleet, "long")
    for node in before:
        fleet.process(node, "worker-long").kill()
    wait_until(lambda: not set(ids(fleet, "long").values()) & set(before.values()), 200)
    fleet.wait_for("long", {"left", "right"})
    assert min(turn(key)[0] for key in "ab") >= 20_000
    assert turn("c")[0] == 0
    reload()


@pytest.mark.long
def test_a_drained_node_fails_no_request_and_its_copies_can_be_deleted_and_pulled(fleet):
    before = ids(fleet, "tiny")["left"]
    with pytest.raises(CommandError, match="right: It is in use, by tiny"):
        invoke("models", "delete", "tiny", "--node", "right")
    # No other test leaves these prompts in a cache, from which they would come instead.
    prompts = [(400, number) * 300 for number in (5, 6)]
    endless = [Stream("grpc", "tiny", p, {**GREEDY, "max_tokens": 15_000}) for p in prompts]

    def fetched():
        return fleet.workers("tiny")["left"]["load"]["tokens_from_workers"]

    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as aborts:
        for stream in endless:
            aborts.callback(fleet.client.abort, stream.request_id)
        with fleet.served_only_by("tiny", "right", freeze="left"):
            runs = [pool.submit(stream.run, fleet) for stream in endless]
            wait_until(lambda: all(stream.output for stream in endless))
        fleet.wait_for("tiny", {"left", "right"})
        earlier = fetched()
        with under_load(fleet, "tiny") as answers:
            assert "right can be switched off" in invoke("drain", "right")
        # The streams took their state along.
        wait_until(lambda: fetched() > earlier + 1200)
        for stream in endless:
            assert fleet.client.request_stats(stream.request_id)["nodes"] == ["right", "left"]
    assert [running.result().finish_reason for running in runs] == ["abort", "abort"]
    kept = fleet.scratch / "right" / "cache" / "mlx-fleet" / "prompts"
    assert list(kept.rglob("*.piece"))
    assert (fleet.client.flush_cache("tiny") > 0, list(kept.rglob("*.piece"))) == (True, [])
    assert (ids(fleet, "tiny"), len(answers)) == ({"left": before}, 1)
    assert fleet.status()["drained"] == ["right"]
    assert "right: freed" in invoke("models", "delete", "test/tiny", "--node", "right")
    served, _, disk = invoke("models", "list").partition("On the disk of right")
    assert "tiny: left (serving)" in served
    assert "test/tiny" not in disk.partition("On the disk")[0]
    assert "right has test/tiny." in invoke("models", "pull", "tiny", "--node", "right")
    invoke("resume", "right")


@pytest.mark.long
def test_three_models_take_turns_on_a_node_that_holds_two_and_stay_within_their_memory_limits(
    fleet, reload, tiny_model
):
    # This node's own files are spoilt, and the head has them whole.
    spoilt = shutil.copytree(tiny_model(), fleet.scratch / "spoilt")
    (spoilt / "model.safetensors").write_bytes(b"not weights")
    fleet.give_model("small", "test/tiny", spoilt)
    fleet.add_node("small", memory_gib=1)
    wait_until(lambda: "small has joined" in str(fleet.status()))
    common = {"nodes": ["small"], "min_replicas": 0, "memory": "500MiB"}
    models = [{"model": "test/tiny", "name": name, **common} for name in "abc"]
    assert "its files have changed" not in reload(*models)

    def ask(name):
        fleet.client.generate(list(range(3, 400)), model=name, max_tokens=4)
        status = Path(f"/proc/{fleet.process('small', f'worker-{name}').pid}/status")
        if status.exists():
            peak = int(status.read_text().partition("VmHWM:")[2].split()[0]) << 10
            assert peak <= fleet.workers(name)["small"]["granted_bytes"]

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(ask, "ab"))
    ask("a")
    kept = ids(fleet, "a")
    ask("c")
    assert [bool(fleet.workers(name)) for name in "abc"] == [True, False, True]
    assert ids(fleet, "a") == kept

    reload(*({**model, "min_replicas": int(model["name"] != "b")} for model in models))
    with pytest.raises(mlx_fleet.UnavailableError, match=r"small \(1.0 GiB\) holds a .*, kept by"):
        fleet.client.generate("hello", model="b")


@pytest.mark.long
def test_a_split_model_answers_as_a_whole_one_through_the_death_of_a_rank(fleet, reload, tmp_path):
    folder = write_split_model(tmp_path, "sliding")
    reload({"model": str(folder), "name": "split", "shards": 2, "nodes": ["head", "left"]})
    ((first, worker),) = fleet.workers("split").items()
    places = {shard["machine"]["name"]: shard["layers"] for shard in worker["shards"]}
    assert places.keys() == {"head", "left"}
    assert [layer for layers in places.values() for layer in layers] == list(range(7))

    stream = Stream("grpc", "split", tuple(range(3, 300)), {**GREEDY, "max_tokens": 400})
    (second,) = places.keys() - {first}
    shard = fleet.process(second, "PipelineRank")
    with ThreadPoolExecutor(1) as pool, running_browser() as browser, open_tab(browser) as page:
        page.goto(fleet.url)
        expect(page.locator("#health")).to_have_text("serving")
        running = pool.submit(stream.run, fleet)
        wait_until(lambda: stream.output)
        send_signal([shard], signal.SIGKILL)
        expect(page.locator("#trouble")).to_have_text(f"{second} in trouble")
        page.goto("about:blank")
        assert running.result().output == reference(folder, stream.prompt, 400)[0]
    # On a busy machine, a rank of the next group may miss its heartbeats too.
    assert fleet.client.request_stats(stream.request_id)["failovers"] >= 1


@pytest.mark.long
def test_inputs_and_a_stream_with_images_survive_the_loss_of_their_worker(fleet, reload, tmp_path):
    """Only the head has the files, so the others copy them, with the folder of the pooling."""
    embedder, eyes = write_encoder(tmp_path / "a"), write_vision_model(tmp_path / "b", "qwen3_vl")
    reranker, both = write_encoder(tmp_path / "c", reranks=True), {"nodes": ["left", "right"]}
    for name, folder in {"embedder": embedder, "eyes": eyes, "reranker": reranker}.items():
        fleet.give_model("head", f"test/{name}", folder)
    reload(
        {"model": "test/embedder", "nodes": ["left"]},
        {"model": "test/eyes", "min_replicas": 2, "speculation": False, **both},
        {"model": "test/reranker", "nodes": ["head"]},
    )
    ranked = fleet.client.rerank("what", ["hello", "world"], top_n=1).results
    assert ranked[0].score == pytest.approx(
        max(mlx_vlms_score(reranker, "what", d) for d in ("hello", "world"))
    )

    texts = [f"{number} " + "hello " * (number % 60) for number in range(300)]
    with (
        ThreadPoolExecutor(1) as pool,
        frozen([victim := fleet.process("left", "worker-embedder")]),
    ):
        running = pool.submit(fleet.client.embed, texts, request_id="bulk")
        wait_until(
            lambda: any(
                r["prompt_tokens"]
                for r in fleet.status()["recent_requests"]
                if r["request_id"] == "bulk"
            )
        )
        victim.kill()
    for number in range(0, len(texts), 7):
        expected = mlx_vlms_vector(embedder, texts[number])
        assert running.result().vectors[number] == pytest.approx(expected, abs=1e-5)
    assert fleet.client.request_stats("bulk")["failovers"]

    messages = [user("What is", picture(1), "and", picture(2, (24, 64)))]
    options = {**GREEDY, "model": "test/eyes", "max_tokens": 1200, "logit_bias": NO_MARKERS}
    pieces = fleet.client.stream(messages, request_id="seeing", **options)
    tokens = next(pieces).token_ids
    (node,) = fleet.client.request_stats("seeing")["nodes"]
    fleet.process(node, "worker-eyes").kill()
    tokens += [token for piece in pieces for token in piece.token_ids]
    assert fleet.client.request_stats("seeing")["failovers"] == 1
    _, rows = mlx_vlms_pass(eyes, messages, tokens)
    rows[:, list(NO_MARKERS)] = -100
    assert rows[range(1200), tokens] == pytest.approx(rows.max(axis=1), abs=1e-4)


@pytest.mark.long
def test_a_new_ingress_takes_over_the_workers_and_down_removes_them(fleet, fleet_args):
    """It comes after a change that could not be made, so the old weights must go on serving."""
    before = ids(fleet, "tiny")
    (tiny,) = (model for model in fleet_args["models"] if model["name"] == "tiny")
    with pytest.raises(CommandError, match="tiny did not follow it"):
        invoke("reload", fleet.write_config({"models": [{**tiny, "model": "/absent"}]}))
    workers = [fleet.process(node, "worker-tiny") for node in before]
    ingress = fleet.process("head", "ingress")
    used = fleet.usage()
    counts = fleet.client.generate([5, 6], model="tiny", max_tokens=9, ignore_eos=True).usage
    send_signal([ingress], signal.SIGKILL)
    wait_until(lambda: fleet.answers() and fleet.serving("tiny") == set(before), 120)
    assert fleet.usage() - used == Counter(requests=1, **dataclasses.asdict(counts))
    assert ids(fleet, "tiny") == before

    stream = Stream("http", "tiny", (5, 6), {**GREEDY, "max_tokens": 400})
    with ThreadPoolExecutor(1) as pool, open_channel(fleet.grpc_address) as channel:
        watch = rpc_named(channel, "Watch")(health_pb2.HealthCheckRequest())
        next(watch)
        running = pool.submit(stream.run, fleet)
        wait_until(lambda: stream.output)
        assert "Stopped." in invoke("down")
        assert list(watch)[-1].status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert running.result().usage == (2, 400)
    wait_until(lambda: not any(worker.is_running() for worker in workers))
