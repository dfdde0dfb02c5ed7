"""Decoding on the real engine, against mlx-lm's own generator."""

import asyncio
import dataclasses
import json
import re

import llguidance
import mlx.core as mx
import numpy as np
import pytest

from servicer.config import ModelConfig
from servicer.engine.scheduler import buckets
from servicer.processing.served_model import open_model
from servicer.protocol.errors import InvalidRequestError
from servicer.protocol.sampling import SamplingParams
from tests.support.engines import (
    KINDS,
    Output,
    collect,
    is_idle,
    random_prompt,
    reference,
    reference_model,
    running_engine,
    together,
    token_request,
)
from tests.support.tiny_models import EOS, write_tiny_model
from tests.support.waiting import until

SEEDED = SamplingParams(0.9, 0.95, 50, 0.01, 1.2, 0.3, 0.2, {7: 2.0}, seed=11)


def assert_matches_mlx_lm(folder, prompt, output):
    tokens, rows = reference(folder, prompt, len(output.tokens))
    assert output.tokens == tokens
    for entry, row in zip(output.logprobs, rows, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token], abs=1e-3)
        assert [value for _, value in entry.top] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [1, 2, 70])
async def test_a_lone_greedy_request_equals_mlx_lm(tiny_model, kind, length):
    prompt = random_prompt(length, seed=length)
    async with running_engine(tiny_model(kind), prefill_chunk_s=1e-6) as engine:
        output = await collect(engine, token_request(prompt, 24, logprobs=3))
    assert (len(output.tokens), output.finish) == (24, "length")
    assert_matches_mlx_lm(tiny_model(kind), prompt, output)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("chunk_s", [1e-6, 5])
