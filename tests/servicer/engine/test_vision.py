"""Requests with images give mlx-vlm's own tokens, on every path that a row can take."""

import dataclasses
import functools
import io

import mlx.core as mx
import pytest

from servicer.auth import OPERATOR
from servicer.config import ModelConfig
from servicer.engine.async_engine import AsyncEngine
from servicer.engine.model_runner.multimodal.runner import MultiModalRunner
from servicer.engine.model_runner.multimodal.vision_tower import VisionTower
from servicer.engine.scheduler import speed
from servicer.engine.scheduler.ngram import NgramProposer
from servicer.models import image_processor
from servicer.models.footprint import footprint
from servicer.processing.prompts import chat_prompt
from servicer.processing.served_model import open_model
from servicer.protocol.errors import InternalError, PreconditionError
from servicer.protocol.kv_transfer import KVPeer
from servicer.serving.call import Call, Options
from servicer.serving.validation import generate_requests
from tests.support.engines import always_draft, collect, on_core, running_engine, together
from tests.support.marks import long_except
from tests.support.pipelines import running_pipeline
from tests.support.vision_models import (
    CONFIGS,
    NO_MARKERS,
    mlx_vlms_pass,
    picture,
    user,
    write_vision_model,
)

pytestmark = pytest.mark.usefixtures("without_compiling")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: write_vision_model(tmp_path_factory.mktemp("vision"), name))


@pytest.fixture
def encoded_images(monkeypatch):
    """The number of tokens of each image that a vision tower has started to encode."""
    begun = []
    encode = VisionTower.encode

    def recording(tower, arrays, runs):
        begun.append(sum(runs))
        return encode(tower, arrays, runs)

    monkeypatch.setattr(VisionTower, "encode", recording)
    return begun


@functools.cache
def served(folder):
    return open_model(ModelConfig(model=str(folder), name="tiny"))


async def request_for(folder, messages, count=8):
    options = Options(
        {"temperature": 0},
        NO_MARKERS,
        max_tokens=count,
        ignore_eos=True,
        logprobs=5,
    )
    call = Call(served(folder), [await chat_prompt(served(folder), messages)], options)
    return generate_requests(call, OPERATOR, "interactive")[0]


def assert_as_mlx_vlm(folder, messages, request, output):
    tokens = [*request.resumed, *output.tokens]
    prompt, rows = mlx_vlms_pass(folder, messages, tokens)
    assert list(request.prompt) == prompt
    for entry, row in zip(output.logprobs, rows[len(request.resumed) :], strict=True):
        assert dict(entry.top) == pytest.approx({t: row[t] for t, _ in entry.top}, abs=1e-3)
    rows[:, list(NO_MARKERS)] = -100
    assert tokens == rows.argmax(axis=1).tolist()


def test_every_family_that_gets_images_is_tried_here():
    assert set(image_processor.FAMILIES) <= set(CONFIGS)


@pytest.mark.parametrize(
    "name", long_except(CONFIGS, "smolvlm", "qwen2_5_vl", "qwen3_5", "gemma3", "gemma4")
)
async def test_images_match_mlx_vlm_beside_text_rows_from_the_cache_and_after_migration(
    model, name, monkeypatch, encoded_images
):
    always_draft(monkeypatch)
    monkeypatch.setattr(NgramProposer, "propose", lambda lookup, count: [3, 4][:count])
    monkeypatch.setattr(speed, "MAX_CHUNK_TOKENS", 24)
    folder, one = model(name), [user("What is", picture(1), "this?")]
    chats = [
        one,
        [user("hello world")],
        [user(picture(2, (24, 64)), picture(3), "Which of the two?")],
        [user("What is", picture(4), "this?")],
    ]
    answer = {"role": "assistant", "content": "A fox."}
    later = [[*one, answer, user("Where?")], [*one, answer, user("And", picture(5, (64, 32)))]]
    requests = [await request_for(folder, chat) for chat in chats + later]
    async with running_engine(folder, speculation=True) as engine:
        assert engine.status().takes_images
        outputs = await together(engine, requests[:4])
        assert len(encoded_images) == 4
        outputs += [await collect(engine, request) for request in requests[4:]]
        assert len(encoded_images) == 5
        assert await on_core(engine, lambda core: core.executor._multimodal._encoded) == {}
    assert sum(output.drafted for output in outputs)
    assert outputs[3].cached_tokens <= requests[3].images[0].start
    assert outputs[4].cached_tokens >= requests[0].images[0].end
    requests.append(dataclasses.replace(requests[2], resumed=tuple(outputs[2].tokens[:3])))
    async with running_engine(folder) as other:
        outputs.append(await collect(other, requests[-1]))
    for case in zip([*chats, *later, chats[2]], requests, outputs, strict=True):
        assert_as_mlx_vlm(folder, *case)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
