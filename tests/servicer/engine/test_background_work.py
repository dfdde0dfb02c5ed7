"""Background work on the real engine: pauses and preemptions change no token."""

import asyncio

import pytest

from servicer.engine.device_lock import DeviceLock
from servicer.protocol import fairness
from tests.support.engines import (
    KINDS,
    Output,
    always_draft,
    collect,
    on_core,
    random_prompt,
    reference,
    running_engine,
    token_request,
)
from tests.support.pipelines import LAYERS, running_pipeline, write_split_model
from tests.support.waiting import until


async def start_job(engine, rows, tokens):
    prompts = [random_prompt(20 + 9 * seed, seed) for seed in range(rows)]
    outputs = {prompt: Output() for prompt in prompts}
    runs = [
        collect(engine, token_request(prompt, tokens, priority="background"), into=output)
        for prompt, output in outputs.items()
    ]
    running = asyncio.gather(*runs)
    await until(lambda: all(output.tokens for output in outputs.values()))
    return running, outputs


@pytest.mark.parametrize("kind", [*KINDS, "split"])
async def test_turns_between_the_priorities_change_no_token(
    kind, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(fairness, "BACKGROUND_SHARE", 0.5)
    monkeypatch.setattr(fairness, "BACKGROUND_TURN_S", 0.005)
    always_draft(monkeypatch)
    settings = {"max_batch_size": 3, "speculation": kind != "plain"}
    if kind == "split":
        folder = write_split_model(tmp_path, "sliding")
        started = running_pipeline(folder, (3, LAYERS), **settings)
    else:
        started = running_engine(folder := tiny_model(kind), **settings)
    async with started as engine:
        job, outputs = await start_job(engine, 3, 80)
        chats = [random_prompt(70, seed) for seed in (7, 8)]
        for prompt in chats:
            outputs[prompt] = await collect(engine, token_request(prompt, 80))
        await job
    for prompt, output in outputs.items():
        assert output.tokens == reference(folder, prompt, 80)[0]


@pytest.mark.parametrize("kind", ["plain", "recurrent"])
async def test_a_job_that_loses_its_memory_to_a_chat_loses_no_token(kind, tiny_model):
    folder = tiny_model(kind)
    async with running_engine(folder) as engine:
        budget = 3 * engine._thread.capabilities.cost.row_bytes(420)
    async with running_engine(folder, kv_cache_budget=budget) as engine:
        job, outputs = await start_job(engine, 3, 100)
        await collect(engine, token_request(random_prompt(600, 9), 2))
        await job
        assert engine.status().load.preemptions
    for prompt, output in outputs.items():
        assert output.tokens == reference(folder, prompt, 100)[0]


async def test_a_job_pauses_while_another_model_on_its_mac_has_a_chat(tiny_model, monkeypatch):
    monkeypatch.setenv("MLX_FLEET_NODE_NAME", "the Mac of this test")
    monkeypatch.setattr(fairness, "BACKGROUND_SHARE", 0)
    async with running_engine(tiny_model()) as batch, running_engine(tiny_model()) as chatting:
        job, outputs = await start_job(batch, 1, 15_000)
        (output,) = outputs.values()
        chat = asyncio.create_task(
            collect(chatting, token_request([5], 15_000), into=(answer := Output()))
        )
        await until(lambda: answer.tokens)
        for _ in range(4):
            made = await on_core(batch, lambda core: len(core.scheduler.running[0].output))
        said = len(answer.tokens)
        await until(lambda: len(answer.tokens) > said + 50)
        assert len(output.tokens) <= made + 1
        assert not DeviceLock("another Mac").is_held_by_another()
        chat.cancel()
        await until(lambda: len(output.tokens) > made + 10)
        job.cancel()
        await asyncio.gather(job, chat, return_exceptions=True)
