"""KV transfer between two real engines."""

import asyncio
import dataclasses
import time
import weakref

import pytest

from servicer.engine.kv_transfer import loader, store
from servicer.engine.model_runner.runner import ModelRunner
from servicer.protocol.errors import MigrationError
from servicer.protocol.kv_transfer import KVPeer
from servicer.protocol.sampling import SamplingParams
from tests.support.engines import (
    KINDS,
    Output,
    collect,
    is_idle,
    on_core,
    random_prompt,
    reference,
    running_engine,
    token_request,
)
from tests.support.waiting import until

PROMPT = random_prompt(300, seed=1)


@pytest.fixture(autouse=True)
def small_kv_chunks(monkeypatch):
    monkeypatch.setattr(store, "MAX_KV_CHUNK_TOKENS", 64)


class FaultyConnector:
    """A KVConnector to an engine, which awaits `on_third` before it reads the third KV chunk."""

    def __init__(self, engine, on_third):
        self.matched_tokens = engine.kv_store.matched_tokens
        self._read = engine.kv_store.read
        self._on_third = on_third
        self.reads = 0

    async def read(self, prefix, position):
        self.reads += 1
        if self.reads == 3:
            await self._on_third()
        return await self._read(prefix, position)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_migrated_stream_continues_without_computing_anything_twice(
    tiny_model, kind, monkeypatch
):
    request = token_request(PROMPT, 10_000, SamplingParams(seed=3))
    async with (
        running_engine(tiny_model(kind)) as first,
        running_engine(tiny_model(kind)) as second,
    ):
        before = Output()
        with pytest.raises(MigrationError):
            await collect(first, request, into=before, must_migrate=lambda: bool(before.tokens))
        request = dataclasses.replace(request, max_tokens=len(before.tokens) + 8)
        with monkeypatch.context() as patch:
            patch.setattr("servicer.engine.model_runner.runner.ModelRunner._prefill", None)
            moved = dataclasses.replace(request, resumed=tuple(before.tokens))
            after = await collect(second, moved, kv_peer=KVPeer("first", first.kv_store))
        # A next turn that renders the reply differently hits too.
        assert (await collect(second, token_request((*PROMPT[:-1], 1, 2)))).cached_tokens == 299
        await first.flush_cache()
        assert before.tokens + after.tokens == (await collect(first, request)).tokens


async def test_a_prefix_is_loaded_from_a_row_that_still_runs(tiny_model):
    async with running_engine(tiny_model()) as first, running_engine(tiny_model()) as second:
        stream = first.generate(token_request(PROMPT, 10_000, SamplingParams()))
        while not (await anext(stream)).tokens:
            pass
        prompt = (*PROMPT[:250], 5, 6)
        output = await collect(
            second, token_request(prompt), kv_peer=KVPeer("first", first.kv_store)
        )
        await stream.aclose()
    assert (output.cached_tokens, output.tokens) == (250, reference(tiny_model(), prompt, 12)[0])


@pytest.mark.parametrize(("kind", "kept"), [("plain", 128), ("recurrent", 0)])
async def test_a_fetch_that_fails_stalls_or_finds_nothing_falls_back_to_prefill(
    tiny_model, kind, kept, monkeypatch
):
    monkeypatch.setattr(loader, "ANSWER_S", 1.5)

    async def fail():
        raise ConnectionError

    async def stall():
        await asyncio.Event().wait()

    expected = reference(tiny_model(kind), PROMPT, 12)[0]
    async with (
        running_engine(tiny_model(kind)) as first,
        running_engine(tiny_model(kind)) as second,
    ):
        await collect(first, token_request(PROMPT))
        for fault in (fail, stall, first.flush_cache):
            await second.flush_cache()
            kv_peer = KVPeer(fault.__name__, FaultyConnector(first, fault))
            output = await collect(second, token_request(PROMPT), kv_peer=kv_peer)
            assert (output.cached_tokens, output.tokens) == (kept, expected)


