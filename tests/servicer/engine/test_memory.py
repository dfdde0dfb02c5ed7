"""The engine's real memory use, against its KV budget and memory limit."""

import asyncio
import gc
import sys

import mlx.core as mx
import numpy as np
import psutil
import pytest

from servicer.config import ModelConfig
from servicer.engine import core_thread
from servicer.engine.async_engine import AsyncEngine
from servicer.engine.model_runner import device
from servicer.engine.model_runner.patches import install_patches
from servicer.engine.model_runner.runner import ModelRunner
from servicer.engine.scheduler.capabilities import GROWTH_TOKENS, KvCost
from servicer.engine.scheduler.output import StartSequence
from servicer.engine.scheduler.sequence import Sequence
from servicer.models.footprint import PROCESS_BYTES
from servicer.protocol.errors import ContextLengthError, UnavailableError
from tests.support.encoders import write_encoder
from tests.support.engines import (
    KINDS,
    collect,
    on_core,
    random_prompt,
    reference_model,
    running_engine,
    together,
    token_request,
)
from tests.support.tiny_models import write_tiny_model
from tests.support.waiting import until

# Two layers of two heads of 16 float32 values, for keys and for values.
PLAIN_COST = KvCost(2 * 2 * 16 * 4 * 2)


@pytest.mark.parametrize("kind", [*KINDS, "latent"])
async def test_a_mixed_load_under_a_tiny_budget_is_right_and_within_it(
    tiny_model, kind, monkeypatch
):
    async with running_engine(tiny_model(kind)) as engine:
        cost = await on_core(engine, lambda core: core.capabilities.cost)
    budget = 3 * cost.row_bytes(40 + GROWTH_TOKENS)
    used, starts, original = [], [], ModelRunner.run

    def watched(executor, step):
        result = original(executor, step)
        used.append(executor.nbytes)
        starts.extend(op.sequence for op in step.cache_ops if isinstance(op, StartSequence))
        return result

    monkeypatch.setattr(ModelRunner, "run", watched)
    work = [(20, 300), (22, 300), (24, 300), (280, 10), (3, 30), (50, 5), (120, 20)]
    prompts = [random_prompt(length, seed=length) for length, _ in work]
    async with running_engine(tiny_model(kind), kv_cache_budget=budget) as engine:
        requests = [token_request(p, count) for p, (_, count) in zip(prompts, work, strict=True)]
        outputs = await together(engine, requests)
    for prompt, (_, count), output in zip(prompts, work, outputs, strict=True):
        logits = reference_model(tiny_model(kind))(mx.array([[*prompt, *output.tokens[:-1]]]))
        assert output.tokens == logits[0, -count:].argmax(axis=-1).tolist()
    assert engine.status().load.preemptions == len(starts) - len(set(starts)) > 0
    assert budget / 2 < max(used) <= budget


async def test_a_prompt_that_can_never_fit_is_refused_and_an_output_stops_at_the_budget(tiny_model):
    budget = PLAIN_COST.row_bytes(40 + GROWTH_TOKENS)
    async with running_engine(tiny_model(), kv_cache_budget=budget) as engine:
        with pytest.raises(ContextLengthError, match=f"50 tokens need 157,184 bytes.*{budget:,}"):
            await collect(engine, token_request(random_prompt(50, seed=0)))
        with pytest.raises(ContextLengthError):
            await collect(engine, token_request(random_prompt(40, seed=0), 0, prompt_logprobs=0))
        output = await collect(engine, token_request(random_prompt(30, seed=0), 100))
    assert (len(output.tokens), output.finish) == (10, "length")


async def test_a_budget_that_holds_no_request_fails_the_load(tiny_model):
    with pytest.raises(UnavailableError, match="Raise kv_cache_budget"):
        async with running_engine(tiny_model(), kv_cache_budget="10KB"):
            pass


@pytest.mark.parametrize("write", [write_tiny_model, write_encoder])
async def test_weights_that_the_memory_limit_does_not_hold_fail_the_load(tmp_path, write):
    folder = write(tmp_path)
    size = sum(tensor.nbytes for tensor in mx.load(str(folder / "model.safetensors")).values())
    engine = AsyncEngine(ModelConfig(model=str(folder)), worker_id="test")
    engine.set_memory_limits(memory_limit := size + PROCESS_BYTES - 1)
    with pytest.raises(
        UnavailableError, match=f"take {size:,} bytes.*may use {memory_limit:,} here"
    ):
        await engine.start()


