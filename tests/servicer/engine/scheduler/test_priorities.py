"""Background work beside interactive work, over a simulated executor with a clock of its own."""

import pytest

from servicer.engine.scheduler.kv_manager import OVERDUE_AFTER_S
from servicer.engine.scheduler.speculation import Speculator
from servicer.protocol.fairness import BACKGROUND_SHARE, EXPECTS_INTERACTIVE_S, HALF_LIFE_S
from tests.support.simulated_engine import (
    COPY,
    PLAIN,
    RECURRENT,
    SimulatedEngine,
    right_answer,
    words,
)

both_kinds = pytest.mark.parametrize("kind", [PLAIN, RECURRENT])


def start_job(engine, rows, *, length=40, tokens=300):
    job = [engine.add(words(length, n), tokens, priority="background") for n in range(rows)]
    engine.run(lambda: all(answer.tokens for answer in job[: engine.limits.max_rows]))
    return job


def assert_whole(answers):
    for answer in answers:
        request = answer.sequence.request
        assert answer.tokens == right_answer(request.prompt, request.max_tokens)


def work_of(steps):
    return [(len(s.prefills), s.eager, s.samples_in_prefill) for s in steps]


@both_kinds
def test_beside_a_job_in_every_row_a_chat_takes_the_steps_of_an_idle_worker(kind):
    idle, busy = SimulatedEngine(kind, rows=4), SimulatedEngine(kind, rows=4)
    job = start_job(busy, 8)
    before, prefilled = len(busy.steps), busy.executor.prefilled
    for engine in (idle, busy):
        chat = engine.add(words(150, 99), 20)
        engine.run(lambda chat=chat: chat.ended)
    assert work_of(busy.steps[before:]) == work_of(idle.steps)
    assert {step.priority for step in busy.steps[before:]} == {"interactive"}
    busy.run()
    assert_whole([*job, chat])
    # Pausing cost the job nothing: only its four waiting prompts were left to prefill.
    assert busy.executor.prefilled == prefilled + 149 + 4 * 39


@both_kinds
def test_a_job_gives_its_memory_to_a_chat_and_loses_no_token(kind):
    engine = SimulatedEngine(kind, budget=4000, rows=4)
    job = start_job(engine, 4, tokens=100)
    chat = engine.add(words(2900, 99), 20)
    engine.step()
    assert chat.cached == 0
    assert engine.scheduler.load().preemptions > 0
    engine.run()
    assert_whole([*job, chat])


def test_a_job_that_waits_for_memory_holds_back_no_chat():
    engine = SimulatedEngine(budget=3000)
    start_job(engine, 1, length=1000)
    engine.add(words(2500, 1), priority="background")
    engine.step()
    chat = engine.add(words(800, 2))
    engine.step()
    assert chat.cached == 0


def test_under_endless_interactive_work_a_job_gets_its_share_of_the_time():
    engine = SimulatedEngine(rows=2)
    job = start_job(engine, 1, tokens=3000)
    before, chat = len(engine.steps), engine.add([1, 2], 2500)
    engine.run(lambda: chat.ended)
    share = sum(step.priority == "background" for step in engine.steps[before:]) / 2500
    assert share == pytest.approx(BACKGROUND_SHARE, rel=0.2)
    assert 100 < len(job[0].tokens) < 160


def test_a_job_that_chats_keep_out_of_memory_gets_it_in_the_end():
    engine = SimulatedEngine(budget=2000)
    engine.executor.pass_s = 0.2
    chats = [engine.add(words(500, 0), 30)]
    job = engine.add(words(1000, 99), 50, priority="background")
    while not job.ended:
        if sum(not chat.ended for chat in chats) < 3:
            chats.append(engine.add(words(500, len(chats)), 30 + len(chats) % 7))
        engine.step()
        assert job.cached is None or engine.now > OVERDUE_AFTER_S
        assert engine.now < 3 * OVERDUE_AFTER_S
    engine.run()
    assert_whole([job, *chats])


def test_a_jobs_steps_are_short_only_while_chats_are_expected():
    def steps(priority, *, chat_ago_s=None):
        engine = SimulatedEngine()
        if chat_ago_s is not None:
            engine.ask([1, 2])
            engine.now += chat_ago_s
            engine.steps.clear()
        engine.add(words(30, 1), 50, priority=priority)
        engine.ask(words(400, 0), 20, priority=priority)
        return engine.steps

    full = work_of(steps("interactive"))
    assert work_of(steps("background")) == full
    assert work_of(steps("background", chat_ago_s=EXPECTS_INTERACTIVE_S + 1)) == full
    short = steps("background", chat_ago_s=1)
    assert max(len(p.tokens) for step in short for p in step.prefills) == 25
    assert all(step.eager for step in short if step.buckets)
    assert all(step.collect_only for step in short if step.buckets and step.prefills)


def test_a_job_pauses_for_the_interactive_work_of_another_model():
    engine = SimulatedEngine()
    (job,) = start_job(engine, 1)
    engine.scheduler.turns.is_device_busy = True
    engine.step()
    made = len(job.tokens)
    for _ in range(100):
        engine.step()
    assert (len(job.tokens), engine.steps[-1].has_work) == (made, False)
    engine.run(lambda: len(job.tokens) > made)


def test_both_priorities_speculate():
    engine = SimulatedEngine(speculator=Speculator())
    job = engine.add([COPY, *words(40, 1)], 3000, priority="background")
    engine.run(lambda: job.drafted)
    chat = engine.add([COPY, *words(40, 2)], 3000)
    drafted = job.drafted
    engine.run(lambda: chat.ended)
    assert (chat.accepted > 1500, job.drafted > drafted) == (True, True)
    engine.run()
    assert_whole([job, chat])


@pytest.mark.parametrize(("pause_s", "winner"), [(0, "light"), (12 * HALF_LIFE_S, "heavy")])
def test_the_next_row_goes_to_whoever_was_served_less_lately(pause_s, winner):
    engine = SimulatedEngine(rows=1)
    engine.ask([1, 2], 500, tenant="heavy")
    engine.now += pause_s
    waiting = {tenant: engine.add([3, 4], tenant=tenant) for tenant in ("heavy", "light")}
    engine.step()
    assert [tenant for tenant, answer in waiting.items() if answer.cached is not None] == [winner]
