"""The scheduler, over a simulated executor."""

import dataclasses
import random

import pytest

from servicer.engine.scheduler.capabilities import KvCost, ModelCapabilities
from servicer.engine.scheduler.speculation import Speculator
from servicer.protocol.backend import PRIORITIES
from servicer.protocol.errors import MigrationError
from tests.support.simulated_engine import (
    COPY,
    PLAIN,
    RECURRENT,
    SimulatedEngine,
    right_answer,
    words,
)

CAPABILITIES = {
    "plain": PLAIN,
    "recurrent": RECURRENT,
    "sliding": ModelCapabilities(KvCost(1, windows=((64, 3),)), rewindable=False),
    "bucketed": ModelCapabilities(KvCost(1), decoding="bucketed", packs=False),
    "single": ModelCapabilities(KvCost(0, growing_bytes=1), False, "single", packs=False),
}


@pytest.mark.parametrize("kind", CAPABILITIES)
@pytest.mark.parametrize("seed", range(7))
def test_a_random_workload_stays_within_budget_and_every_answer_ends_right(kind, seed):
    chance = random.Random(seed)
    engine = SimulatedEngine(
        CAPABILITIES[kind],
        budget=chance.choice([2200, 3000, 6000, 50_000]),
        cache=chance.choice([None, None, 0, 700]),
        rows=chance.choice([1, 3, 32]),
        speculator=Speculator(has_draft_model=seed == 3) if seed % 2 else None,
    )
    has_faults = seed % 5 == 0
    engine.executor.fails = lambda: has_faults and chance.random() < 0.01
    prefixes, asked, cancelled = [[], [COPY, *words(40, 1)], words(300, 2)], [], set()
    for number in range(40):
        prefix = chance.choice(prefixes)[: chance.choice([17, 800, 800])]
        prompt = prefix + words(chance.choice([1, 1, 5, 30, 200]), chance.randrange(8))
        count, choices = chance.choice([1, 2, 10, 40, 300]), chance.choice([1, 1, 1, 4])
        fields = {"request_id": str(number), "prompt_id": str(number) if choices > 1 else ""}
        fields |= {"tenant": chance.choice("abc"), "boundaries": (len(prefix), len(prompt) - 3)}
        fields["cache_salt"] = chance.choice(["", "", "ann", "bob"])
        fields["priority"] = chance.choice(PRIORITIES) if seed > 1 else "interactive"
        asked += [(prompt, count, engine.add(prompt, count, **fields)) for _ in range(choices)]
        if chance.random() < 0.3:
            for _, _, answer in asked[-choices:]:
                length = chance.choice([len(prompt) - 1, len(prompt) // 2])
                engine.offer_kv_load(
                    answer, length, fails_at=chance.choice([None, None, length // 2])
                )
        for _ in range(chance.choice([0, 0, 1, 5, 40])):
            engine.step()
        prompt, _, answer = chance.choice(asked)
        prefixes.append(prompt + answer.tokens)
        if chance.random() < 0.2:
            setattr(answer.sequence, chance.choice(["is_finished", "must_migrate"]), True)
            cancelled.add(answer)
        if chance.random() < 0.03:
            engine.scheduler.flush_cache()
    engine.run()
    for prompt, count, answer in asked:
        assert answer.tokens == right_answer(prompt, len(answer.tokens))
        assert len(answer.tokens) == count or answer in cancelled or (has_faults and answer.error)
    assert engine.executor.nbytes == engine.scheduler.load().kv_bytes
    engine.scheduler.prefix_cache.shrink(-1)
    assert not engine.scheduler.prefix_cache._roots
    engine.scheduler.flush_cache()
    engine.run()
    assert not (engine.executor.rows or engine.executor.spans or engine.executor.snapshots)


@pytest.mark.parametrize("kind", CAPABILITIES)
def test_chats_run_beside_a_long_conversation_whose_next_turn_is_cached(kind):
    engine = SimulatedEngine(CAPABILITIES[kind], budget=20_000)
    conversation = engine.add(prompt := words(4000, 0), 200)
    engine.run(lambda: conversation.tokens)
    chats = [engine.add(words(30, seed), 50) for seed in range(1, 9)]
    engine.run(lambda: all(chat.tokens for chat in chats))
    assert len(engine.scheduler.running) == 9
    engine.run()
    assert engine.ask(prompt + conversation.tokens + [1, 2]).cached == 4199


@pytest.mark.parametrize("kind", ["plain", "bucketed"])
def test_a_long_row_and_short_ones_cost_together_what_they_cost_apart(kind):
    def reserved(*groups):
        engine = SimulatedEngine(CAPABILITIES[kind])
        for lengths in groups:
            answers = [engine.add(words(length, length), 2000) for length in lengths]
            engine.run(lambda answers=answers: all(answer.tokens for answer in answers))
        return engine.scheduler.load().kv_bytes

    long, short = [16_000], range(20, 51)
    assert reserved(long, short) <= reserved(long) + reserved(short) < 30_000


@pytest.mark.parametrize("budget", [2700, 3000])
def test_a_large_request_gets_memory_however_many_small_ones_keep_coming(budget):
    engine = SimulatedEngine(budget=budget)
    for seed in range(6):
        engine.add(words(50, seed), 60)
    engine.run(lambda: len(engine.scheduler.running) == 6)
    large, passed = engine.add(words(budget - 700, 99), 4), []
    while large.cached is None:
        passed.append(engine.add(words(100, 100 + len(passed)), 60))
        engine.step()
        assert len(passed) < 100
    assert any(small.tokens for small in passed)


def test_short_prompts_overtake_a_long_one_without_starving_it():
    engine = SimulatedEngine()
    long = engine.add(words(2000, 0), 1)
    for seed in range(1, 200):
        engine.add(words(250, seed), 1)
        engine.step()
        if long.ended:
            break
    turns = [step.prefills[0].sequence == long.sequence.id for step in engine.steps]
    assert long.ended
    assert turns[:8] == [False, False, False, True] * 2


def test_an_old_prompt_that_waits_for_a_long_prefill_does_not_hold_up_others():
    engine, shared = SimulatedEngine(), words(1000, 0)
    long = [engine.add([*shared, 5, 5, 5], 1), engine.add([*shared, 6], 1)]
    short = engine.add(words(400, 1), 1)
    engine.run(lambda: short.ended)
    assert not any(answer.ended for answer in long)


@pytest.mark.parametrize("tenant", ["another", ""])
def test_after_128_choices_another_request_gets_the_next_free_row(tenant):
    engine = SimulatedEngine()
    choices = [engine.add([1, 2], 20 + n, request_id="n", prompt_id="n") for n in range(128)]
    engine.run(lambda: choices[31].tokens)
    other = engine.add([3, 4], 8, tenant=tenant)
    engine.run(lambda: other.cached is not None)
    assert sum(choice.cached is not None for choice in choices) == 32


def test_a_tenant_with_many_requests_yields_to_one_with_none():
    engine = SimulatedEngine(rows=4)
    many = [engine.add([n], 10 + n, tenant="many") for n in range(20)]
    engine.run(lambda: many[3].tokens)
    other = engine.add([99], tenant="other")
    engine.run(lambda: other.cached is not None)
    assert many[4].cached is None


@pytest.mark.parametrize("kind", CAPABILITIES)
def test_the_choices_of_a_prompt_prefill_once(kind):
    engine, prompt = SimulatedEngine(CAPABILITIES[kind]), words(1000, 0)
    for _ in range(128):
        engine.add(prompt, 5, request_id="n", prompt_id="n")
    engine.run()
    assert engine.executor.prefilled == 999


def test_a_short_prompt_on_an_idle_worker_gets_its_first_token_from_its_prefill():
    engine, prompt = SimulatedEngine(), words(30, 0)
    answer = engine.add(prompt, 100)
    engine.step()
    assert (answer.tokens, engine.steps[0].samples_in_prefill) == (right_answer(prompt, 1), True)
    engine.add(words(30, 1))
    engine.run()
    assert not any(step.samples_in_prefill for step in engine.steps[1:])


def test_the_same_events_give_the_same_steps():
    def prefills():
        engine = SimulatedEngine(budget=2000)
        for seed in range(12):
            engine.add(words(50 * seed + 1, seed % 3), 300)
        engine.run()
        return [[dataclasses.replace(p, sequence=0) for p in s.prefills] for s in engine.steps]

    assert prefills() == prefills()


def chunks_of(engine, answer):
    return [
        len(p.tokens) for s in engine.steps for p in s.prefills if p.sequence == answer.sequence.id
    ]


@pytest.mark.parametrize(("pass_s", "usual_chunks"), [(0.01, 1), (0.05, 2), (1, 4)])
@pytest.mark.parametrize("dependents", [0, 3])
def test_a_prompt_that_holds_nobody_up_gets_longer_chunks_where_passes_are_slow(
    pass_s, usual_chunks, dependents
):
    engine = SimulatedEngine()
    engine.executor.pass_s = pass_s
    engine.ask(words(5, 0), 10)
    long = engine.add(words(2000, 1))
    for seed in range(dependents):
        engine.add(words(2000, 1) + words(20, seed))
    engine.run()
    first, *later = chunks_of(engine, long)
    assert first <= 100
    assert max(later) == pytest.approx(100 * usual_chunks, rel=0.1)


def test_chunks_are_short_again_as_soon_as_there_is_another_request():
    engine = SimulatedEngine()
    engine.executor.pass_s = 1
    engine.ask(words(5, 0), 10)
    long = engine.add(words(2000, 1))
    engine.run(until=lambda: len(chunks_of(engine, long)) == 2)
    engine.steps.clear()
    chat = engine.add(words(5, 2), 30)
    engine.run(until=lambda: chat.ended)
    assert 50 < max(chunks_of(engine, long)) <= 100


@pytest.mark.parametrize("kind", CAPABILITIES)
def test_a_smaller_budget_waits_for_a_sequence_that_it_would_cut_and_keeps_what_fits(kind):
    engine = SimulatedEngine(CAPABILITIES[kind], budget=20_000)
    engine.ask(words(6000, 0))
    long, short = engine.add(words(5000, 1), 50), engine.add(chat := words(100, 2), 2000)
    engine.run(lambda: long.tokens)
    engine.scheduler.resize(smaller := dataclasses.replace(engine.limits, budget_bytes=4000))
    assert "the budget is 4,000" in str(engine.add(words(4500, 3)).error)
    endless = engine.add(words(10, 4), 10**6)
    engine.run(lambda: not engine.scheduler.is_resizing)
    assert (long.tokens, short.finish) == (right_answer(words(5000, 1), 50), None)
    assert not endless.ended
    endless.sequence.is_finished = True
    engine.limits = smaller
    engine.run()
    assert engine.ask(chat + short.tokens + [1]).cached == 2099


@pytest.mark.parametrize("kind", CAPABILITIES)
def test_the_choices_of_a_prompt_restore_it_once_while_others_decode(kind):
    engine, prompt = SimulatedEngine(CAPABILITIES[kind]), words(1000, 0)
    chat = engine.add(words(5, 1), 100)
    choices = [engine.offer_kv_load(engine.add(prompt, prompt_id="n"), 999) for _ in range(4)]
    engine.run(lambda: all(choice.ended for choice in choices))
    assert [(c.cached, c.tokens) for c in choices] == [(999, right_answer(prompt, 4))] * 4
    assert sum(len(step.restores) for step in engine.steps) == 16
    assert (engine.executor.prefilled, len(chat.tokens)) == (4, len(engine.steps))


def test_a_short_prompt_does_not_wait_for_a_restore_that_will_have_no_state_snapshot_for_it():
    engine, prompt = SimulatedEngine(RECURRENT), words(5000, 0)
    long = engine.offer_kv_load(engine.add(prompt), 4999)
    engine.step()
    short = engine.add([*prompt[:100], 1])
    engine.run(lambda: short.ended)
    assert long.cached is None


@pytest.mark.parametrize(("kind", "kept"), [("plain", 512), ("recurrent", 0)])
def test_after_a_kv_load_fails_the_rest_is_prefilled_from_the_last_committed_position(kind, kept):
    engine, prompt = SimulatedEngine(CAPABILITIES[kind]), words(1000, 0)
    answer = engine.offer_kv_load(engine.add(prompt), 999, fails_at=500)
    engine.run()
    assert (answer.cached, engine.executor.prefilled) == (kept, 999 - kept)
    assert answer.tokens == right_answer(prompt, 4)


@pytest.mark.parametrize("kind", CAPABILITIES)
def test_a_migrating_sequence_keeps_the_kv_cache_of_just_the_tokens_that_it_has_sent(kind):
    engine, prompt = SimulatedEngine(CAPABILITIES[kind]), words(100, 0)
    answer = engine.add(prompt, 1000)
    engine.run(lambda: len(answer.tokens) > 30)
    answer.sequence.must_migrate = True
    engine.run()
    assert isinstance(answer.error, MigrationError)
    rest = engine.add(prompt, 50, resumed=tuple(answer.tokens))
    engine.run()
    assert (answer.tokens + rest.tokens, engine.executor.prefilled) == (
        right_answer(prompt, 50),
        99,
    )
