"""The ingress's queue, its links and the worker's replica, joined without Ray."""

import asyncio
import contextlib
import dataclasses
from types import SimpleNamespace

import pytest

from deployments import ray_internals
from deployments.ingress import failover, link
from deployments.ingress.pool import Pool
from deployments.ingress.seat import Seat
from deployments.ledger import Assignment, Share
from deployments.worker import replica
from servicer.config import ModelConfig
from servicer.protocol.backend import EngineOutput, SequenceStart
from servicer.protocol.errors import UnavailableError
from servicer.protocol.prefix_keys import CachedPrefixes, prefix_keys
from servicer.protocol.status import EngineLoad, Machine, WorkerStatus
from tests.support.engines import collect, token_request
from tests.support.waiting import until

CONFIG = ModelConfig(model="auto", name="tiny", max_batch_size=4)
LOAD = EngineLoad(0, 0, 0, 500, 40, max_sequence_tokens=300_000, kv_capacity_tokens=10**6)


class HeldEngine:
    """Each sequence gives a token once prompts are read, and ends when it is let go."""

    cached, fault, held, least, kv_store = CachedPrefixes(), None, (), (), None

    def __init__(self):
        self.state, self.load, self.rows, self.started = "serving", LOAD, [], []
        self.reading = asyncio.Event()
        self.reading.set()

    def status(self):
        return WorkerStatus("id", "tiny", Machine("mac", "", 0), self.state, load=self.load)

    def set_memory_limits(self, size):
        pass

    async def start(self, obtain):
        pass

    async def stop(self):
        pass

    async def generate(self, request, kv_peer, must_leave):
        self.started.append(request)
        self.rows.append(end := asyncio.Event())
        try:
            await self.reading.wait()
            yield EngineOutput((1,), admission=SequenceStart("mac", 0, 0))
            await end.wait()
            if self.state != "serving":
                raise UnavailableError("it died")
            yield EngineOutput((2,), finish="length")
        finally:
            self.rows.remove(end)


class Response:
    def __init__(self, call):
        self._call = call

    def __await__(self):
        return self._call.__await__()

    def __anext__(self):
        return anext(self._call)

    def cancel(self):
        pass


class Cluster:
    def __init__(self):
        self.workers, self.sent, self.kv_peers, self.tasks = {}, [], [], []
        self.pool = Pool(CONFIG, link.Poller(), lambda message: None)
        self.backend = failover.Failover(self.pool, wait_s=lambda: 60)

    def call(self, method, *arguments, replica):
        if method == "generate":
            self.sent.append(arguments[0])
            self.kv_peers.append((replica, arguments[2] and arguments[2].machine))
        return Response(getattr(self.workers[replica], method)(*arguments))

    async def add_worker(self):
        engine = HeldEngine()
        methods = {"_make_engine": lambda *_, **__: engine, "__del__": lambda self: None}
        worker = object.__new__(type("Worker", (replica.Worker,), methods))
        await worker.__init__(CONFIG, "fleet")
        self.workers[name := str(len(self.workers))] = worker
        handle = SimpleNamespace(name=name, report="report", options=lambda **options: "generate")
        shares = [Share(node=name, memory_request=1, grant=1, held=1)]
        assignment = Assignment(id=name, config=CONFIG, version="", shares=shares, takes_spare=True)
        self.pool.seats.append(Seat(assignment, [Machine(name, "", 0)], handle))
        self.pool.refresh()
        await until(lambda: len(self.pool.statuses()) == len(self.workers))
        return engine

    def ask(self, prompt, name, *, n=1, **fields):
        request = token_request(prompt, prompt_id=name * (n > 1), **fields)
        request = dataclasses.replace(request, request_id=name)
        tasks = [asyncio.create_task(collect(self.backend, request)) for _ in range(n)]
        self.tasks += tasks
        return tasks


@pytest.fixture
async def fleet(monkeypatch):
    cluster = Cluster()
    context = SimpleNamespace(app_name="app", replica_id=SimpleNamespace(unique_id="id"))
    monkeypatch.setattr(replica.serve, "get_replica_context", lambda: context)
    monkeypatch.setattr(replica, "configure_logging", lambda: None)
    monkeypatch.setattr(ray_internals, "call", cluster.call)
    monkeypatch.setattr(ray_internals, "routable_replicas", lambda handle: {handle.name})
    monkeypatch.setattr(link, "POLL_INTERVAL_S", 0.02)
    monkeypatch.setattr(link, "LOST_AFTER_S", 60)
    yield cluster
    cluster.pool.close()
    for task in cluster.tasks + [t for worker in cluster.workers.values() for t in worker._tasks]:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def finish(engine, tasks):
    def let_go():
        for row in engine.rows:
            row.set()
        return all(task.done() for task in tasks)

    await until(let_go)
    assert {task.result().finish for task in tasks} == {"length"}


