"""Who is refused when a model's queue is full."""

import asyncio
import contextlib
import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servicer.auth import Identity
from servicer.config import parse_config
from servicer.processing.prompts import Prompt
from servicer.protocol.errors import OverloadedError
from servicer.serving.admission import QueueEntry, requests_to_refuse
from servicer.serving.call import Call
from servicer.serving.service import Service
from tests.support.scripted import ScriptedBackend
from tests.support.waiting import until


@pytest.mark.parametrize(("have_begun", "left"), [(False, [128, 128, 0]), (True, [128, 128, 32])])
async def test_a_key_that_fills_the_queue_locks_nobody_else_out(tiny_model, have_begun, left):
    config = parse_config({"models": [{"model": str(tiny_model()), "name": "tiny"}]})
    backend = ScriptedBackend()
    begun = set()

    def script(request):
        """With `have_begun`, each request's first sequence yields a token. All then wait."""
        is_first = request.request_id not in begun
        begun.add(request.request_id)
        return [[5], asyncio.Event()] if have_begun and is_first else [asyncio.Event()]

    backend.script = script
    service = Service(config, backend)
    model = await service.registry.get(None)
    with contextlib.ExitStack() as stack:

        def ask(key, n):
            request = stack.enter_context(service.open("python", caller=Identity(key)))
            request.start(Call(model, [Prompt([1])], n=n))
            return request

        greedy = [ask("greedy", n) for n in (128, 128, 32)]
        for request in greedy if have_begun else ():
            await request.accepted()
        with pytest.raises(OverloadedError, match="limit is 288"):
            ask("greedy", 1)
        assert [ask(key, 1).open_choices for key in ("ann", "bob", "ann")] == [1, 1, 1]
        assert [request.open_choices for request in greedy] == left
        if not have_begun:
            with pytest.raises(OverloadedError, match="most waiting work"):
                await greedy[-1].accepted()


async def test_sequences_that_wait_for_a_slow_reader_count_as_waiting(tiny_model, monkeypatch):
    monkeypatch.setattr("servicer.serving.request.MAX_UNREAD_WEIGHT", 0)
    model = {"model": str(tiny_model()), "max_batch_size": 2, "max_queued_requests": 2}
    service = Service(parse_config({"models": [model]}), backend := ScriptedBackend([[5]] * 9))
    call = Call(await service.registry.get(None), [Prompt([1])], n=4)
    with service.open("python", caller=Identity("slow")) as slow:
        slow.start(call)
        await until(lambda: len(backend.requests) == 4 and not backend.generating)
        with service.open("python", caller=Identity("other")) as other:
            other.start(dataclasses.replace(call, n=1))
            assert (slow.open_choices, other.open_choices) == (4, 1)


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 12)), max_size=40))
def test_the_queue_stays_within_its_capacity_and_only_the_heaviest_tenant_is_refused(arrivals):
    def waiting(tenant):
        return sum(entry.waiting for entry in held if entry.tenant == tenant)

    held = []
    for number, (tenant, size) in enumerate(arrivals):
        arrival = QueueEntry(str(number), tenant, size)
        refused = requests_to_refuse(held, arrival, 20)
        held.append(arrival)
        for entry in refused:
            assert sum(map(waiting, "abcd")) > 20
            assert entry is [own for own in held if own.tenant == entry.tenant][-1]
            if entry is arrival:
                # It would not have fitted even with each heavier tenant cut down to its size.
                assert sum(min(waiting(other), waiting(tenant)) for other in "abcd") > 20
            else:
                assert waiting(entry.tenant) == max(map(waiting, "abcd"))
            held.remove(entry)
        assert sum(map(waiting, "abcd")) <= 20
