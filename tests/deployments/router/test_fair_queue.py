"""The router's queue and its endpoints, in front of real workers without Ray."""

import dataclasses

import pytest

from deployments import timeouts
from deployments.router import endpoint, failover
from servicer.protocol.errors import PreconditionError, UnavailableError
from servicer.protocol.images import ImageInput
from servicer.protocol.prefix_keys import CachedPrefixes, prefix_keys
from tests.support.in_process_fleet import LOAD, finish, in_process_fleet
from tests.support.waiting import until


@pytest.fixture
async def fleet(monkeypatch):
    async with in_process_fleet(monkeypatch) as fleet:
        yield fleet


@pytest.mark.parametrize("caller", ["another", ""])
async def test_after_128_choices_another_request_gets_the_next_free_row(fleet, caller):
    engine = await fleet.add_worker()
    fleet.ask([1], "many", n=128)
    await until(lambda: len(engine.rows) == 4)
    fleet.ask([2], "small", tenant=caller)
    await until(lambda: len(fleet.queue().waiting) == 125)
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
    monkeypatch.setattr(endpoint, "prefix_keys", counting)
    engine, prompt = await fleet.add_worker(), (5,) * 200_000
    engine.prefilling.clear()
    tasks = fleet.ask(prompt, "many", n=128, grammar="a grammar") + fleet.ask([2], "small")
    await until(lambda: len(engine.started) == 2)
    assert [request.request_id for request in engine.started] == ["many", "small"]
    engine.prefilling.set()
    await finish([engine], tasks)
    assert sum(len(request.prompt) for request in fleet.sent) == 200_001
    assert 200_000 < sum(hashed) < 201_000
    assert sum((r.prompt, r.grammar) == (prompt, "a grammar") for r in engine.started) == 128
    monkeypatch.setattr(timeouts, "ROUTER_LEASE_S", 0)
    (worker,) = fleet.workers.values()
    await until(lambda: not worker._prompts)


async def test_choices_that_lose_their_worker_take_their_prompt_to_another_once(fleet):
    first = await fleet.add_worker()
    tasks = fleet.ask([5] * 100, "many", n=8)
    await until(lambda: len(first.rows) == 4)
    second = await fleet.add_worker()
    first.state = "failed"
    for row in first.rows:
        row.set()
    await finish([second], tasks)
    assert sum(len(request.prompt) for request in fleet.sent) == 200


async def test_a_new_worker_takes_from_the_queue(fleet):
    first = await fleet.add_worker()
    for number in range(10):
        fleet.ask([number], str(number))
    await until(lambda: len(first.rows) == 4)
    second = await fleet.add_worker()
    await until(lambda: len(second.rows) == 4)
    assert len(fleet.queue().waiting) == 2


async def test_a_burst_spreads_over_equal_workers_before_either_reports_it(fleet):
    engines = [await fleet.add_worker(), await fleet.add_worker()]
    for number in range(4):
        fleet.ask([number] * 1500, str(number))
    await until(lambda: sum(len(engine.started) for engine in engines) == 4)
    assert [len(engine.started) for engine in engines] == [2, 2]


async def test_only_one_sequence_waits_for_memory_inside_a_worker_and_small_ones_pass(fleet):
    engine = await fleet.add_worker()
    engine.prefilling.clear()
    engine.load = dataclasses.replace(LOAD, kv_capacity_tokens=1000)
    await until(lambda: fleet.queue().ready[0].load.kv_capacity_tokens == 1000)
    for name, length in [("a", 700), ("b", 700), ("c", 700), ("small", 10)]:
        fleet.ask([1] * length, name)
    await until(lambda: len(engine.started) == 3)
    assert [request.request_id for request in engine.started] == ["a", "b", "small"]


@pytest.mark.parametrize("holder", [0, 1])
async def test_a_prompt_goes_to_the_busier_worker_that_reports_its_prefix(fleet, holder):
    engines, prompt = [await fleet.add_worker(), await fleet.add_worker()], tuple(range(3000))
    engines[holder].cached = CachedPrefixes(
        1, frozenset(prefix_keys(prompt, fleet.revision.config.cache_namespace, ""))
    )
    await until(lambda: fleet.queue().ready[holder]._cached.version)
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
        1, frozenset(prefix_keys(prompt[:cached], fleet.revision.config.cache_namespace, salt))
    )
    first.load = dataclasses.replace(LOAD, max_sequence_tokens=1000)
    await until(lambda: fleet.queue().ready[0].load.max_sequence_tokens == 1000)
    second = await fleet.add_worker()
    await finish([second], fleet.ask(prompt, "too long for the first", cache_salt="ann"))
    assert fleet.kv_peers == [("1", kv_peer)]


