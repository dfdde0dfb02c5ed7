"""Helpers that run the real engine, and mlx-lm's own generator as the independent reference."""

import asyncio
import contextlib
import functools
import random
import threading
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from servicer.config import ModelConfig
from servicer.engine.async_engine import AsyncEngine
from servicer.engine.scheduler import pass_costs
from servicer.engine.scheduler import speculation as speculation_policy
from servicer.protocol.backend import GenerateRequest
from servicer.protocol.sampling import SamplingParams
from tests.support.tiny_models import VOCAB_SIZE
from tests.support.waiting import until

GREEDY = SamplingParams(temperature=0)
KINDS = ["plain", "sliding", "recurrent"]


def random_prompt(length, seed):
    generator = random.Random(seed)
    return tuple(generator.randrange(3, VOCAB_SIZE) for _ in range(length))


def token_request(prompt, max_tokens=12, sampling=GREEDY, **fields):
    return GenerateRequest("id", "tiny", tuple(prompt), max_tokens, sampling, **fields)


@functools.cache
def reference_model(folder):
    return load_model(folder)[0]


def reference(folder, prompt, count):
    """Greedy tokens and their rows of log-probabilities, from mlx-lm."""
    steps = list(generate_step(mx.array(prompt), reference_model(folder), max_tokens=count))
    return [int(token) for token, _ in steps], np.array(mx.stack([row for _, row in steps]))


@contextlib.asynccontextmanager
async def running_engine(folder, *, speculation=False, **settings):
    """Start an engine. Speculation is off by default, since drafts depend on measured speed."""
    config = ModelConfig(model=str(folder), name="tiny", speculation=speculation, **settings)
    engine = AsyncEngine(config, worker_id="test")
    await engine.start()
    try:
        yield engine
    finally:
        await engine.stop()


@dataclass
class Output:
    """Everything that `collect` has received from one stream."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: tuple | None = None
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    finish: str | None = None


async def collect(backend, request, *, leave_after=None, into=None, **options):
    """Read a stream to its end, or close it after `leave_after` tokens."""
    output = into or Output()
    async with contextlib.aclosing(backend.generate(request, **options)) as updates:
        async for update in updates:
            output.tokens += update.tokens
            output.logprobs += update.logprobs
            output.drafted += update.drafted
            output.accepted += update.accepted
            output.finish = update.finish
            if update.prompt_logprobs is not None:
                output.prompt_logprobs = update.prompt_logprobs
            if update.admission:
                output.cached_tokens = update.admission.cached_tokens
            if leave_after is not None and len(output.tokens) >= leave_after:
                break
    return output


async def on_core(engine, function):
    """Call `function` with the engine's core on the MLX thread, between two steps."""
    return await asyncio.wrap_future(engine._thread.call(function))


def always_draft(monkeypatch):
    """Make verification seem free, so that drafts do not depend on this machine's speed."""
    for name in ("VERIFYING_COST", "TOKEN_COST", "MODEL_TOKEN_COST"):
        monkeypatch.setattr(pass_costs, name, 1e-3)
    monkeypatch.setattr(speculation_policy, "MIN_PROBABILITY", 1e-3)
    monkeypatch.setattr(speculation_policy, "MIN_GAIN", 1)
    for name in ("calibrate", "record", "record_model_token"):
        monkeypatch.setattr(pass_costs.PassCosts, name, lambda *arguments: None)


async def together(engine, requests):
    """Submit the requests so that all arrive in one step, and return their outputs or errors."""
    held, release = threading.Event(), threading.Event()
    engine._thread.call(lambda core: (held.set(), release.wait()))
    await until(held.is_set)
    runs = asyncio.gather(*(collect(engine, r) for r in requests), return_exceptions=True)
    await until(lambda: engine._thread._inbox.qsize() >= len(requests))
    release.set()
    return await runs


def is_idle(engine):
    load = engine.status().load
    return load.running == load.waiting == 0
