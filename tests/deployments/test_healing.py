"""Faults and scaling on the real cluster."""

import asyncio
import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import pytest

import mlx_fleet
from deployments.background import repeat
from deployments.ray.runtime import RayRuntime
from deployments.router.router import Router
from servicer.entrypoints.grpc.messages import mlx_engine_pb2 as pb
from servicer.protocol.backend import GenerateRequest
from servicer.protocol.sampling import SamplingParams
from tests.support.engines import collect
from tests.support.fleet import frozen, send_signal
from tests.support.grpc_client import engine_stub, open_channel
from tests.support.streams import GREEDY, Stream, every_kind_of_stream
from tests.support.waiting import wait_until

TOKENS = 400


@pytest.fixture(scope="module")
def undisturbed(cluster):
    cluster.wait_for("tiny", {"left", "right"})
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda s: s.run(cluster), every_kind_of_stream("tiny", TOKENS)))


@contextlib.contextmanager
def all_running_on_right(fleet, undisturbed):
    """Streams that are under way on "right", and must end as if nothing had happened."""
    streams, used = [stream.again() for stream in undisturbed], fleet.usage()
    with ThreadPoolExecutor(len(streams)) as pool:
        with fleet.served_only_by("tiny", "right", freeze="left"):
            runs = [pool.submit(stream.run, fleet) for stream in streams]
            wait_until(lambda: all(stream.output for stream in streams))
        yield lambda: all(fleet.client.request_stats(s.request_id)["failovers"] for s in streams)
        for run in runs:
            run.result()
    assert [stream.result for stream in streams] == [stream.result for stream in undisturbed]
    for stream in streams:
        stats = fleet.client.request_stats(stream.request_id)
        assert stats["nodes"][0] == "right"
        assert stats["failovers"] >= 1
        assert stats["completion_tokens"] == TOKENS
        used.update({name: stats.get(name, 1) for name in used})
    assert fleet.usage() == used


def test_streams_survive_a_frozen_node_which_delays_nothing_else(fleet, undisturbed):
    with all_running_on_right(fleet, undisturbed) as have_moved, frozen(fleet.processes("right")):
        # Each of these would hang if it asked the frozen node.
        assert httpx.get(f"{fleet.url}/health", trust_env=False).status_code == 200
        with open_channel(fleet.grpc_address) as channel:
            engine_stub(channel).Abort(pb.AbortRequest(request_ids=["unknown"]), timeout=30)
        wait_until(lambda: fleet.workers("tiny")["right"]["state"] == "suspect")
        # Not until they end: Ray would give the node up meanwhile.
        wait_until(have_moved)
    fleet.wait_for("tiny", {"left", "right"})
    wait_until(lambda: fleet.is_idle("tiny"), 20)


def test_streams_survive_a_killed_replica_which_is_replaced(fleet, undisturbed):
    victim, old = fleet.process("right", "worker-tiny"), fleet.workers("tiny")["right"]
    with all_running_on_right(fleet, undisturbed):
        send_signal([victim], signal.SIGKILL)
    fleet.wait_for("tiny", {"left", "right"})
    assert fleet.workers("tiny")["right"]["worker_id"] != old["worker_id"]


def test_streams_survive_a_killed_node_and_a_joining_one_takes_load_until_idle(fleet, undisturbed):
    client = anthropic.Anthropic(base_url=fleet.url, api_key="unused", max_retries=0)
    chat = {
        "model": "tiny",
        "max_tokens": 1,
        "messages": [{"role": "user", "content": "a b " * 40}],
    }
    with fleet.served_only_by("tiny", "right", freeze="left"):
        client.messages.create(**chat)
    fleet.wait_for("tiny", {"left", "right"})
    with all_running_on_right(fleet, undisturbed):
        fleet.kill_node("right")
    wait_until(lambda: "right" in fleet.status()["absent"], 60)
    with client:
        miss = fleet.client.request_stats(client.messages.create(**chat).id)["cache_miss_reason"]
    assert (miss["type"], "right" in miss["detail"]) == ("mac_lost", True)

    assert not fleet.workers("elastic")
    busy = True

    def keep_busy():
        while busy:
            Stream("grpc", "elastic", (5,), {**GREEDY, "max_tokens": 30}).run(fleet)

    with ThreadPoolExecutor(3) as pool:
        load = [pool.submit(keep_busy) for _ in range(3)]
        try:
            fleet.add_node("right", memory_gib=20)
            # The load asks for three replicas, and the head is too small for one.
            fleet.wait_for("elastic", {"left", "right"})
            assert "head" not in fleet.workers("elastic")
        finally:
            busy = False
        for run in load:
            run.result()
    wait_until(lambda: not fleet.workers("elastic"), 120)