@pytest.mark.parametrize(("computing_s", "reads"), [(1e6, [5, 10]), (1e-9, [1, 1])])
async def test_a_link_is_used_only_while_it_is_measured_to_be_faster(
    tiny_model, computing_s, reads, monkeypatch
):
    monkeypatch.setattr(loader, "MEASURED_BYTES", 0)
    monkeypatch.setattr(loader, "prefill_seconds", lambda *arguments: computing_s)
    async with running_engine(tiny_model()) as first, running_engine(tiny_model()) as second:
        expected = await collect(first, token_request(PROMPT))
        link = FaultyConnector(first, lambda: asyncio.sleep(0))
        for count in reads:
            await second.flush_cache()
            output = await collect(second, token_request(PROMPT), kv_peer=KVPeer("first", link))
            assert (output.tokens, link.reads) == (expected.tokens, count)


async def test_a_large_state_snapshot_is_fetched_to_the_end_since_the_spans_are_no_use_without(
    tiny_model, monkeypatch
):
    folder = tiny_model("recurrent")
    async with running_engine(folder) as first, running_engine(folder) as second:
        await collect(first, token_request(PROMPT))
        # The link is only just faster than computing.
        rate = 1.1 * second.kv_store.capabilities.cost.state_bytes(0, 299) / 299
        monkeypatch.setattr(loader, "prefill_seconds", lambda speed, start, end: end - start)
        monkeypatch.setattr(loader.LinkSpeeds, "bytes_per_s", lambda speeds, name: rate)
        output = await collect(
            second, token_request(PROMPT), kv_peer=KVPeer("first", first.kv_store)
        )
    assert output.cached_tokens == 299


@pytest.mark.parametrize(("kind", "on_disk"), [("plain", 192), ("recurrent", 200)])
async def test_only_what_the_disk_lacks_is_fetched(
    tiny_model, kind, on_disk, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tiny_model(kind)
    async with running_engine(folder) as first:
        expected = await collect(first, token_request(PROMPT))
        for prompt, kv_peer in ((PROMPT[:201], None), (PROMPT, KVPeer("first", first.kv_store))):
            async with running_engine(folder, disk_cache_size="1GB") as second:
                output = await collect(second, token_request(prompt), kv_peer=kv_peer)
    load = second.status().load
    assert (load.tokens_from_disk, load.tokens_from_workers) == (on_disk, 299 - on_disk)
    assert output.tokens == expected.tokens


@pytest.mark.parametrize("kind", KINDS)
async def test_a_worker_shares_kv_cache_only_for_the_same_cache_salt(tiny_model, kind):
    async with (
        running_engine(tiny_model(kind)) as first,
        running_engine(tiny_model(kind)) as second,
    ):
        await collect(first, token_request(PROMPT, cache_salt="ann"))
        requests = [token_request(PROMPT, cache_salt=salt) for salt in ("", "bob", "ann")]
        outputs = [
            await collect(second, r, kv_peer=KVPeer("first", first.kv_store)) for r in requests
        ]
    assert [output.cached_tokens for output in outputs] == [0, 0, 299]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_restore_from_disk_holds_at_most_two_kv_chunks_while_the_engine_is_slow(
    tiny_model, kind, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    prompt, alive, counts = random_prompt(1000, seed=1), [], []
    async with running_engine(tiny_model(kind), disk_cache_size="1GB") as engine:
        expected = await collect(engine, token_request(prompt))

    async def read(connector, *arguments, original=store.DiskConnector.read):
        kv_chunk = await original(connector, *arguments)
        alive.append(weakref.ref(kv_chunk.buffers[0]))
        counts.append(sum(buffer() is not None for buffer in alive))
        return kv_chunk

    def slowly(runner, *arguments, original=ModelRunner._restore):
        time.sleep(0.02)
        original(runner, *arguments)

    monkeypatch.setattr(store.DiskConnector, "read", read)
    monkeypatch.setattr(ModelRunner, "_restore", slowly)
    async with running_engine(tiny_model(kind), disk_cache_size="1GB") as engine:
        # A request that leaves in mid-restore must not keep the others from theirs.
        leaving = asyncio.create_task(collect(engine, token_request(prompt)))
        await until(lambda: len(counts) > 2)
        leaving.cancel()
        await until(lambda: is_idle(engine))
        await on_core(engine, lambda core: core.scheduler.flush_cache())
        alive.clear()
        output = await collect(engine, token_request(prompt))
    assert output.tokens == expected.tokens
    assert (output.cached_tokens > 990, len(alive) > 14, max(counts)) == (True, True, 2)