async def test_staggered_mixed_and_partly_cancelled_batches_equal_mlx_lm(tiny_model, kind, chunk_s):
    prompts = [random_prompt(n, seed=n) for n in (5, 40, 1, 90, 11, 12, 13, 38, 36, 2)]
    async with running_engine(tiny_model(kind), prefill_chunk_s=chunk_s) as engine:
        first = Output()
        noise = token_request(random_prompt(9, seed=0), 10_000, SEEDED)
        background = asyncio.create_task(collect(engine, noise, into=first))

        async def run(index, prompt):
            await until(lambda: len(first.tokens) > index // 4)
            request = token_request(prompt, 10 + 3 * index, logprobs=3)
            return await collect(engine, request, leave_after=2 if index % 3 == 0 else None)

        outputs = await asyncio.gather(*(run(*item) for item in enumerate(prompts)))
        background.cancel()
        await until(lambda: is_idle(engine))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches_mlx_lm(tiny_model(kind), prompt, output)


@pytest.mark.parametrize("kind", [*KINDS, "latent"])
async def test_rows_whose_buckets_merge_split_grow_and_shrink_equal_mlx_lm(
    tiny_model, kind, monkeypatch
):
    monkeypatch.setattr(buckets, "FREE_PADDING_TOKENS", 4)
    monkeypatch.setattr(buckets, "SPLIT_SLACK", 1)
    plans, plan = set(), buckets.BucketPlanner.plan

    def watched(*arguments):
        planned = plan(*arguments)
        plans.add(tuple((len(own.sequences), own.capacity) for own in planned))
        return planned

    work = [(17, 4), (9, 50), (12, 9), (200, 30), (5, 270), (8, 60), (60, 260), (120, 7), (140, 20)]
    requests = [token_request(random_prompt(n, seed=n), count, logprobs=3) for n, count in work]
    async with running_engine(tiny_model(kind), prefill_chunk_s=60) as engine:
        monkeypatch.setattr(buckets.BucketPlanner, "plan", watched)
        outputs = await together(engine, requests)
    assert {len(own) for own in plans} >= {1, 2, 3}
    for request, output in zip(requests, outputs, strict=True):
        assert_matches_mlx_lm(tiny_model(kind), request.prompt, output)


async def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_resumed(tiny_model):
    request = token_request(random_prompt(20, seed=1), 30, SEEDED)
    others = [
        token_request(random_prompt(n, seed=n), 40, dataclasses.replace(SEEDED, seed=n))
        for n in (3, 50)
    ]
    other_seed = dataclasses.replace(request, sampling=dataclasses.replace(SEEDED, seed=12))
    async with running_engine(tiny_model()) as engine:
        alone = await collect(engine, request)
        batch = await asyncio.gather(*(collect(engine, r) for r in (*others, other_seed, request)))
        await engine.flush_cache()
        resumed = dataclasses.replace(request, resumed=tuple(alone.tokens[:13]))
        rest = await collect(engine, resumed)
    assert batch[-1].tokens == alone.tokens != batch[-2].tokens
    assert rest.tokens == alone.tokens[13:]


async def test_a_stop_token_ends_the_output_and_is_its_last_token(tiny_model):
    prompt = random_prompt(8, seed=2)
    tokens, _ = reference(tiny_model(), prompt, 6)
    async with running_engine(tiny_model()) as engine:
        output = await collect(engine, token_request(prompt, stop_token_ids=frozenset({tokens[5]})))
    assert (output.tokens, output.finish) == (tokens[: tokens.index(tokens[5]) + 1], "stop")


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_prompt_logprobs_are_computed_even_when_the_prompt_is_cached(tiny_model, max_tokens):
    prompt = random_prompt(150, seed=3)
    logits = reference_model(tiny_model())(mx.array([prompt]))[0]
    expected = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    async with running_engine(tiny_model()) as engine:
        await collect(engine, token_request(prompt, 1))
        output = await collect(engine, token_request(prompt, max_tokens, prompt_logprobs=1))
    assert (len(output.tokens), output.finish) == (max_tokens, "length")
    assert [entry.logprob for entry in output.prompt_logprobs] == pytest.approx(
        expected[range(149), prompt[1:]], abs=1e-3
    )
    assert [e.top[0][0] for e in output.prompt_logprobs] == expected[:-1].argmax(-1).tolist()


async def test_a_grammar_binds_its_own_row_and_survives_a_resume(tiny_model):
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 4, "maxItems": 4}
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    prompt = random_prompt(6, seed=4)
    bound = token_request(prompt, 60, SEEDED, grammar=grammar, stop_token_ids=frozenset({EOS}))
    async with running_engine(tiny_model()) as engine:
        output, free = await asyncio.gather(
            collect(engine, bound), collect(engine, token_request(prompt))
        )
        rest = await collect(engine, dataclasses.replace(bound, resumed=tuple(output.tokens[:5])))
        with pytest.raises(InvalidRequestError, match="grammar"):
            await collect(engine, dataclasses.replace(bound, resumed=(300, 300)))
    tokenizer = open_model(ModelConfig(model=str(tiny_model()))).tokenizer.wrapper
    assert re.fullmatch("[ab]{4}", "".join(json.loads(tokenizer.decode(output.tokens[:-1]))))
    assert rest.tokens == output.tokens[5:]
    assert free.tokens == reference(tiny_model(), prompt, 12)[0]


@pytest.mark.long
async def test_with_a_real_vocabulary_a_seed_gives_the_same_2000_tokens_however_it_runs(tmp_path):
    folder = write_tiny_model(tmp_path, vocab_size=49_152, hidden_size=32)
    requests = [
        token_request(random_prompt(9 + 20 * seed, seed), 500, SamplingParams(seed=seed))
        for seed in range(4)
    ]
    async with running_engine(folder) as engine:
        alone = [(await collect(engine, request)).tokens for request in requests]
        await engine.flush_cache()
        batched = await together(engine, requests)
        await engine.flush_cache()
        moved = zip(requests, alone, strict=True)
        rests = await together(
            engine, [dataclasses.replace(r, resumed=(*t[:7],)) for r, t in moved]
        )
    assert len({token for tokens in alone for token in tokens}) > 1900
    assert [output.tokens for output in batched] == alone
    assert [output.tokens for output in rests] == [tokens[7:] for tokens in alone]
