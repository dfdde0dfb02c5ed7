"""The architectures that only mlx-vlm has give the logprobs of its full passes."""

import asyncio
import functools
import json
import os
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_vlm.models.cache import make_prompt_cache

from servicer import extra
from servicer.config import ModelConfig
from servicer.engine.model_runner import caches, device, miniature, slots
from servicer.engine.model_runner.building import build_model
from servicer.engine.model_runner.fast_paths import run_self_test
from servicer.engine.model_runner.forward_context import ForwardContext
from servicer.engine.model_runner.loading import load_weights
from servicer.engine.model_runner.rollback import StateRecorder
from servicer.engine.model_runner.self_test import NOT_PROVEN
from servicer.engine.model_runner.splitting import check_splits
from servicer.engine.model_runner.vlm import adapter, repairs
from servicer.engine.scheduler.ngram import NgramProposer
from servicer.engine.scheduler.speculation import AcceptanceRates
from servicer.models import footprint
from servicer.protocol.errors import UnavailableError
from servicer.protocol.kv_transfer import KVPeer
from tests.support.architectures import assert_right, check, draft_wrongly, exceeds_reserved_kv
from tests.support.drafter_pairs import head_config, write_random_drafter
from tests.support.engines import (
    collect,
    on_core,
    random_prompt,
    running_engine,
    together,
    token_request,
)
from tests.support.marks import long_except
from tests.support.native_mistral import write_native_mistral
from tests.support.pipelines import running_pipeline
from tests.support.vlm_models import CONFIGS as OWN
from tests.support.vlm_models import make_vlm_model, mlx_vlms_rows, write_vlm_model

pytestmark = pytest.mark.usefixtures("without_compiling")

FILE = os.environ.get("MLX_FLEET_VLM_ARCHITECTURES")
CONFIGS = {f"own-{name}": config for name, config in OWN.items()}
CONFIGS |= json.loads(Path(FILE).read_text()) if FILE else {}
MANUAL = (Path(__file__).parents[3] / "docs/model-support.md").read_text()
# DeepSeek V4 pools 128 tokens, and one row reaches that while it decodes.
LENGTHS = (21, 30, 34, 1, 126, 133, 141)
check_vlm = functools.partial(check, full_pass=mlx_vlms_rows, lengths=LENGTHS)


@pytest.fixture(autouse=True)
def wrong_drafts(monkeypatch):
    draft_wrongly(monkeypatch)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def written(name):
        write_vlm_model(folder := tmp_path_factory.mktemp("vlm"), OWN[name])
        return folder

    return written


def load(folder, memory_limit=8 << 30):
    settings = ModelConfig(model=str(folder))
    weights = load_weights([folder], settings, memory_limit)
    return run_self_test(weights.model, settings, weights.proven, is_partial=False), weights


@pytest.mark.parametrize(
    "name",
    [n if n.startswith("own-") else pytest.param(n, marks=pytest.mark.long) for n in CONFIGS],
)
async def test_logprobs_are_right_alone_among_unlike_rows_and_from_the_cache(name, tmp_path):
    write_vlm_model(tmp_path, config := CONFIGS[name])
    capabilities = await check_vlm(tmp_path)
    path = "packed" if capabilities.packs else capabilities.decoding
    (row,) = (line for line in MANUAL.splitlines() if line.startswith(f"| {path.capitalize()} |"))
    assert f"`{config['model_type']}`" in row
    assert (capabilities.rollback, capabilities.portable) == ("replay", True)
    assert NOT_PROVEN not in capabilities.notes
    assert "mlx-vlm" in capabilities.cache_format


@pytest.mark.long
@pytest.mark.parametrize("name", CONFIGS)
async def test_a_split_engine_gives_them_too(name, tmp_path):
    count = write_vlm_model(tmp_path, CONFIGS[name])
    await check_vlm(tmp_path, functools.partial(running_pipeline, cuts=[2, count]))


