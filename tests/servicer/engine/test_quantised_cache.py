"""The quantised KV cache, against mlx-lm's own."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache, make_prompt_cache

from servicer.config import ModelConfig
from servicer.engine.async_engine import AsyncEngine
from servicer.engine.model_runner.attention import QuantisedArray, attend
from servicer.engine.model_runner.quantising import Codec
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
from tests.support.tiny_models import make_model, save_model, write_tiny_model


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


@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention_on_the_codes_equals_attention_on_what_they_stand_for(has_sinks):
    mx.random.seed(0)
    codec, q = Codec(4, 32, 64, mx.float32), mx.random.normal((3, 4, 2, 64))
    k, v = (codec.quantise(mx.random.normal((3, 2, 9, 64))) for _ in range(2))
    options = {"scale": 0.125, "sinks": mx.random.normal((4,)) if has_sinks else None}
    options["mask"] = mx.arange(9) <= mx.array([[1, 2], [7, 8], [4, 5]])[:, None, :, None]
    found = attend(None, q, QuantisedArray(k, 32, 4), QuantisedArray(v, 32, 4), **options)
    plain = mx.fast.scaled_dot_product_attention(q, *map(codec.dequantise, (k, v)), **options)
    assert mx.allclose(found, plain, atol=1e-4)


async def test_a_decode_step_expands_nothing(tmp_path, monkeypatch):
    async with running_engine(write_tiny_model(tmp_path, head_dim=32), kv_cache_bits=8) as engine:
        stream = engine.generate(token_request(random_prompt(50, 0), 3000))
        while not (await anext(stream)).tokens:
            pass
        monkeypatch.setattr(mx, "dequantize", None)
        later = [await anext(stream) for _ in range(3)]
        await stream.aclose()
    assert sum(len(output.tokens) for output in later) >= 3


async def test_a_model_that_4_bits_ruin_is_refused_and_serves_at_8(tmp_path):
    """A few large biases of the keys, as in Qwen2.5, leave too few levels for the other values."""
    model, config = make_model("plain", head_dim=32, attention_bias=True, rope_theta=1e9)
    for layer in model.layers:
        attention = layer.self_attn
        attention.k_proj.bias = mx.where(mx.arange(64) % 16 == 15, 30.0, 0.0)
        attention.q_proj.weight *= mx.where(mx.arange(128) % 16 == 15, 0, 10)[:, None]
        attention.o_proj.weight *= 10
    save_model(tmp_path, model, config)
    async with running_engine(tmp_path, kv_cache_bits=8) as engine:
        assert engine.status().state == "serving"
    with pytest.raises(UnavailableError, match=r"kv_cache_bits: 4 ruins this model.*Use 8"):
        async with running_engine(tmp_path, kv_cache_bits=4):
            pass
