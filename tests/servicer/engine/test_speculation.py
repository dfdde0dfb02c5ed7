"""Speculative decoding on the real engine. It changes how soon tokens come, and never which."""

import asyncio
import random

import pytest

from servicer.config import ModelConfig
from servicer.engine.async_engine import AsyncEngine
from servicer.protocol.errors import UnavailableError
from servicer.protocol.sampling import SamplingParams
from tests.support.engines import (
    KINDS,
    always_draft,
    collect,
    on_core,
    random_prompt,
    running_engine,
    token_request,
)
from tests.support.mixed_requests import random_request
from tests.support.tiny_models import write_tiny_model, write_tokenizer


@pytest.mark.parametrize("kind", [*KINDS, "latent"])
@pytest.mark.parametrize("source", ["lookup", "draft model"])
async def test_random_mixed_batches_give_the_same_tokens_with_and_without_drafts(
    tiny_model, kind, source, monkeypatch
):
    always_draft(monkeypatch)
    folder, chance = tiny_model(kind), random.Random(f"{kind} {source}")
    requests = [random_request(chance) for _ in range(10)]
    leaves = [chance.choice([None, None, None, 3]) for _ in requests]
    async with running_engine(folder) as engine:
        expected = await asyncio.gather(*(collect(engine, request) for request in requests))
    # The model drafts for itself, and errs where penalties and grammars come in.
    settings = {"draft_model": str(folder)} if source == "draft model" else {}
    async with running_engine(folder, speculation=True, max_batch_size=4, **settings) as engine:
        runs = [collect(engine, r, leave_after=n) for r, n in zip(requests, leaves, strict=True)]
        outputs = await asyncio.gather(*runs)
        # The states that verifying left in the cache are right too.
        halves = [(r, o.tokens) for r, o in zip(requests, expected, strict=True) if not r.grammar]
        turns = [token_request((*r.prompt, *r.resumed, *t), 2, logprobs=0) for r, t in halves]
        warm = await asyncio.gather(*(collect(engine, turn) for turn in turns))
        assert await on_core(
            engine, lambda core: core.executor.nbytes <= core.scheduler.load().kv_bytes
        )
        await engine.flush_cache()
        cold = await asyncio.gather(*(collect(engine, turn) for turn in turns))
    for output, plain, leaves_after in zip(
        outputs + warm, expected + cold, leaves + [None] * len(warm), strict=True
    ):
        count = len(output.tokens) if leaves_after else None
        assert output.tokens == plain.tokens[:count]
        assert [entry.logprob for entry in output.logprobs] == pytest.approx(
            [entry.logprob for entry in plain.logprobs[:count]], abs=1e-3
        )
    assert sum(output.drafted for output in expected) == 0
    assert 10 < sum(o.accepted for o in outputs) < sum(o.drafted for o in outputs)


@pytest.mark.parametrize("vocab_size", [512, 600])
async def test_a_draft_model_proposes_sampled_tokens_and_may_have_another_number_of_logits(
    tmp_path, tiny_model, vocab_size, monkeypatch
):
    always_draft(monkeypatch)
    folder = write_tiny_model(tmp_path, vocab_size=1112 - vocab_size)
    draft = write_tiny_model(tmp_path / "draft", "sliding", vocab_size=vocab_size)
    request = token_request(
        (*random_prompt(600, 0), 1111 - vocab_size), 30, SamplingParams(5, seed=1)
    )
    async with running_engine(folder, speculation=True, draft_model=str(draft)) as engine:
        drafted = await collect(engine, request)
    async with running_engine(folder) as engine:
        assert drafted.tokens == (await collect(engine, request)).tokens
    assert drafted.accepted > 10


async def test_a_draft_model_with_another_tokenizer_is_refused(tmp_path, tiny_model):
    write_tokenizer(write_tiny_model(tmp_path), corpus="Words of quite another tongue. " * 9)
    engine = AsyncEngine(
        ModelConfig(model=str(tiny_model()), draft_model=str(tmp_path)), worker_id=""
    )
    with pytest.raises(UnavailableError, match="does not have the tokenizer of"):
        await engine.start()
