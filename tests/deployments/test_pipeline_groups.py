"""Split models on real Ray nodes, none of which holds SmolLM2. The head runs each model whole."""

import contextlib
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mlx_fleet.cli.node.ray_node import DEFAULTS
from servicer.config import CPU_MODEL, ModelConfig
from servicer.models.footprint import local_layer_sizes
from servicer.models.source import fetch
from tests.support.commands import invoke
from tests.support.fleet import frozen, running_fleet, send_signal
from tests.support.pipelines import LAYERS, SPLIT_MODELS, parts_of, write_split_model
from tests.support.streams import GREEDY, SEEDED, Stream, every_kind_of_stream
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

MIB = {"a": 700, "b": 660, "c": 500, "spare": 480}


@pytest.fixture(scope="module")
def macs():
    with running_fleet(**{k: v for k, v in DEFAULTS.items() if "health_check" in k}) as fleet:
        fleet.add_node("head", memory_gib=4)
        yield fleet


@pytest.fixture
def serve(macs, tmp_path):
    """Serves a model as "whole" and as "split". Only the head has its files."""

    def start(name, folder=None, nodes=("a", "b", "c"), **keys):
        for node in filter(macs.has_lost, nodes):
            macs.add_node(node, memory_gib=MIB[node] / 1024)
        if not (macs.scratch / "head/hf/hub" / f"models--test--{name}").exists():
            macs.give_model("head", f"test/{name}", folder or write_split_model(tmp_path, name))
        common = {"model": f"test/{name}", "max_replicas": 1, "speculation": False}
        models = [
            {**common, "name": "whole", "nodes": ["head"]},
            {**common, "name": "split", "nodes": list(nodes), **keys},
        ]
        args = {"models": models, "enable_request_statistics": True, "worker_wait_s": 200}
        if macs.client is None:
            macs.deploy(args)
        else:
            invoke("reload", macs.write_config(args))
        wait_until(lambda: macs.serving("whole") and members(macs), 300)

    return start


def shards(fleet):
    serving = [w for w in fleet.workers("split").values() if w["state"] == "serving"]
    return serving[0]["shards"] if serving else []


def members(fleet):
    return [shard["machine"]["name"] for shard in shards(fleet)]


def results(fleet, streams):
    with ThreadPoolExecutor(len(streams)) as pool:
        return [stream.result for stream in pool.map(lambda stream: stream.run(fleet), streams)]


def assert_as_one_node(fleet, tokens):
    split = results(fleet, every_kind_of_stream("split", tokens))
    assert split == results(fleet, every_kind_of_stream("whole", tokens))
    assert {usage[1] for _, _, usage in split} == {tokens}


def processes_of(fleet, names):
    titles = ["worker-split", *["PipelineRank"] * len(names[1:])]
    return [fleet.process(name, title) for name, title in zip(names, titles, strict=True)]


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def test_smollm2_on_three_nodes_gives_the_tokens_of_one_and_each_holds_its_share(macs, serve):
    config = ModelConfig(model=CPU_MODEL)
    serve("smol", fetch(config, weights=True), speculation=True)
    assert members(macs) == ["a", "b", "c"]
    sizes, loaded = local_layer_sizes(config), shards(macs)
    assert_as_one_node(macs, 24)
    time.sleep(2)  # for the next report
    (worker,) = macs.workers("split").values()
    # Eight rows of about 64 tokens, each with room to grow, and what they left in the cache.
    cache_bytes = (
        8 * (320 + 64) * worker["load"]["kv_budget_bytes"] / worker["load"]["kv_capacity_tokens"]
    )
    for before, after in zip(loaded, worker["shards"], strict=True):
        layers = before["layers"]
        share, rest = sum(sizes.per_layer[layer] for layer in layers), sizes.other * (0 in layers)
        cache = cache_bytes * len(layers) / len(sizes.per_layer)
        peaks = before["peak_bytes"], after["peak_bytes"]
        print(f"{len(layers)} layers: {share=:,} {rest=:,} {cache=:,.0f} {peaks=}")
        assert share + rest <= peaks[0] <= peaks[1] <= 1.2 * share + rest + cache


@pytest.mark.parametrize("name", SPLIT_MODELS)
def test_a_tiny_model_cut_unevenly_gives_the_tokens_of_one_node(macs, serve, tmp_path, name):
    for node in MIB:
        shutil.rmtree(macs.scratch / node / "cache", ignore_errors=True)
    serve(name, shards=3)
    cuts = [shard["layers"][-1] + 1 for shard in shards(macs)]
    assert cuts == [3, 6, LAYERS]
    assert_as_one_node(macs, 60)
    for node, part in zip(members(macs), parts_of(tmp_path, cuts), strict=True):
        fetched = {path.name for path in (macs.scratch / node / "cache").rglob("*.safetensors")}
        assert fetched == {name for name in part.files if name.endswith(".safetensors")}
        assert len(fetched) < 5


@contextlib.contextmanager
def in_mid_answer(fleet):
    """What happens within must change no answer, though each stream loses its group."""
    streams = [
        Stream(entrypoint, "split", tuple(range(10, 40)), {**options, "max_tokens": 1500})
        for entrypoint, options in (("grpc", GREEDY), ("http", SEEDED))
    ]
    expected = results(fleet, [Stream(s.entrypoint, "whole", s.prompt, s.options) for s in streams])
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(results, fleet, streams)
        wait_until(lambda: all(len(stream.output) > 20 for stream in streams))
        yield running
        assert running.result() == expected
    assert all(fleet.client.request_stats(stream.request_id)["failovers"] for stream in streams)
    print(f"pause: {max(stream.longest_pause_s for stream in streams):.1f} s")


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_an_answer_survives_the_loss_of_any_member(macs, serve, fault, place):
    serve("plain", nodes=MIB, shards=3)
    names = members(macs)
    victim, old = names[place], processes_of(macs, names)
    with in_mid_answer(macs) as running, contextlib.ExitStack() as stack:
        struck = time.monotonic()
        if fault == "kill":
            macs.kill_node(victim)
        else:
            stack.enter_context(frozen(asleep := macs.processes(victim)))
        wait_until(lambda: all(has_ended(p) for p in old if p is not old[place]), 40)
        print(f"the others ended after {time.monotonic() - struck:.1f} s")
        running.result()
    assert set(members(macs)) == MIB.keys() - {victim}
    wait_until(lambda: has_ended(old[place]) and macs.has_lost(victim), 120)
    if fault == "freeze":
        send_signal(asleep, signal.SIGKILL)


def test_without_a_spare_an_answer_goes_on_when_the_mac_returns(macs, serve):
    serve("plain", shards=3)
    with in_mid_answer(macs):
        macs.kill_node("b")
        wait_until(lambda: "b" in macs.status()["absent"] and not macs.workers("split"), 90)
        macs.add_node("b", memory_gib=MIB["b"] / 1024)


def test_a_drained_member_hands_over_and_down_leaves_no_process(macs, serve):
    serve("plain", nodes=MIB, shards=3)
    names = members(macs)
    old = processes_of(macs, names)
    with in_mid_answer(macs):
        invoke("drain", names[1])
    assert set(members(macs)) == MIB.keys() - {names[1]}
    new = processes_of(macs, members(macs))
    invoke("down")
    wait_until(lambda: all(map(has_ended, old + new)))
