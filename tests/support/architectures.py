"""Puts a model through every path of the engine, and compares its logprobs with full passes."""

import asyncio

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from servicer.engine.scheduler.ngram import NgramProposer
from tests.support.engines import (
    always_draft,
    collect,
    on_core,
    random_prompt,
    reference_model,
    running_engine,
    together,
    token_request,
)

# Of a prompt that runs alone, and of those that run together.
LENGTHS = (21, 30, 34, 37, 1, 70)


def mlx_lms_rows(folder, tokens):
    """Return mlx-lm's logprobs for the engine's own tokens, so that a near tie changes nothing."""
    model = reference_model(folder)
    logits = model(mx.array([tokens]), cache=make_prompt_cache(model))[0].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


def assert_right(rows, prompt, output):
    assert len(output.logprobs) == len(output.tokens) > 0
    for position, entry in enumerate(output.logprobs, len(prompt) - 1):
        row = rows[position]
        assert entry.logprob == pytest.approx(row.max(), abs=2e-3)
        assert [value for _, value in entry.top] == pytest.approx(
            [row[token] for token, _ in entry.top], abs=2e-3
        )


def draft_wrongly(monkeypatch):
    """Give every pass that can verify a wrong draft, which must then be rewound."""
    always_draft(monkeypatch)
    monkeypatch.setattr(NgramProposer, "propose", lambda lookup, count: [3, 4][:count])


async def check(folder, running=running_engine, full_pass=mlx_lms_rows, lengths=LENGTHS):
    def request(prompt, count=4):
        return token_request(prompt, count, logprobs=5)

    lone, *unlike = (random_prompt(n, seed=n) for n in lengths)
    async with running(folder, prefill_chunk_s=60, speculation=True) as engine:
        outputs = [await collect(engine, request(lone, 6))]
        outputs += await together(engine, [request(p, 3 + n) for n, p in enumerate(unlike)])
        turns = [(*p, *o.tokens, 5, 6, 7) for p, o in zip([lone, *unlike], outputs, strict=True)]
        later = await asyncio.gather(*(collect(engine, request(turn, 2)) for turn in turns))
        capabilities = await on_core(engine, lambda core: core.capabilities)
        assert not await on_core(engine, exceeds_reserved_kv)
        note = engine.status().detail.partition("It takes no images")[0]
    for prompt, output, turn, reply in zip([lone, *unlike], outputs, turns, later, strict=True):
        rows = full_pass(folder, [*turn, *reply.tokens])
        assert_right(rows, prompt, output)
        assert_right(rows, turn, reply)
    assert [o.cached_tokens for o in later] == [len(turn) - 4 for turn in turns]
    has_every_path = (
        (capabilities.decoding, capabilities.rollback) == ("batched", "replay")
        and capabilities.samples_in_prefill == (running is running_engine)
        and capabilities.portable
        and not capabilities.notes
    )
    assert bool(note) != has_every_path
    assert bool(outputs[0].drafted) == capabilities.verifies
    return capabilities


def exceeds_reserved_kv(core):
    return core.executor.nbytes > core.scheduler.load().kv_bytes