async def test_the_budget_and_the_pool_follow_the_memory_limit(tiny_model):
    async with running_engine(tiny_model()) as engine:
        for memory_limit in (8 << 30, 500 << 20, 1 << 30):
            engine.set_memory_limits(memory_limit)
            await until(
                lambda memory_limit=memory_limit: (
                    engine.memory_held == engine._thread.memory_held == (memory_limit,)
                )
            )
            mx.set_cache_limit(pool := mx.set_cache_limit(0))
            budget = engine.status().load.kv_budget_bytes
            assert (
                0.7 * (memory_limit - PROCESS_BYTES)
                < budget + pool
                < 0.75 * (memory_limit - PROCESS_BYTES)
            )
        engine.set_memory_limits(1)
        await until(lambda: engine.memory_held == engine.min_memory)
        assert (await collect(engine, token_request([5], 2))).finish == "length"


def add(core, length, count, seed):
    prompt, updates = random_prompt(length, seed), []
    core.add(Sequence(token_request(prompt, count), np.array(prompt, np.int32), [], updates.append))
    return updates


async def test_short_rows_beside_a_long_one_never_copy_it_and_attend_only_to_their_own_tokens(
    tmp_path, monkeypatch
):
    install_patches()
    attention = mx.fast.scaled_dot_product_attention
    attended, original = [], attention.original

    def counting(queries, keys, values, **options):
        attended.append(keys.shape[0] * keys.shape[2])
        return original(queries, keys, values, **options)

    def measure(core):
        add(core, 16_000, 100, seed=0)
        while not core.scheduler.running:
            core.step()
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        chats = [add(core, 20, 40, seed) for seed in range(1, 32)]
        while len(core.scheduler.running) < 32:
            core.step()
        attended.clear()
        core.step()
        in_one_step = sum(attended)
        while not all(updates[-1].finish for updates in chats):
            core.step()
        core.step()
        return in_one_step, (mx.get_peak_memory() - before) / core.capabilities.cost.span_bytes

    # One layer's attention is not needed for a prefill, which is then quick.
    folder = write_tiny_model(tmp_path, num_hidden_layers=1, head_dim=64, num_key_value_heads=4)
    monkeypatch.setattr(attention, "original", counting)
    async with running_engine(folder) as engine:
        gc.collect()
        in_one_step, peak_in_tokens = await on_core(engine, measure)
    assert 16_000 + 31 * 20 < in_one_step < 16_100 + 31 * 60
    assert 31 * 60 <= peak_in_tokens < 31 * GROWTH_TOKENS


async def test_a_conversation_moves_between_its_row_and_the_cache_without_being_held_twice(
    tmp_path,
):
    def peak_over_row(core):
        before = mx.get_active_memory()
        for turn, length in enumerate((3000, 3004)):
            add(core, length, 2, seed=0)
            while core.scheduler.has_work:
                if core.scheduler.running and not turn:
                    mx.reset_peak_memory()
                core.step()
            if not turn:
                assert core.scheduler.prefix_cache.nbytes
        return (mx.get_peak_memory() - before) / core.capabilities.cost.row_bytes(3000)

    folder = write_tiny_model(tmp_path, num_hidden_layers=16, num_attention_heads=2)
    budget = 8 * PLAIN_COST.row_bytes(3300)
    async with running_engine(folder, kv_cache_budget=budget, prefill_chunk_s=1e-6) as engine:
        gc.collect()
        assert 1 <= await on_core(engine, peak_over_row) < 1.5