async def test_kv_cache_from_disk_or_a_kv_peer_skips_the_vision_tower(
    model, name, encoded_images, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder, chat = model(name), [user("What is", picture(1, (64, 64)), "this?")]
    request = await request_for(folder, chat)
    async with (
        running_engine(folder, disk_cache_size="9MB") as first,
        running_engine(folder) as other,
    ):
        await collect(first, request)
        outputs = [await collect(other, request, kv_peer=KVPeer("first", first.kv_store))]
    async with running_engine(folder, disk_cache_size="9MB") as restarted:
        outputs.append(await collect(restarted, request))
        assert len(encoded_images) == 1
        unlike = await request_for(folder, [user("What is", picture(2, (64, 64)), "this?")])
        assert (await collect(restarted, unlike)).cached_tokens <= unlike.images[0].start
    for output in outputs:
        assert_as_mlx_vlm(folder, chat, request, output)


@pytest.mark.parametrize(
    "name", long_except(CONFIGS, "smolvlm", "qwen2_5_vl", "qwen3_vl", "gemma4")
)
async def test_a_step_can_end_after_any_block_of_a_tower(model, name, monkeypatch):
    """After each step, the blocks whose output MLX has yet to compute are counted."""
    folder, events, record_block = model(name), [], VisionTower._record_block

    def watched(tower, number, run, arguments):
        events.append(output := record_block(tower, number, run, arguments))
        return output

    monkeypatch.setattr(VisionTower, "_record_block", watched)
    async with running_engine(folder, prefill_chunk_s=1e-9) as engine:
        multimodal = await on_core(engine, lambda core: core.executor._multimodal)
        encode, pending = multimodal.encode, []

        def counted(asked):
            is_ready = encode(asked)
            pending.append(sum(map(is_lazy, events)))
            return is_ready

        def is_lazy(output):
            mx.export_to_dot(
                graph := io.StringIO(), output[0] if isinstance(output, tuple) else output
            )
            return "->" in graph.getvalue()

        multimodal.encode = counted
        await collect(engine, await request_for(folder, [user(picture(1))], 1))
    assert {2, 1, 0} <= set(pending)


async def test_many_images_at_once_are_encoded_two_at_a_time(model, monkeypatch):
    folder = model("qwen3_vl")
    counts = []
    encode = MultiModalRunner.encode

    def counting(runner, encoder_input):
        counts.append(len(runner._encoding))
        return encode(runner, encoder_input)

    monkeypatch.setattr(MultiModalRunner, "encode", counting)
    chats = [[user(picture(seed))] for seed in range(6)]
    requests = [await request_for(folder, chat, 2) for chat in chats]
    async with running_engine(folder, prefill_chunk_s=1e-9) as engine:
        outputs = await together(engine, requests)
    assert max(counts) == 2
    for case in zip(chats, requests, outputs, strict=True):
        assert_as_mlx_vlm(folder, *case)


async def test_a_model_that_fits_only_without_its_tower_is_placed_and_serves_text(model):
    config = ModelConfig(model=str(model("qwen3_vl")))
    size = footprint(config)
    for memory_limit, takes_images in ((size.minimum, False), (size.recommended, True)):
        engine = AsyncEngine(config, worker_id="test")
        engine.set_memory_limits(memory_limit)
        await engine.start()
        status = engine.status()
        await engine.stop()
        assert (status.takes_images, "no room" in status.detail) == (takes_images, not takes_images)


@pytest.mark.fails_a_step
async def test_an_image_that_fails_in_the_worker_fails_alone(model):
    folder, chat = model("qwen3_vl"), [user(picture(1), "What?")]
    good = await request_for(folder, chat)
    broken = dataclasses.replace(good.images[0], data=b"no image", digest=b"other")
    async with running_engine(folder) as engine:
        bad, output = await together(engine, [dataclasses.replace(good, images=(broken,)), good])
    assert isinstance(bad, InternalError)
    assert_as_mlx_vlm(folder, chat, good, output)


async def test_a_quantised_cache_takes_images_too(model):
    folder, chat = model("qwen3_vl"), [user(picture(1), "What?")]
    async with running_engine(folder, kv_cache_bits=8) as engine:
        output = await collect(engine, await request_for(folder, chat))
    _, rows = mlx_vlms_pass(folder, chat, output.tokens)
    expected = rows[range(len(rows)), output.tokens]
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("lack", ["extra", "a single node"])
async def test_a_worker_without_vision_serves_text_and_says_why(model, lack, monkeypatch):
    folder, chat = model("qwen3_vl"), [user("hello world")]
    text, image = await request_for(folder, chat), await request_for(folder, [user(picture(1))])
    if lack == "extra":
        monkeypatch.setattr("servicer.extra.has_extra", lambda: False)
    cause = r"mlx-fleet\[all\]" if lack == "extra" else "split model"
    async with (
        running_engine(folder) if lack == "extra" else running_pipeline(folder, (1, 4)) as engine
    ):
        assert not engine.status().takes_images
        assert_as_mlx_vlm(folder, chat, text, await collect(engine, text))
        with pytest.raises(PreconditionError, match=cause):
            await collect(engine, image)