async def test_a_long_sequence_waits_for_a_worker_that_is_large_enough(fleet):
    small, large = await fleet.add_worker(), await fleet.add_worker()
    for engine, tokens in ((small, 100), (large, 500)):
        engine.load = dataclasses.replace(LOAD, max_sequence_tokens=tokens)
    await until(lambda: fleet.queue().capacities == {"0": 100, "1": 500})
    large.state = "failed"
    await until(lambda: len(fleet.queue().ready) == 1)
    eligible = [fleet.queue().eligible(length, has_images=False) for length in (99, 100, 500)]
    assert eligible == [fleet.queue().ready, [], fleet.queue().ready]


async def test_images_go_to_a_worker_that_takes_them_and_wait_only_if_one_has(monkeypatch):
    images = [ImageInput(b"", b"", ((0, 1),))]
    async with in_process_fleet(monkeypatch, wait_s=0.1) as fleet:
        await fleet.add_worker()
        with pytest.raises(PreconditionError, match="On 0: It takes no images"):
            await fleet.ask([1, 2], "early", images=images)[0]
        (seeing := await fleet.add_worker()).takes_images = True
        await until(lambda: fleet.queue().has_taken_images)
        await finish([seeing], fleet.ask([1, 2], "seen", images=images))
        seeing.state = "failed"
        await until(lambda: len(fleet.queue().ready) == 1)
        with pytest.raises(UnavailableError, match="none that takes images"):
            await fleet.ask([1, 2], "late", images=images)[0]


@pytest.mark.parametrize(("n", "rows"), [(4, [0, 4]), (7, [3, 4]), (64, [4, 4])])
async def test_the_samples_that_one_worker_cannot_hold_spread_to_another(fleet, n, rows):
    engines = [await fleet.add_worker(), await fleet.add_worker()]
    fleet.ask([5] * 100, "many", n=n)
    await until(lambda: sum(len(engine.rows) for engine in engines) == sum(rows))
    assert sorted(len(engine.rows) for engine in engines) == rows
    assert sum(len(request.prompt) for request in fleet.sent) == 100 * (1 + (n > 4))


async def test_a_job_in_every_row_keeps_no_chat_from_a_worker(fleet):
    engine = await fleet.add_worker()
    engine.load = dataclasses.replace(LOAD, kv_capacity_tokens=1000)
    await until(lambda: fleet.queue().ready[0].load.kv_capacity_tokens == 1000)
    for number in range(6):
        fleet.ask([number] * 240, f"job {number}", priority="background")
    await until(lambda: len(engine.rows) == 4)
    for number in range(5):
        fleet.ask([number] * 200, f"chat {number}")
    await until(lambda: len(engine.rows) == 8)
    assert [p.request.request_id for p in fleet.queue().waiting] == ["job 4", "job 5", "chat 4"]


async def test_a_chat_goes_to_the_worker_with_a_job_rather_than_to_one_with_a_chat(fleet):
    with_job = await fleet.add_worker()
    fleet.ask([1], "job", n=4, priority="background")
    await until(lambda: len(with_job.rows) == 4)
    (with_chat := await fleet.add_worker()).takes_images = True
    await until(lambda: fleet.queue().has_taken_images)
    fleet.ask([2], "first", images=[ImageInput(b"", b"", ((0, 1),))])
    await until(lambda: with_chat.rows)
    fleet.ask([3], "second")
    await until(lambda: len(with_job.rows) + len(with_chat.rows) == 6)
    assert with_job.started[-1].request_id == "second"


async def test_a_free_row_goes_to_the_tenant_that_was_served_less_lately(fleet):
    engine = await fleet.add_worker()
    await finish([engine], fleet.ask([1] * 4000, "earlier", tenant="heavy"))
    fleet.ask([1], "filling", n=4, tenant="other")
    await until(lambda: len(engine.rows) == 4)
    for tenant in ("heavy", "light"):
        fleet.ask([2], tenant, tenant=tenant)
    await until(lambda: len(fleet.queue().waiting) == 2)
    engine.rows[0].set()
    await until(lambda: len(engine.started) == 6)
    assert engine.started[-1].tenant == "light"