@pytest.mark.parametrize("caller", ["another", ""])
async def test_after_128_choices_another_request_gets_the_next_free_row(fleet, caller):
    engine = await fleet.add_worker()
    fleet.ask([1], "many", n=128)
    await until(lambda: len(engine.rows) == 4)
    fleet.ask([2], "small", tenant=caller)
    await until(lambda: len(fleet.pool.backlog.waiting) == 125)
    engine.rows[0].set()
    await until(lambda: len(engine.started) == 5)
    assert engine.started[4].request_id == "small"


async def test_a_long_prompt_is_hashed_and_sent_once_and_takes_one_row_until_it_is_read(
    fleet, monkeypatch
):
    hashed = []

    def counting(tokens, weights, salt, known=()):
        hashed.append(len(tokens) - 16 * len(known))
        return prefix_keys(tokens, weights, salt, known)

    monkeypatch.setattr(failover, "prefix_keys", counting)
    monkeypatch.setattr(link, "prefix_keys", counting)
    engine, prompt = await fleet.add_worker(), (5,) * 200_000
    engine.reading.clear()
    tasks = fleet.ask(prompt, "many", n=128, grammar="a grammar") + fleet.ask([2], "small")
    await until(lambda: len(engine.started) == 2)
    assert [request.request_id for request in engine.started] == ["many", "small"]
    engine.reading.set()
    await finish(engine, tasks)
    assert sum(len(request.prompt) for request in fleet.sent) == 200_001
    assert 200_000 < sum(hashed) < 201_000
    assert sum((r.prompt, r.grammar) == (prompt, "a grammar") for r in engine.started) == 128
    monkeypatch.setattr(replica, "LEASE_S", 0)
    await until(lambda: not fleet.workers["0"]._prompts)


async def test_choices_that_lose_their_worker_take_their_prompt_to_another_once(fleet):
    first = await fleet.add_worker()
    tasks = fleet.ask([5] * 100, "many", n=8)
    await until(lambda: len(first.rows) == 4)
    second = await fleet.add_worker()
    first.state = "failed"
    for row in first.rows:
        row.set()
    await finish(second, tasks)
    assert sum(len(request.prompt) for request in fleet.sent) == 200


async def test_a_new_worker_drains_the_backlog(fleet):
    first = await fleet.add_worker()
    for number in range(10):
        fleet.ask([number], str(number))
    await until(lambda: len(first.rows) == 4)
    second = await fleet.add_worker()
    await until(lambda: len(second.rows) == 4)
    assert len(fleet.pool.backlog.waiting) == 2


async def test_a_burst_spreads_over_equal_workers_before_either_reports_it(fleet):
    engines = [await fleet.add_worker(), await fleet.add_worker()]
    for number in range(4):
        fleet.ask([number] * 1500, str(number))
    await until(lambda: sum(len(engine.started) for engine in engines) == 4)
    assert [len(engine.started) for engine in engines] == [2, 2]


async def test_only_one_sequence_waits_for_memory_inside_a_worker_and_small_ones_pass(fleet):
    engine = await fleet.add_worker()
    engine.reading.clear()
    engine.load = dataclasses.replace(LOAD, kv_capacity_tokens=1000)
    await until(lambda: fleet.pool.serving[0].capacity == 1000)
    for name, length in [("a", 700), ("b", 700), ("c", 700), ("small", 10)]:
        fleet.ask([1] * length, name)
    await until(lambda: len(engine.started) == 3)
    assert [request.request_id for request in engine.started] == ["a", "b", "small"]


@pytest.mark.parametrize("holder", [0, 1])
async def test_a_prompt_goes_to_the_busier_worker_that_reports_its_prefix(fleet, holder):
    engines, prompt = [await fleet.add_worker(), await fleet.add_worker()], tuple(range(3000))
    engines[holder].cached = CachedPrefixes(
        1, frozenset(prefix_keys(prompt, CONFIG.cache_namespace, ""))
    )
    await until(lambda: fleet.pool.serving[holder]._cached.version)
    for number in range(3):
        fleet.ask(prompt[: 1000 * (number + 1)], str(number))
    await until(lambda: sum(len(engine.started) for engine in engines) == 3)
    assert len(engines[holder].started) == 3


@pytest.mark.parametrize(
    ("cached", "salt", "kv_peer"), [(1000, "ann", "0"), (200, "ann", None), (1000, "bob", None)]
)
async def test_a_worker_is_told_of_another_that_has_much_more_of_the_prompt(
    fleet, cached, salt, kv_peer
):
    first, prompt = await fleet.add_worker(), [5] * 1000
    first.cached = CachedPrefixes(
        1, frozenset(prefix_keys(prompt[:cached], CONFIG.cache_namespace, salt))
    )
    first.load = dataclasses.replace(LOAD, max_sequence_tokens=1000)
    await until(lambda: fleet.pool.serving[0].room == 1000)
    await finish(
        await fleet.add_worker(), fleet.ask(prompt, "too long for the first", cache_salt="ann")
    )
    assert fleet.kv_peers == [("1", kv_peer)]
