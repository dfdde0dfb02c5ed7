"""Failed steps, cancellations and models that cannot load."""

import asyncio
import json
import shutil
import threading

import pytest
from mlx_lm.models import llama

from servicer.engine import core_thread
from servicer.engine.model_runner import caches
from servicer.protocol.errors import InternalError, UnavailableError
from tests.support.engines import (
    Output,
    collect,
    is_idle,
    random_prompt,
    reference,
    running_engine,
    token_request,
)
from tests.support.waiting import until

pytestmark = pytest.mark.fails_a_step

PROMPTS = [random_prompt(n, seed=n) for n in (9, 10, 11)]


@pytest.fixture
def before_forward(monkeypatch):
    """Return a function that installs a hook on the input of each of the engine's passes."""
    original = llama.Model.__call__

    def install(hook):
        def hooked(model, inputs, *args, **kwargs):
            if threading.current_thread().name == "mlx":
                hook(inputs)
            return original(model, inputs, *args, **kwargs)

        monkeypatch.setattr(llama.Model, "__call__", hooked)

    return install


async def run_all(engine, prompts, count=20):
    runs = [collect(engine, token_request(prompt, count)) for prompt in prompts]
    return await asyncio.gather(*runs, return_exceptions=True)


async def test_after_a_failed_step_every_request_gets_the_right_tokens(tiny_model, before_forward):
    shared_steps = []

    def fail_once(inputs):
        if inputs.shape == (3, 1):
            shared_steps.append(inputs)
            if len(shared_steps) == 5:
                raise RuntimeError("a passing fault")

    async with running_engine(tiny_model()) as engine:
        before_forward(fail_once)
        outputs = await run_all(engine, PROMPTS)
    assert len(shared_steps) >= 5
    assert [o.tokens for o in outputs] == [reference(tiny_model(), p, 20)[0] for p in PROMPTS]


@pytest.mark.parametrize("stage", ["prefill", "decode"])
async def test_a_request_that_breaks_every_step_fails_alone(tiny_model, before_forward, stage):
    expected = [reference(tiny_model(), prompt, 20)[0] for prompt in PROMPTS]
    elsewhere = {*PROMPTS[0], *PROMPTS[2], *expected[0], *expected[2]}
    own = PROMPTS[1][:-1] if stage == "prefill" else expected[1][3:-1]
    poison = next(token for token in own if token not in elsewhere)

    def fail_on_poison(inputs):
        if (inputs == poison).any():
            raise RuntimeError("poisoned")

    async with running_engine(tiny_model()) as engine:
        before_forward(fail_on_poison)
        first, culprit, last = await run_all(engine, PROMPTS)
    assert isinstance(culprit, InternalError)
    assert [first.tokens, last.tokens] == [expected[0], expected[2]]


async def test_a_metal_error_ends_the_engine_and_nothing_hangs(tiny_model, before_forward):
    def metal_fault(inputs):
        raise RuntimeError("[METAL] Command buffer execution failed: GPU Timeout Error")

    async with running_engine(tiny_model()) as engine:
        before_forward(metal_fault)
        errors = await run_all(engine, PROMPTS) + await run_all(engine, PROMPTS[:1])
        assert "GPU Timeout" in engine.fault
        assert engine.status().state == "failed"
    assert all(isinstance(error, UnavailableError) for error in errors)


async def test_a_stuck_engine_is_unhealthy_and_fails_its_requests(
    tiny_model, before_forward, monkeypatch
):
    release = threading.Event()
    async with running_engine(tiny_model()) as engine:
        monkeypatch.setattr(core_thread, "STUCK_AFTER_S", 0.2)
        before_forward(lambda inputs: release.wait())
        with pytest.raises(UnavailableError, match="stuck"):
            await collect(engine, token_request(PROMPTS[0]))
        assert engine.status().state == "failed"
        release.set()


@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
async def test_cancelling_frees_the_row_within_one_step(tiny_model, before_forward, stage):
    turnstile, passes = threading.Semaphore(0), []

    def wait_for_a_turn(inputs):
        passes.append(inputs.shape)
        turnstile.acquire()

    long_prompt = random_prompt(400, seed=0)
    async with running_engine(tiny_model(), max_batch_size=1, prefill_chunk_s=1e-6) as engine:
        before_forward(wait_for_a_turn)
        prompts = {"queued": [PROMPTS[0], long_prompt], "prefill": [long_prompt]}
        tasks = [
            asyncio.create_task(collect(engine, token_request(prompt, 10_000)))
            for prompt in prompts.get(stage, PROMPTS[:1])
        ]
        turnstile.release(5)
        await until(lambda: len(passes) == 6)
        tasks[-1].cancel()
        await asyncio.wait(tasks[-1:])
        turnstile.release(1)
        if stage == "queued":
            await until(lambda: engine.status().load.waiting == 0 or turnstile.release())
            assert len(passes) <= 9
            tasks[0].cancel()
        else:
            await until(lambda: is_idle(engine))
            assert len(passes) == 6
        turnstile.release(10_000)


async def test_a_waiting_request_gets_keep_alives(tiny_model):
    async with running_engine(tiny_model(), max_batch_size=1) as engine:
        first = Output()
        hog = asyncio.create_task(collect(engine, token_request((5,), 16_000), into=first))
        await until(lambda: first.tokens)
        updates = engine.generate(token_request((6,)))
        heartbeat = await anext(updates)
        await updates.aclose()
        hog.cancel()
    assert (heartbeat.tokens, heartbeat.finish, heartbeat.admission) == ((), None, None)


@pytest.mark.parametrize("stage", ["start", "pass"])
async def test_an_allocation_that_metal_refuses_costs_only_its_request(
    tiny_model, before_forward, monkeypatch, stage
):
    def refuse(is_large):
        if is_large:
            raise RuntimeError("[metal::malloc] Attempting to allocate 99999999999 bytes")

    def evaluate(copies, original=caches.evaluate_by_layers, **options):
        refuse(stage == "start" and any(a.shape[2] > 900 for a in caches.arrays_of(copies)))
        original(copies, **options)

    async with running_engine(tiny_model(), prefill_chunk_s=60) as engine:
        monkeypatch.setattr(caches, "evaluate_by_layers", evaluate)
        before_forward(lambda inputs: refuse(inputs.size > 500))
        *others, large = await run_all(engine, [*PROMPTS, random_prompt(1000, seed=0)])
        assert engine.status().state == "serving"
    assert isinstance(large, InternalError)
    assert "allocate" in large.message
    assert [o.tokens for o in others] == [reference(tiny_model(), p, 20)[0] for p in PROMPTS]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: shutil.rmtree(folder), "does not exist"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"x"), "cut off"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"x" * 99), "cannot load"),
        (lambda folder: edit_config(folder, model_type="unheard_of"), "unheard_of not supported"),
        (lambda folder: edit_config(folder, model_file="code.py"), "trust_remote_code"),
    ],
)
async def test_a_model_that_cannot_load_says_why(tiny_model, tmp_path, damage, message):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    damage(folder)
    with pytest.raises(UnavailableError, match=message):
        async with running_engine(folder):
            pass


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
