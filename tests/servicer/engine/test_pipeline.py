"""A pipeline does all that a single engine does, with the same tokens."""

import asyncio
import dataclasses
import functools
import gc
import random
import threading

import mlx.core as mx
import pytest
from mlx_lm.models import llama

from servicer.config import ModelConfig
from servicer.engine.distributed import executor
from servicer.engine.kv_transfer import store
from servicer.engine.model_runner import caches
from servicer.engine.model_runner.loading import load_weights
from servicer.engine.model_runner.pipeline_stage import PipelineStage
from servicer.engine.model_runner.splitting import build_stage
from servicer.engine.scheduler import speed
from servicer.models.footprint import PROCESS_BYTES, divide_memory_limit, local_layer_sizes
from servicer.models.layers import ModelPartition
from servicer.protocol.errors import InternalError, UnavailableError
from servicer.protocol.kv_transfer import KVPeer
from servicer.protocol.sampling import SamplingParams
from tests.support.engines import (
    always_draft,
    collect,
    on_core,
    random_prompt,
    reference,
    running_engine,
    together,
    token_request,
)
from tests.support.mixed_requests import FEW, random_request
from tests.support.pipelines import (
    LAYERS,
    SPLIT_MODELS,
    parts_of,
    running_pipeline,
    write_split_model,
)
from tests.support.waiting import until

CUTS = (1, 5, LAYERS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: write_split_model(tmp_path_factory.mktemp("split"), name))


@pytest.fixture
def on_rank_1(monkeypatch):
    """Return a function that installs a hook on the tokens of each pass on rank 1."""
    hooks, run_later = [], PipelineStage.run_later

    def hooked(stage, context, hidden):
        if threading.current_thread().name == "rank 1":
            for hook in hooks:
                hook(context.tokens.flatten().tolist())
        return run_later(stage, context, hidden)

    monkeypatch.setattr(PipelineStage, "run_later", hooked)
    return hooks.append


def logprobs(output):
    entries = [*(output.prompt_logprobs or ()), *output.logprobs]
    return [entry.logprob for entry in entries]


@pytest.mark.parametrize("name", SPLIT_MODELS)
async def test_a_mixed_batch_with_drafts_and_hits_has_the_tokens_of_the_whole_model(
    model, name, monkeypatch
):
    always_draft(monkeypatch)
    monkeypatch.setattr(executor, "MIN_MICRO_BATCH_TOKENS", 8)
    chance = random.Random(name)
    requests = [random_request(chance) for _ in range(5)]
    # This request's drafts are often wrong.
    requests += [
        token_request([*FEW] * 9, 50, SamplingParams(1, logit_bias=dict.fromkeys(FEW, 99), seed=1))
    ]
    requests += [token_request(random_prompt(60, seed=1), 8, logprobs=1, prompt_logprobs=2)]

    async def converse(engine):
        abandoned = collect(engine, token_request([5, 6], 500), leave_after=2)
        *outputs, _ = await asyncio.gather(*(collect(engine, r) for r in requests), abandoned)
        turn = (*requests[-1].prompt, *outputs[-1].tokens, *random_prompt(50, seed=2))
        return [*outputs, await collect(engine, token_request(turn, 3, logprobs=0))]

    async with running_engine(model(name)) as engine:
        expected = await converse(engine)
    drafter = {"draft_model": str(model(name))} if name == "recurrent" else {}
    settings = {"speculation": True, "max_batch_size": 4, **drafter}
    async with running_pipeline(model(name), CUTS, **settings) as engine:
        outputs = await converse(engine)
        await engine.flush_cache()
        await on_core(engine, lambda core: core.step())
        assert await on_core(engine, lambda core: core.executor.nbytes) == 0
    assert [output.tokens for output in outputs] == [output.tokens for output in expected]
    for output, wanted in zip(outputs, expected, strict=True):
        assert logprobs(output) == pytest.approx(logprobs(wanted), abs=1e-3)
    assert outputs[-1].cached_tokens == 67
    assert 0 < sum(o.accepted for o in outputs) < sum(o.drafted for o in outputs)


@pytest.mark.parametrize("name", ["sliding", "recurrent"])
async def test_kv_cache_passes_between_a_whole_model_and_any_split_of_it(model, name, monkeypatch):
    monkeypatch.setattr(store, "MAX_KV_CHUNK_TOKENS", 32)
    request = token_request(random_prompt(100, seed=1), 5)
    async with (
        running_pipeline(model(name), CUTS) as first,
        running_engine(model(name)) as whole,
        running_pipeline(model(name), (3, LAYERS)) as last,
    ):
        outputs = [await collect(first, request)]
        for kv_peer, engine in ((first, whole), (whole, last)):
            outputs += [await collect(engine, request, kv_peer=KVPeer("other", kv_peer.kv_store))]
    assert [output.cached_tokens for output in outputs] == [0, 99, 99]
    assert [output.tokens for output in outputs] == [
        reference(model(name), request.prompt, 5)[0]
    ] * 3