async def test_memory_stays_flat_over_a_long_answer_of_a_recurrent_model(tmp_path, request):
    # A lazy part of the cache costs 4 bytes a token, which on Metal is a buffer a token. It takes
    # two recurrent layers and a prompt of one token to have such a part.
    layers = {"num_hidden_layers": 3, "full_attention_interval": 3, "mlp_only_layers": [0, 1, 2]}
    narrow = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 4}
    folder = write_tiny_model(tmp_path, "recurrent", **layers, **narrow)

    def bytes_outside_the_cache(core):
        mx.synchronize()
        return mx.get_active_memory() - core.executor.nbytes

    gc.collect()
    samples, count = [], 0
    async with running_engine(folder) as engine:
        # A buffer from the pool may be larger than was asked for, by more than the leak.
        pool = mx.set_cache_limit(0)
        request.addfinalizer(lambda: mx.set_cache_limit(pool))
        mx.clear_cache()
        async for update in engine.generate(token_request((5,), 1000)):
            count += len(update.tokens)
            if count // 100 > len(samples) and not update.finish:
                measure = engine._thread.call(bytes_outside_the_cache)
                samples.append(await asyncio.wrap_future(measure))
    assert count == 1000
    assert len(samples) >= 8
    assert max(samples) - samples[0] < 1600


async def test_on_a_stand_in_for_metal_the_wired_limit_is_set_once_and_never_lowered(
    tiny_model, monkeypatch
):
    limits = []
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 1 << 32})
    monkeypatch.setattr(mx, "set_wired_limit", lambda n: limits.append(n) or 0)
    monkeypatch.setattr(mx, "set_cache_limit", lambda n: None)
    monkeypatch.setattr(device, "_wired", {})
    async with running_engine(tiny_model()) as engine:
        await collect(engine, token_request(random_prompt(8, seed=0)))
    weights = mx.load(str(tiny_model() / "model.safetensors")).values()
    assert limits == [sum(tensor.nbytes for tensor in weights) + (64 << 20)]


@pytest.mark.parametrize(("choice", "wired"), [("weights", 30_300), ("all", 40_000), ("none", 0)])
def test_on_a_stand_in_for_metal_the_chosen_memory_is_wired(monkeypatch, choice, wired):
    calls = {}
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(
        mx, "device_info", lambda: {"max_recommended_working_set_size": 40_000 << 20}
    )
    monkeypatch.setattr(mx, "set_wired_limit", lambda n: calls.update(wired=n))
    monkeypatch.setattr(device, "_wired", {})
    device.wire_memory("first", choice, weight_bytes=20_000 << 20)
    device.wire_memory("second", choice, weight_bytes=10_000 << 20)
    assert calls == {"wired": wired << 20}


@pytest.mark.parametrize("has_gpu", [True, False])
async def test_a_gpu_is_kept_warm_after_a_request_for_a_bounded_time(
    tiny_model, monkeypatch, has_gpu
):
    ticks = []
    monkeypatch.setattr(core_thread, "TICK_S", 0.01)
    monkeypatch.setattr(core_thread, "RELEASE_BUFFERS_AFTER_S", 0)
    monkeypatch.setattr(core_thread, "KEEP_WARM_S", 0)
    monkeypatch.setattr(device, "keep_warm", lambda run=device.keep_warm: ticks.append(run()))
    async with running_engine(tiny_model()) as engine:
        monkeypatch.setattr(device, "has_gpu", lambda: has_gpu)
        monkeypatch.setattr(core_thread, "KEEP_WARM_S", 600)
        await collect(engine, token_request([5, 6]))
        await (until(lambda: len(ticks) > 3) if has_gpu else asyncio.sleep(0.1))
        monkeypatch.setattr(core_thread, "KEEP_WARM_S", 0)
        await on_core(engine, lambda core: None)
        count = len(ticks)
        await asyncio.sleep(0.1)
    assert len(ticks) == count
    assert bool(ticks) == has_gpu


@pytest.mark.skipif(sys.platform != "linux", reason="Metal's buffers are not in the resident size")
def test_a_released_pool_leaves_the_process_even_between_live_buffers(request):
    limit = mx.set_cache_limit(1 << 30)
    request.addfinalizer(lambda: mx.set_cache_limit(limit))
    # glibc maps no block of this size on its own, so each lies in the heap.
    mx.eval(buffers := [mx.full(25_000, float(n)) for n in range(2000)])
    del buffers[::2]
    mx.synchronize()
    before = psutil.Process().memory_info().rss
    device.release_pool()
    assert mx.get_cache_memory() == 0
    assert before - psutil.Process().memory_info().rss > 50e6
