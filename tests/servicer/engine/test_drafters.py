"""Trained drafters: they are accepted when wired rightly, and never change an answer."""

import llguidance
import pytest

from servicer import extra
from servicer.config import ModelConfig
from servicer.engine.model_runner.drafters import dflash, mtp
from servicer.engine.model_runner.forward_context import FINAL_HIDDEN
from servicer.engine.model_runner.loading import load_weights
from servicer.engine.scheduler import speculation, speed
from servicer.models.footprint import footprint
from servicer.protocol.errors import UnavailableError
from servicer.protocol.kv_transfer import KVPeer
from servicer.protocol.sampling import SamplingParams
from tests.support import drafter_pairs as pairs
from tests.support.engines import (
    always_draft,
    collect,
    on_core,
    random_prompt,
    running_engine,
    together,
    token_request,
)
from tests.support.marks import long_except
from tests.support.pipelines import running_pipeline

pytestmark = pytest.mark.usefixtures("without_compiling")

KINDS = ["own head", "dflash", "assistant"]


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    always_draft(monkeypatch)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By kind: the model, and its draft_model."""
    from mlx_vlm.speculative.drafters.mtp_split import detect_mtp_splitter

    root = tmp_path_factory.mktemp("pairs")
    whole, bare = pairs.write_qwen(root / "whole"), pairs.write_qwen(root / "bare", has_head=False)
    return {
        "own head": (whole, None),
        "separate head": (bare, detect_mtp_splitter(whole).split(str(whole), str(root / "head"))),
        "dflash": (bare, pairs.write_dflash(root / "dflash")),
        "assistant": (pairs.write_gemma(root / "gemma"), pairs.write_assistant(root / "assistant")),
    }


@pytest.fixture
def running(folders):
    def start(kind, **settings):
        model, drafter = folders[kind]
        settings = {"speculation": True, "draft_model": drafter and str(drafter)} | settings
        return running_engine(model, **settings)

    return start


def marked(length, marker=0, seed=0):
    """A prompt whose marker is near its start."""
    tokens = [min(token, pairs.MASK - 1) for token in random_prompt(length, seed)]
    return (*tokens[:3], pairs.MARKERS[marker], *tokens[3:])


def acceptance(*outputs):
    return sum(output.accepted for output in outputs) / sum(output.drafted for output in outputs)


async def answer(engine, prompt, count=120, **options):
    output = await collect(engine, token_request(prompt, count), **options)
    assert output.tokens == pairs.continuation(prompt, count)
    return output


@pytest.mark.parametrize("kind", [*KINDS, "separate head"])
async def test_drafts_are_accepted_alone_among_four_streams_and_after_a_cache_hit(
    running, kind, monkeypatch
):
    monkeypatch.setattr(speed, "MAX_CHUNK_TOKENS", 100)
    prompt = marked(300)
    prompts = [marked(length, length % 2, seed=length) for length in (20, 41, 200, 703)]
    async with running(kind) as engine:
        assert engine.status().detail == ""
        alone = await answer(engine, prompt)
        requests = [token_request(own, 90 + 20 * n) for n, own in enumerate(prompts)]
        four = await together(engine, requests)
        later = await answer(engine, (*prompt, *alone.tokens, 70, 80, 90))
        assert await on_core(engine, lambda c: c.executor.nbytes <= c.scheduler.load().kv_bytes)
    for own, output in zip(prompts, four, strict=True):
        assert output.tokens == pairs.continuation(own, len(output.tokens))
    assert later.cached_tokens >= len(prompt) + 119
    for outputs in ([alone], four, [later]):
        assert 0.8 < acceptance(*outputs) <= 1
        assert sum(o.accepted for o in outputs) > 0.6 * sum(len(o.tokens) for o in outputs)
    assert acceptance(alone, *four, later) < 1


def before_the_last_norm(monkeypatch):
    def keep(leaf, hidden, original=mtp.keep_final_hidden):
        original(leaf, {FINAL_HIDDEN: -hidden[FINAL_HIDDEN]})

    monkeypatch.setattr(mtp, "keep_final_hidden", keep)
    monkeypatch.setattr("servicer.engine.model_runner.drafters.assistant.keep_final_hidden", keep)


def without_the_prompt(monkeypatch):
    def observe(self, tokens, hidden, cache, original=mtp.MtpHead.observe):
        original(self, tokens * (tokens < pairs.MASK), hidden, cache)

    monkeypatch.setattr(mtp.MtpHead, "observe", observe)


def from_the_wrong_layer(monkeypatch):
    def keep(slot, number, output, original=dflash._keep_output):
        original(slot, 4 - number, output)

    monkeypatch.setattr(dflash, "_keep_output", keep)


@pytest.mark.parametrize(
    ("kind", "miswire"),
    [
        ("own head", before_the_last_norm),
        ("own head", without_the_prompt),
        ("assistant", before_the_last_norm),
        ("dflash", from_the_wrong_layer),
    ],
)
async def test_a_miswired_drafter_is_rejected_and_changes_no_answer(
    running, kind, miswire, monkeypatch
):
    miswire(monkeypatch)
    async with running(kind) as engine:
        assert acceptance(await answer(engine, marked(300), 60)) < 0.2


@pytest.mark.parametrize("kind", long_except(KINDS, "own head"))
async def test_drafts_are_accepted_after_a_restore_a_transfer_and_a_failover(
    running, kind, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    prompt = marked(400, 1)
    async with running(kind, disk_cache_size="90MB") as first, running(kind) as other:
        expected = (await answer(first, prompt)).tokens
        moved = await answer(other, prompt, kv_peer=KVPeer("first", first.kv_store))
    async with running(kind, disk_cache_size="90MB") as restarted:
        restored = await answer(restarted, prompt)
    async with running(kind) as cold:
        resumed = await collect(cold, token_request(prompt, 120, resumed=tuple(expected[:9])))
    assert min(moved.cached_tokens, restored.cached_tokens) >= len(prompt) - 1
    assert resumed.tokens == expected[9:]
    assert min(map(acceptance, (moved, restored, resumed))) > 0.8


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("first_drafts", [False, True])
async def test_a_disk_cache_outlasts_gaining_or_losing_a_drafter(
    running, kind, first_drafts, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for drafts in (first_drafts, not first_drafts):
        settings = {} if drafts else {"speculation": False, "draft_model": None}
        async with running(kind, disk_cache_size="90MB", **settings) as engine:
            output = await answer(engine, marked(400), 30)
    assert output.cached_tokens == 400


@pytest.mark.parametrize("kind", long_except(KINDS, "own head"))
async def test_the_answer_is_the_same_with_any_sampling_grammar_or_stop_token(running, kind):
    prompt = marked(60)
    grammar = llguidance.LLMatcher.grammar_from_regex("[a-zA-Z ]{90}")
    fields = [
        {"sampling": SamplingParams(temperature=14, top_p=0.9, seed=3)},
        {"sampling": SamplingParams(temperature=9, top_k=5, seed=4, repetition_penalty=1.5)},
        {"grammar": grammar, "stop_token_ids": frozenset([2])},
        {"logprobs": 2},
        {"stop_token_ids": frozenset(pairs.continuation(prompt, 21)[-1:])},
    ]
    requests = [token_request(prompt, 50, **own) for own in fields]
    async with running(kind, speculation=False, draft_model=None) as plain:
        expected = await together(plain, requests)
    async with running(kind) as engine:
        outputs = await together(engine, requests)
        later = await collect(engine, token_request((*prompt, *outputs[-1].tokens, 70), 2))
    assert [output.tokens for output in outputs] == [output.tokens for output in expected]
    assert all(output.drafted for output in outputs)
    assert outputs[0].tokens != outputs[3].tokens
    assert later.cached_tokens >= len(prompt) + 20


async def test_rows_of_one_pass_take_their_drafts_from_lookup_or_from_the_head(
    running, monkeypatch
):
    fresh, repeating = marked(40), marked(40, 1)
    repeating += (*pairs.continuation(repeating, 100), *repeating[4:])
    monkeypatch.setattr(speculation, "MEMORY_TOKENS", 1 + 1e-9)
    async with running("own head") as engine:
        sources = []

        def watch(core):
            def run(step, original=core.executor.run):
                sources.append({bool(draft.from_model) for draft in step.drafts})
                return original(step)

            core.executor.run = run

        await on_core(engine, watch)
        outputs = await together(engine, [token_request(p, 90) for p in (fresh, repeating)])
    assert {False, True} in sources
    assert [o.tokens for o in outputs] == [pairs.continuation(p, 90) for p in (fresh, repeating)]


@pytest.mark.parametrize("kind", long_except(KINDS, "own head"))
@pytest.mark.parametrize("settings", [{"kv_cache_bits": 8}, {"dtype": "bfloat16"}], ids=str)
async def test_drafts_are_accepted_at_a_lower_precision(running, kind, settings):
    async with running(kind, **settings) as engine:
        assert acceptance(await answer(engine, marked(100), 60)) > 0.8


async def test_a_model_serves_without_its_own_head_and_says_why(folders, running, monkeypatch):
    async with running_pipeline(folders["own head"][0], cuts=[3, 4], speculation=True) as split:
        assert "a split model takes no trained drafter" in split.status().detail
        await answer(split, marked(30), 9)
    with monkeypatch.context() as patch:
        patch.setattr(mtp.MtpHead, "propose", lambda *arguments: 1 / 0)
        async with running("own head") as engine:
            assert "Its MTP head does not draft: its self-test failed" in engine.status().detail
            await answer(engine, marked(30), 9)
    monkeypatch.setattr(extra, "has_extra", lambda: False)
    async with running("own head") as engine:
        assert "mlx-fleet[all]" in engine.status().detail
        await answer(engine, marked(30), 9)


def test_a_head_is_loaded_only_where_it_leaves_room_for_conversations(folders):
    settings = ModelConfig(model=str(folder := folders["own head"][0]))
    needs = footprint(settings)
    roomy, tight = (load_weights([folder], settings, n) for n in (needs.recommended, needs.minimum))
    assert (bool(roomy.drafter), bool(tight.drafter)) == (True, False)
    assert tight.proven.notes == ("Its MTP head does not draft: there is no room for it.",)


async def test_a_drafter_of_another_model_is_refused(folders, tiny_model):
    for kind in ("separate head", "dflash", "assistant"):
        drafter = str(folders[kind][1])
        with pytest.raises(UnavailableError, match="cannot draft for"):
            async with running_engine(tiny_model(), speculation=True, draft_model=drafter):
                pass