async def test_a_quantised_cache_is_the_same_when_split_and_is_kept_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = write_split_model(tmp_path / "model", "sliding", head_dim=32)
    request, bits = token_request(random_prompt(70, seed=1), 6, logprobs=0), {"kv_cache_bits": 8}
    async with running_pipeline(folder, CUTS, disk_cache_size="9MB", **bits) as engine:
        split = await collect(engine, request)
    async with running_engine(folder, disk_cache_size="9MB", **bits) as engine:
        restored = await collect(engine, request)
    assert (restored.cached_tokens, restored.tokens) == (69, split.tokens)
    assert logprobs(restored) == pytest.approx(logprobs(split), abs=1e-3)


async def test_rank_0_prefills_ahead_while_a_later_one_is_busy(model, on_rank_1, monkeypatch):
    monkeypatch.setattr(speed, "MAX_CHUNK_TOKENS", 16)
    prompt, held = random_prompt(100, seed=1), threading.Event()
    async with running_pipeline(model("plain"), CUTS) as engine:
        on_rank_1(lambda tokens: held.wait())
        (sent := engine.channels[0].sent).clear()
        running = asyncio.create_task(collect(engine, token_request(prompt, 3)))
        try:
            await until(lambda: sent.count("ForwardPass") == len(CUTS))
            await asyncio.wait([running], timeout=0.3)
            assert sent.count("ForwardPass") == len(CUTS)
        finally:
            held.set()
        assert (await running).tokens == reference(model("plain"), prompt, 3)[0]


@pytest.mark.fails_a_step
async def test_a_request_that_fails_on_a_later_rank_fails_alone(model, on_rank_1):
    def refuse(tokens):
        if 1 in tokens:
            raise RuntimeError("[metal::malloc] Attempting to allocate too much")

    good = [token_request(random_prompt(length, seed=length), 6) for length in (5, 30)]
    async with running_pipeline(model("sliding"), CUTS) as engine:
        on_rank_1(refuse)
        bad, *outputs = await together(engine, [token_request((7, 1, 8), 6), *good])
    assert isinstance(bad, InternalError)
    assert "allocate too much" in bad.message
    assert [o.tokens for o in outputs] == [
        reference(model("sliding"), r.prompt, 6)[0] for r in good
    ]


async def test_a_metal_fault_on_a_later_rank_ends_the_pipeline_and_nothing_hangs(model, on_rank_1):
    def fail(tokens):
        raise RuntimeError("[METAL] Command buffer execution failed")

    async with running_pipeline(model("plain"), CUTS) as engine:
        on_rank_1(fail)
        with pytest.raises(UnavailableError, match="Command buffer"):
            await collect(engine, token_request([5, 6]))
        assert engine.status().state == "failed"


async def test_the_rank_that_would_be_full_first_sets_the_budget(model):
    sizes, roomy = local_layer_sizes(ModelConfig(model=str(model("plain")))), 8 << 30
    tight = PROCESS_BYTES + (10 << 20)
    async with running_pipeline(
        model("plain"), CUTS, memory_limits=[roomy, tight, roomy]
    ) as engine:
        for memory_limits, layers in (((roomy, tight, roomy), 4), ((roomy, roomy, tight), 2)):
            engine.set_memory_limits(*memory_limits)
            await until(
                lambda memory_limits=memory_limits: (
                    engine.memory_held == engine._thread.memory_held == memory_limits
                )
            )
            own, _ = divide_memory_limit(tight, layers * sizes.per_layer[0])
            assert engine.status().load.kv_budget_bytes == pytest.approx(own * LAYERS / layers)


def test_a_rank_holds_its_own_weights_and_no_others_even_while_it_loads(tmp_path):
    folder = write_split_model(tmp_path, "plain", hidden_size=256, intermediate_size=512)
    config = ModelConfig(model=str(folder), dtype="float32")
    sizes = local_layer_sizes(config)
    for part in parts_of(folder, CUTS):
        own = sum(sizes.per_layer[layer] for layer in part.layers)
        if 0 in part.layers:
            own += sizes.other
        gc.collect()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        weights = load_weights([folder], config, 8 << 30, part)
        assert weights.nbytes == own <= mx.get_peak_memory() - before < 1.1 * own
        assert len(list(caches.leaves(weights.model.make_cache()))) == len(part.layers)
        del weights


def test_a_tensor_from_a_file_that_was_not_fetched_is_an_error_and_never_zeros(model, monkeypatch):
    part = parts_of(model("plain"), CUTS)[1]
    monkeypatch.setattr(
        ModelPartition, "files", dataclasses.replace(part, layers=range(1, 2)).files
    )
    with pytest.raises(RuntimeError, match="Unable to read"):
        load_weights([model("plain")], ModelConfig(model="tiny"), 8 << 30, part)


@pytest.mark.parametrize("source", ["the embeddings", "a layer before the last"])
def test_a_model_whose_layers_share_more_than_the_hidden_state_is_refused(
    model, source, monkeypatch
):
    """The shared state is in no layer's arguments, so only the graph shows it."""
    original, seen = llama.TransformerBlock.__call__, []

    def smuggling(layer, hidden, *arguments, **options):
        seen.append(hidden)
        earlier = seen[0] if source == "the embeddings" else seen[min(1, len(seen) - 1)]
        return original(layer, hidden + earlier, *arguments, **options)

    monkeypatch.setattr(llama.TransformerBlock, "__call__", smuggling)
    with pytest.raises(UnavailableError, match=f"cannot be split.*in llama.*reads from {source}"):
        build_stage(model("plain"), ModelConfig(model="tiny"), range(3), LAYERS)
