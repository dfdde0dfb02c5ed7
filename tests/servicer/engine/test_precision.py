"""The engine with bfloat16 and quantised weights, as every Mac runs it."""

import asyncio
import dataclasses
import random

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import llama

from servicer.engine.model_runner import device, self_test, slot_pass
from servicer.engine.scheduler import buckets
from servicer.protocol.kv_transfer import KVPeer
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
from tests.support.mixed_requests import random_request
from tests.support.pipelines import running_pipeline
from tests.support.tiny_models import write_tiny_model

PRECISIONS = ["bfloat16", "4-bit"]


@pytest.fixture(autouse=True)
def weights_as_saved(monkeypatch):
    """On a CPU, `dtype: auto` would otherwise mean float32."""
    monkeypatch.setattr(device, "dtype_for", lambda setting: setting)


def assert_within_rounding(folder, request, output):
    """Each token's logprob is that of one full pass of mlx-lm, within rounding."""
    tokens = [*request.prompt, *request.resumed, *output.tokens]
    logits = reference_model(folder)(mx.array([tokens[:-1]]))[0, -len(output.tokens) :]
    assert logits.dtype == mx.bfloat16
    rows = np.array(logits.astype(mx.float32) - mx.logsumexp(logits.astype(mx.float32), -1, True))
    assert len(output.logprobs) == len(output.tokens) > 0
    for row, entry in zip(rows, output.logprobs, strict=True):
        pairs = [(entry.token, entry.logprob), *entry.top]
        assert [own for _, own in pairs] == pytest.approx(
            [row[t] for t, _ in pairs], abs=float(row.std()) / 8
        )


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", [*KINDS, "latent"])
async def test_mixed_batches_with_drafts_hits_and_transfers_have_mlx_lms_logprobs(
    tmp_path, kind, precision, monkeypatch
):
    always_draft(monkeypatch)
    monkeypatch.setattr(buckets, "FREE_PADDING_TOKENS", 4)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder, chance = write_tiny_model(tmp_path / "model", kind, precision), random.Random(kind)
    requests = [dataclasses.replace(random_request(chance), logprobs=3) for _ in range(8)]
    requests.append(token_request(random_prompt(100, seed=1), 6, logprobs=3))
    on_disk = {"disk_cache_size": "50MB"}
    async with (
        running_engine(folder, speculation=True, max_batch_size=5, **on_disk) as engine,
        running_engine(folder) as other,
    ):
        outputs = await asyncio.gather(*(collect(engine, request) for request in requests))
        turn = token_request((*requests[-1].prompt, *outputs[-1].tokens, 5), 4, logprobs=3)
        outputs.append(await collect(other, turn, kv_peer=KVPeer("first", engine.kv_store)))
    async with running_engine(folder, **on_disk) as engine:
        outputs.append(await collect(engine, turn))
    assert min(output.cached_tokens for output in outputs[-2:]) >= 96
    assert 0 < sum(o.accepted for o in outputs) < sum(o.drafted for o in outputs)
    for request, output in zip([*requests, turn, turn], outputs, strict=True):
        assert_within_rounding(folder, request, output)


@pytest.mark.parametrize("precision", PRECISIONS)
async def test_a_split_model_with_a_quantised_cache_has_mlx_lms_logprobs(tmp_path, precision):
    folder = write_tiny_model(tmp_path, "plain", precision, head_dim=32)
    requests = [token_request(random_prompt(n, seed=n), 6, logprobs=3) for n in (5, 40)]
    async with running_pipeline(folder, (1, 2), kv_cache_bits=8) as engine:
        outputs = await together(engine, requests)
    for request, output in zip(requests, outputs, strict=True):
        assert_within_rounding(folder, request, output)


async def capabilities_of(folder):
    async with running_engine(folder) as engine:
        return await on_core(engine, lambda core: core.capabilities), engine.status().detail


async def test_a_fault_that_is_smaller_than_rounding_is_found_and_shown(tmp_path, monkeypatch):
    original = llama.Model.__call__

    def leaks_when_packed(model, inputs, cache=None):
        logits = original(model, inputs, cache=cache)
        return logits + 0.01 * (logits.mean(axis=0) - logits) if len(inputs) > 3 else logits

    monkeypatch.setattr(llama.Model, "__call__", leaks_when_packed)
    capabilities, detail = await capabilities_of(write_tiny_model(tmp_path, "plain", "bfloat16"))
    assert (capabilities.decoding, capabilities.packs) == ("batched", False)
    assert detail == self_test.NOT_PACKED


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
async def test_a_fault_that_shows_only_beyond_a_long_window_is_found(
    tmp_path, precision, monkeypatch
):
    def ignores_the_window(self, layer, window, mask=slot_pass._BucketPass.mask):
        return mask(self, dataclasses.replace(layer, window=None), None)

    folder = write_tiny_model(tmp_path, "sliding", precision, sliding_window=1024)
    assert (await capabilities_of(folder))[0].decoding == "batched"
    monkeypatch.setattr(slot_pass._BucketPass, "mask", ignores_the_window)
    capabilities, detail = await capabilities_of(folder)
    assert (capabilities.decoding, "cannot be batched" in detail) == ("single", True)


@pytest.mark.parametrize(("wrong_steps", "decoding"), [({1}, "batched"), ({1, 2, 3}, "single")])
async def test_one_outlier_in_16_bits_costs_no_path_but_a_wrong_kernel_does(
    tmp_path, monkeypatch, wrong_steps, decoding
):
    """As when a near tie in a router goes the other way for one token of a batch."""
    original = llama.Model.__call__
    struck = mx.array([self_test.CONTINUATIONS[0][step] for step in wrong_steps])

    def flips(model, inputs, cache=None):
        logits = original(model, inputs, cache=cache)
        if logits.dtype == mx.float32 or len(inputs) == 1:
            return logits
        return mx.where((inputs[..., None] == struck).any(-1, keepdims=True), -logits, logits)

    monkeypatch.setattr(llama.Model, "__call__", flips)
    capabilities, _ = await capabilities_of(write_tiny_model(tmp_path, "plain", "bfloat16"))
    assert (capabilities.decoding, capabilities.packs) == (decoding, decoding == "batched")


async def test_a_model_without_a_miniature_says_so(tmp_path, monkeypatch):
    original = llama.Model.__call__

    def needs_its_own_size(model, inputs, cache=None):
        assert model.args.intermediate_size == 128
        return original(model, inputs, cache=cache)

    monkeypatch.setattr(llama.Model, "__call__", needs_its_own_size)
    capabilities, detail = await capabilities_of(write_tiny_model(tmp_path, "plain", "bfloat16"))
    assert (capabilities.packs, detail) == (True, self_test.NOT_PROVEN)