def test_a_model_that_cannot_load_or_fit_says_why(fleet):
    with pytest.raises(mlx_fleet.UnavailableError, match="mlx-lm cannot load the model"):
        fleet.client.generate("hello", model="broken")
    reply = httpx.post(
        f"{fleet.url}/v1/completions", json={"model": "huge", "prompt": "a"}, trust_env=False
    )
    assert reply.status_code == 503
    assert "needs 500.0 GiB of memory, and the largest node offers 20.0 GiB" in reply.text
    assert "huge: it needs 500.0 GiB" in fleet.status()["reason"]


def test_conversations_on_two_idle_workers_each_stay_with_their_cache(fleet):
    """A router that ignores the cache sees the same two workers for each, and so misses half."""

    def ask(history):
        output = fleet.client.generate(history, model="tiny", max_tokens=8, ignore_eos=True)
        history += [*output.token_ids, 100]
        (node,) = fleet.client.request_stats(output.request_id)["nodes"]
        return node, output.usage.cached_tokens

    # A burst would not do: how it spreads depends on the speeds that the workers measured.
    conversations = []
    for first, home, away in [(30, "left", "right"), (40, "right", "left")]:
        with fleet.served_only_by("tiny", home, freeze=away):
            for token in range(first, first + 3):
                history = [token] * 1500
                assert ask(history) == (home, 0)
                conversations.append((home, history))
        fleet.wait_for("tiny", {"left", "right"})
    for home, history in conversations * 3:
        known = len(history) - 2
        assert ask(history) == (home, known)


def test_under_ray_a_reader_that_stalls_is_paused_and_loses_nothing(fleet):
    body = {"model": "tiny", "prompt": [5], "n": 16, "max_tokens": 1500, "ignore_eos": True}
    body |= {"logprobs": 20, "stream": True}

    start = fleet.status()["generated_tokens"]
    url = f"{fleet.url}/v1/completions"
    with httpx.stream("POST", url, json=body, trust_env=False, timeout=120) as response:
        fleet.wait_until_paused("tiny")
        made = fleet.status()["generated_tokens"] - start
        assert made < 20_000
        # Each token's offset follows from the one before, up to and past the pause.
        ends, count, lines = [None] * 16, 0, filter(None, response.iter_lines())
        while count < made + 200:
            for choice in json.loads(next(lines).removeprefix("data: "))["choices"]:
                if offsets := (choice["logprobs"] or {}).get("text_offset"):
                    assert ends[choice["index"]] in (None, offsets[0])
                    ends[choice["index"]] = offsets[0] + len(choice["text"])
                    count += len(offsets)


def test_a_worker_drops_the_streams_of_an_ingress_that_has_gone_silent(fleet):
    endless = Stream("grpc", "tiny", (5,), {**GREEDY, "max_tokens": 16_000})
    workers = [fleet.process(node, "worker-tiny") for node in ("left", "right")]
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(endless.run, fleet)
        wait_until(lambda: endless.output)
        with frozen([fleet.process("head", "ingress")]):
            wait_until(lambda: all(worker.cpu_percent(0.5) < 10 for worker in workers), 25)
        wait_until(lambda: fleet.client.request_stats(endless.request_id)["failovers"])
        fleet.client.abort(endless.request_id)
        assert run.result().finish_reason == "abort"


async def test_a_second_router_serves_from_the_same_workers_and_its_demand_counts(fleet):
    """It runs in this process, and has only the state store in common with the ingress."""
    runtime = RayRuntime("mlx-fleet", object, "")
    router = Router(runtime.connect, None)

    async def follow():
        await asyncio.to_thread(runtime.store.write_demand, router.demand([], []))
        await router.apply(await asyncio.to_thread(runtime.store.read_table))

    await follow()
    following = repeat(follow, 0.2)
    try:
        wait_until(lambda: not fleet.workers("elastic"), 120)
        _, digest = runtime.store.read_table().spec.models["elastic"].serving.key
        request = GenerateRequest(
            "id", "elastic", (5, 6), 12, SamplingParams(temperature=0), revision_digest=digest
        )
        output = await collect(router, request)
        expected = await fleet.client.generate_async(
            [5, 6], model="elastic", max_tokens=12, **GREEDY
        )
        assert output.tokens == expected.token_ids
    finally:
        following.cancel()
        await router.close()
