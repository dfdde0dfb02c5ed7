"""The failover rules, against workers that fail on cue."""

import asyncio
import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from deployments.ingress.failover import Failover
from deployments.ingress.link import WorkerLostError
from deployments.ingress.pool import Pool
from servicer.config import ModelConfig
from servicer.protocol.backend import EngineOutput
from servicer.protocol.errors import InternalError, PreconditionError, UnavailableError
from servicer.protocol.images import ImageInput
from servicer.protocol.status import Health
from tests.support.engines import collect, token_request
from tests.support.waiting import until
from tests.support.watched_fleet import WORKER


class FakePool:
    """Its workers count from 0, and each dies after the next number of tokens in `lives`."""

    def __init__(self, workers, lives):
        self.config = SimpleNamespace(name="tiny", cache_namespace="")
        self.backlog = self
        self.changed = asyncio.Event()
        self.serving = [self] * workers
        self.is_hopeless = False
        self.lives = list(lives)

    def health(self):
        return Health(False, "every Mac is asleep")

    def able(self, request):
        return self.serving

    @contextlib.contextmanager
    def claiming(self, claim):
        (grant := asyncio.Future()).set_result(self)
        yield grant

    async def generate(self, claim):
        request = claim.request
        life = self.lives.pop(0) if self.lives else request.max_tokens
        for count, token in enumerate(range(len(request.resumed), request.max_tokens)):
            if count == life:
                self.serving.pop()
                raise WorkerLostError("its process ended")
            yield EngineOutput(
                (token,), finish="length" if token == request.max_tokens - 1 else None
            )


async def test_a_stream_that_makes_progress_outlives_many_workers():
    pool = FakePool(workers=9, lives=[20, 0, 20, 0, 20, 20])
    output = await collect(Failover(pool, wait_s=lambda: 1), token_request([1], 100))
    assert output.tokens == list(range(100))


async def test_a_request_that_kills_workers_is_given_up_and_spares_the_last():
    pool = FakePool(workers=3, lives=[0] * 9)
    running = asyncio.create_task(collect(Failover(pool, wait_s=lambda: 60), token_request([1])))
    await until(lambda: len(pool.serving) == 1)
    await asyncio.wait([running], timeout=0.5)
    assert len(pool.serving) == 1
    pool.serving.append(pool)
    with pytest.raises(InternalError, match="lost its worker 3 times"):
        await running
    assert len(pool.serving) == 1


async def test_with_no_worker_a_stream_waits_for_one_but_not_for_ever():
    pool = FakePool(workers=1, lives=[5])
    running = asyncio.create_task(
        collect(Failover(pool, wait_s=lambda: 60), token_request([1], 10))
    )
    await until(lambda: not pool.serving)
    pool.serving.append(pool)
    assert (await running).tokens == list(range(10))

    with pytest.raises(UnavailableError, match=r"after 0.1 s: every Mac is asleep"):
        await collect(Failover(FakePool(1, [5]), wait_s=lambda: 0.1), token_request([1], 10))


def test_a_long_sequence_waits_for_a_worker_that_is_large_enough():
    pool = Pool(ModelConfig(model="auto"), None, print)
    pool.seats = [SimpleNamespace(link=(small := SimpleNamespace(state="serving", room=100)))]
    pool.rooms = {"small": 100, "large and asleep": 500}
    able = [pool.able(token_request([1] * length)) for length in (99, 100, 500)]
    assert able == [[small], [], [small]]


async def test_images_go_to_a_worker_that_takes_them_and_wait_only_if_one_has():
    pool, request = (
        Pool(ModelConfig(model="auto"), None, str),
        token_request([1, 2], images=[ImageInput(b"", b"", ((0, 1),))]),
    )
    status = replace(WORKER, detail="It takes no images.")
    blind, seeing = (
        SimpleNamespace(state="serving", room=9, takes_images=sees, status=status)
        for sees in (False, True)
    )
    pool.seats = [SimpleNamespace(link=blind), SimpleNamespace(link=seeing)]
    assert pool.able(request) == [seeing]
    del pool.seats[1]
    with pytest.raises(PreconditionError, match="On studio: It takes no images"):
        await collect(Failover(pool, wait_s=lambda: 60), request)
    pool._on_change(replace(status, takes_images=True))
    with pytest.raises(UnavailableError, match="none that takes images"):
        await collect(Failover(pool, wait_s=lambda: 0.1), request)
