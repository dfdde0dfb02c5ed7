import asyncio

import numpy as np
import pytest

from servicer.engine.prefix_cache import Entry, PrefixCache
from tests.support.engines import (
    KINDS,
    collect,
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
        assert await engine.flush_cache() > 0
        assert (await collect(engine, token_request(SYSTEM))).cached_tokens == 0
    async with running_engine(tiny_model(), prefix_cache_size=0) as engine:
        await collect(engine, token_request(SYSTEM))
        assert (await collect(engine, token_request(SYSTEM))).cached_tokens == 0


def tokens(*values):
    return np.array(values, np.int32)


def test_a_hit_saves_an_entry_from_eviction():
    cache = PrefixCache(rewindable=True)
    for first in (1, 2, 3):
        cache.store(Entry(tokens(first, 0), f"state {first}", 10), limit_bytes=30)
    assert cache.look_up(tokens(1, 5)) == ("state 1", 1)
    cache.store(Entry(tokens(4, 0), "state 4", 10), limit_bytes=30)
    assert [cache.peek(tokens(first, 0)) for first in (1, 2, 3, 4)] == [2, 0, 2, 2]
    assert cache.nbytes == 30


@pytest.mark.parametrize(("rewindable", "hit", "nbytes"), [(True, 3, 20), (False, 2, 30)])
def test_a_longer_entry_replaces_its_prefix_only_if_it_can_be_rewound(rewindable, hit, nbytes):
    cache = PrefixCache(rewindable=rewindable)
    cache.store(Entry(tokens(1, 2), "short", 10), limit_bytes=100)
    cache.store(Entry(tokens(1, 2, 3, 4), "long", 20), limit_bytes=100)
    assert (cache.peek(tokens(1, 2, 3, 9)), cache.nbytes) == (hit, nbytes)