@pytest.mark.parametrize("name", long_except(OWN, "qwen4_exp"))
async def test_rows_that_accept_unequal_drafts_stay_right_and_within_their_memory(
    model, name, monkeypatch
):
    prompts = [random_prompt(length, seed=length) for length in (30, 33, 35)]
    requests = [token_request(prompt, 40, logprobs=2) for prompt in prompts]
    async with running_engine(model(name), speculation=True, prefix_cache_size=0) as engine:
        first = [*prompts[0], *(await collect(engine, requests[0])).tokens]

        def right_for_the_first_row(lookup, count):
            length = len(lookup._text)
            return first[length : length + min(count, 3)] or [3][:count]

        monkeypatch.setattr(NgramProposer, "propose", right_for_the_first_row)
        monkeypatch.setattr(slots, "RESTACK_AFTER_TOKENS", 8)
        outputs = await together(engine, requests)
        assert not await on_core(engine, exceeds_reserved_kv)
    assert outputs[0].accepted > 15 > outputs[1].accepted
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_right(mlx_vlms_rows(model(name), [*prompt, *output.tokens]), prompt, output)


@pytest.mark.parametrize("name", long_except(OWN, "deepseek_v4"))
async def test_a_cache_comes_back_from_disk_and_from_a_peer(model, name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    request = token_request(prompt := random_prompt(262, seed=1), 6, logprobs=2)
    async with running_engine(model(name), disk_cache_size="90MB") as first:
        await collect(first, request)
    async with running_engine(model(name), disk_cache_size="90MB") as restarted:
        outputs = [await collect(restarted, request)]
        async with running_engine(model(name)) as other:
            outputs.append(await collect(other, request, kv_peer=KVPeer("it", restarted.kv_store)))
    for output in outputs:
        assert output.cached_tokens == len(prompt) - 1
        assert_right(mlx_vlms_rows(model(name), [*prompt, *output.tokens]), prompt, output)


@pytest.mark.long
@pytest.mark.parametrize("name", OWN)
async def test_a_random_mtp_head_changes_no_logprob(model, name, tmp_path, monkeypatch):
    """It also takes over a disk cache that was written without it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(NgramProposer, "propose", lambda lookup, count: [])
    monkeypatch.setattr(AcceptanceRates, "given", lambda *arguments: [0.5] + [0] * 8)
    head = str(write_random_drafter(tmp_path / "head", head_config(OWN[name])))
    capabilities = await check_vlm(model(name), functools.partial(running_engine, draft_model=head))
    assert capabilities.drafter_tokens
    prompts = [random_prompt(length, seed=1) for length in (262, 250)]
    requests = [token_request(prompt, 9, logprobs=2) for prompt in prompts]
    async with running_engine(model(name), disk_cache_size="90MB") as plain:
        await collect(plain, requests[0])
    settings = {"disk_cache_size": "90MB", "speculation": True, "draft_model": head}
    async with running_engine(model(name), **settings) as engine:
        outputs = await asyncio.gather(*(collect(engine, request) for request in requests))
    assert (outputs[0].cached_tokens, outputs[0].drafted > 0) == (261, True)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_right(mlx_vlms_rows(model(name), [*prompt, *output.tokens]), prompt, output)


async def test_a_native_mistral_folder_is_served_whole(tmp_path):
    await check_vlm(write_native_mistral(tmp_path), lengths=(21, 30, 34, 1, 70))
    with pytest.raises(UnavailableError, match="cannot be split"):
        check_splits(ModelConfig(model=str(tmp_path)))


async def test_a_verifying_pass_keeps_no_more_recurrent_states_than_are_reserved(
    model, monkeypatch
):
    monkeypatch.setattr(NgramProposer, "propose", lambda lookup, count: [3] * count)
    monkeypatch.setattr(AcceptanceRates, "given", lambda *arguments: [0.99] * 9)
    async with running_engine(model("glm5_next"), speculation=True) as engine:
        held, keep = [], StateRecorder.keep

        def measuring(recorder, *arguments):
            held.append(caches.size_bytes(list(filter(caches.is_recurrent, recorder._opaque))))
            keep(recorder, *arguments)

        monkeypatch.setattr(StateRecorder, "keep", measuring)
        await collect(engine, token_request(random_prompt(20, seed=1) * 2, 60))
        cost = await on_core(engine, lambda core: core.capabilities.cost)
    assert 2 * cost.recurrent_bytes < max(held) <= cost.recurrent_bytes + cost.draft_bytes


@pytest.mark.parametrize("name", OWN)
def test_the_measured_cost_bounds_a_long_cache(model, name):
    tested, _ = load(model(name))
    cache, sizes = tested.model.make_cache(), {}
    for end in range(100, 1501, 200):
        tokens = mx.array([random_prompt(min(end, 200), seed=end)])
        sizes[end] = size_after(tested.model, cache, tokens)
    cost = tested.capabilities.cost
    assert all(size <= cost.row_bytes(end + 256) for end, size in sizes.items())
    assert sizes[1500] > (cost.row_bytes(1500) - cost.draft_bytes) / 2


def size_after(model, cache, tokens):
    model.forward(ForwardContext(tokens, cache))
    caches.trim_windows(cache)
    caches.evaluate(cache)
    return caches.size_bytes(cache)


@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("4-bit", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", long_except(OWN, "qwen4_exp"))
def test_the_self_test_finds_the_same_paths_at_a_macs_precision(
    name, precision, tmp_path, macs_precision
):
    write_vlm_model(tmp_path, OWN[name], precision)
    tested, weights = load(tmp_path)
    found = tested.capabilities
    assert not device.is_float32(weights.model.parameters())
    assert (found.decoding, found.rollback, found.notes) == ("bucketed", "replay", ())


def test_mlx_vlm_still_forgets_the_previous_window_of_deepseek_v4():
    """When this fails, delete the repair."""
    model = make_vlm_model(OWN["deepseek_v4"]).language_model
    tokens, cache = mx.array([random_prompt(40, seed=1)]), make_prompt_cache(model)
    whole = model(tokens, cache=make_prompt_cache(model)).logits[:, 20:]
    model(tokens[:, :20], cache=cache)
    assert mx.abs(model(tokens[:, 20:], cache=cache).logits - whole).max() > 0.01


def test_a_prompt_of_two_tokens_writes_nothing_outside_its_mask(model):
    """The CPU's allocator keeps a buffer's size just before it, and subtracts that later."""
    built = build_model(model("qwen4_exp"), ModelConfig(model="it"))
    mx.eval(built(mx.array([[5, 6]]), built.make_cache()))
    mx.synchronize()
    assert mx.get_active_memory() < 1 << 40


def test_a_model_that_decodes_wrongly_is_refused(model, monkeypatch):
    monkeypatch.setattr(adapter, "repair", lambda model: repairs.Repair())
    with pytest.raises(UnavailableError, match=r"would give wrong answers.*changes its logits"):
        load(model("deepseek_v4"))
    monkeypatch.setattr(miniature, "_configs", lambda config: [])
    with pytest.raises(UnavailableError, match="would give wrong answers"):
        load(model("deepseek_v4"))


def test_a_batch_that_would_lose_its_sparse_selection_is_not_formed(model, monkeypatch):
    monkeypatch.setattr(repairs, "keep_sparse_selection", lambda model: None)
    assert load(model("qwen4_exp"))[0].capabilities.decoding == "single"


def test_without_the_extra_the_error_says_what_to_install(model, monkeypatch):
    monkeypatch.setattr(extra, "has_extra", lambda: False)
    with pytest.raises(UnavailableError, match=r"no architecture 'deepseek_v4'.*mlx-fleet\[all\]"):
        build_model(model("deepseek_v4"), ModelConfig(model="it"))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "no_such_model"}, "no_such_model not supported"),
        ({"model_type": "dinov2"}, "no language model"),
    ],
)
def test_what_is_no_language_model_is_refused_with_the_cause(config, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnavailableError, match=f"mlx-vlm cannot load the model it: .*{cause}"):
        build_model(tmp_path, ModelConfig(model="it"))


def test_ngram_tables_stay_on_disk_only_if_they_do_not_fit(tmp_path, macs_precision):
    write_vlm_model(tmp_path, OWN["qwen4_exp"], "4-bit")
    needs = footprint.footprint(ModelConfig(model=str(tmp_path), dtype="bfloat16"))
    roomy, tight = (load(tmp_path, limit)[1] for limit in (needs.recommended, needs.minimum))
    rows = sum(4000 + gap for gap in (1, 3, 7, 13))  # four primes
    assert roomy.nbytes - tight.nbytes == rows * (16 + 4)
    assert footprint.memory_limit_for(footprint.LEAST_KV_BYTES, roomy.nbytes) > needs.minimum
    tokens = mx.array([random_prompt(30, seed=3)])
    resident, on_disk = (
        own.model.forward(ForwardContext(tokens, own.model.make_cache())) for own in (roomy, tight)
    )
    assert mx.array_equal(resident, on_disk)
