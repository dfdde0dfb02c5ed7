"""Prefix caching on the real engine."""

import asyncio

import pytest

from servicer.engine.core import EngineCore
from tests.support.engines import (
    KINDS,
    collect,
    on_core,
    random_prompt,
    reference,
    running_engine,
    token_request,
)
from tests.support.tiny_models import WINDOW

SYSTEM = random_prompt(5 * WINDOW, seed=1)


async def run_and_check(engine, folder, prompt, **fields):
    output = await collect(engine, token_request(prompt, **fields))
    assert output.tokens == reference(folder, prompt, 12)[0]
    return output


@pytest.mark.parametrize("kind", KINDS)
async def test_repeats_and_later_turns_hit_and_equal_the_cold_answer(tiny_model, kind):
    folder = tiny_model(kind)
    prompt = SYSTEM + random_prompt(30, seed=2)
    boundaries = (len(SYSTEM), len(prompt) - 4)
    async with running_engine(folder) as engine:
        cold = await run_and_check(engine, folder, prompt, boundaries=boundaries)
        repeat = await run_and_check(engine, folder, prompt)
        turn = await run_and_check(engine, folder, (*prompt, *cold.tokens, 9, 8, 7))
        # Templates often write the last reply differently once it is history.
        rewritten = await run_and_check(engine, folder, (*prompt[:-4], 1, 2, 1, 2, 1))
        stranger = await run_and_check(engine, folder, (*SYSTEM, 1, 1, 1))
    assert cold.cached_tokens == 0
    assert repeat.cached_tokens == len(prompt) - 1
    assert turn.cached_tokens == len(prompt) + 11
    assert rewritten.cached_tokens == len(prompt) - 4
    assert stranger.cached_tokens == len(SYSTEM)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("chunk_s", [1e-6, 5])
async def test_a_burst_shares_one_prefill(tiny_model, kind, chunk_s):
    folder = tiny_model(kind)
    prompts = [(*SYSTEM, 10 + n, *random_prompt(5 + n, seed=n)) for n in range(6)]
    async with running_engine(folder, prefill_chunk_s=chunk_s) as engine:
        runs = [run_and_check(engine, folder, p, boundaries=(len(SYSTEM),)) for p in prompts]
        outputs = await asyncio.gather(*runs)
    assert sorted(output.cached_tokens for output in outputs) == [0] + [len(SYSTEM)] * 5


@pytest.mark.parametrize("kind", KINDS)
async def test_identical_prompts_share_one_prefill(tiny_model, kind):
    folder, prompt = tiny_model(kind), random_prompt(6, seed=3)
    async with running_engine(folder) as engine:
        outputs = await asyncio.gather(*(run_and_check(engine, folder, prompt) for _ in range(4)))
    assert sorted(output.cached_tokens for output in outputs) == [0, 5, 5, 5]


async def test_a_flushed_or_disabled_cache_gives_no_hit(tiny_model):
    async with running_engine(tiny_model()) as engine:
        await collect(engine, token_request(SYSTEM))
        cost = await on_core(engine, lambda core: core.capabilities.cost)
        assert await engine.flush_cache() == (len(SYSTEM) + 11) * cost.span_bytes
        assert (await collect(engine, token_request(SYSTEM))).cached_tokens == 0
    async with running_engine(tiny_model(), prefix_cache_size=0) as engine:
        await collect(engine, token_request(SYSTEM))
        assert (await collect(engine, token_request(SYSTEM))).cached_tokens == 0


async def test_twenty_prompts_with_one_prefix_hold_it_once(tiny_model):
    prefix = random_prompt(1000, seed=4)
    async with running_engine(tiny_model()) as engine:
        for number in range(20):
            await collect(engine, token_request((*prefix, 10 + number, 3), 4))
        await on_core(engine, EngineCore.step)
        held = await on_core(
            engine, lambda core: core.executor.nbytes / core.capabilities.cost.span_bytes
        )
    assert held == 1000 + 20 * 5


@pytest.mark.parametrize("kind", KINDS)
async def test_only_requests_with_the_same_cache_salt_reuse_each_others_kv_cache(tiny_model, kind):
    folder, salts = tiny_model(kind), ["", "ann", "bob"]

    async def cached_tokens(salt):
        return (await run_and_check(engine, folder, SYSTEM, cache_salt=salt)).cached_tokens

    async with running_engine(folder) as engine:
        # In a burst, rows copy from each other. Later they copy from the tree.
        burst = await asyncio.gather(*map(cached_tokens, salts * 2))
        later = [await cached_tokens(salt) for salt in [*salts, "cy"]]
    assert burst == [0] * 3 + [len(SYSTEM) - 1] * 3
    assert later == [len(SYSTEM) - 1] * 3 + [0]
