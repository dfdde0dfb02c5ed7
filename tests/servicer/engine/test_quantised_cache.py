"""The quantised KV cache, against mlx-lm's own."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache, make_prompt_cache

from servicer.config import ModelConfig
from servicer.engine.async_engine import AsyncEngine
from servicer.protocol.errors import UnavailableError
from tests.support.engines import (
    KINDS,
    always_draft,
    collect,
    on_core,
    random_prompt,
    reference_model,
    running_engine,
    together,
    token_request,
)
from tests.support.tiny_models import write_tiny_model


@pytest.mark.parametrize("kind", KINDS)
async def test_a_batch_with_drafts_and_hits_has_the_logprobs_of_mlx_lms_quantised_cache(
    tmp_path, kind, monkeypatch
):
    always_draft(monkeypatch)
    folder = write_tiny_model(tmp_path, kind, head_dim=32)
    prompts = [random_prompt(n, seed=n) * 2 for n in (3, 10, 90)]
    async with running_engine(folder, kv_cache_bits=4, speculation=True) as engine:
        outputs = await together(engine, [token_request(p, 8, logprobs=0) for p in prompts])
        prompts.append((*prompts[-1], *outputs[-1].tokens))
        outputs.append(await collect(engine, token_request(prompts[-1], 4, logprobs=0)))
    assert outputs[-1].cached_tokens == len(prompts[-1]) - 1

    def error(quantises):
        model, errors = reference_model(folder), []
        for prompt, output in zip(prompts, outputs, strict=True):
            cache = [
                leaf.to_quantized(32, 4) if quantises and type(leaf) is KVCache else leaf
                for leaf in make_prompt_cache(model)
            ]
            logits = model(mx.array([[*prompt, *output.tokens]]), cache=cache)[0]
            rows = np.array(logits - mx.logsumexp(logits, -1, keepdims=True))[len(prompt) - 1 :]
            errors += [abs(e.logprob - rows[n, e.token]) for n, e in enumerate(output.logprobs)]
        return np.mean(errors)

    assert error(quantises=True) < error(quantises=False) / 5


async def test_the_budget_holds_twice_the_tokens_at_8_bits_and_is_kept(tmp_path):
    folder, capacities = write_tiny_model(tmp_path, head_dim=64, num_hidden_layers=1), {}
    for bits in (None, 8, 4):
        settings = {"dtype": "float16", "kv_cache_budget": "1MB", "kv_cache_bits": bits}
        async with running_engine(folder, **settings) as engine:
            await collect(engine, token_request(random_prompt(100, 0), 1))
            held = await on_core(engine, lambda core: (core.step(), core.executor.nbytes)[1])
            load = engine.status().load
        assert (
            held == load.kv_bytes == pytest.approx(100 * 10**6 / load.kv_capacity_tokens, rel=1e-3)
        )
        capacities[bits] = load.kv_capacity_tokens
    assert [round(capacities[bits] / capacities[None], 1) for bits in (8, 4)] == [1.9, 3.2]


@pytest.mark.parametrize("kind", ["plain", "mamba"])
async def test_a_model_without_a_layer_that_allows_it_is_refused(tiny_model, kind):
    engine = AsyncEngine(ModelConfig(model=str(tiny_model(kind)), kv_cache_bits=8), worker_id="")
    with pytest.raises(UnavailableError, match="kv_cache_bits does not work with this model"):
        await engine.start()
