"""The speculation policy, timed by the pass costs that the simulated executor reports."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from servicer.engine.scheduler.ngram import LONGEST_MATCH, NgramProposer
from servicer.engine.scheduler.pass_costs import Calibration
from servicer.engine.scheduler.speculation import Speculator
from tests.support.simulated_engine import COPY, SimulatedEngine, right_answer, words

REWRITE = [COPY, *words(40, 0)]


def speculating(*, has_draft_model=False, **costs):
    engine = SimulatedEngine(speculator=Speculator(has_draft_model=has_draft_model))
    vars(engine.executor).update(costs)
    return engine


def speed(engine, prompts, count=600):
    """Return the engine's speed as a multiple of the speed without speculation."""
    for each in (engine, plain := SimulatedEngine()):
        answers = [each.add(prompt, count) for prompt in prompts]
        each.run()
        assert [answer.tokens for answer in answers] == [right_answer(p, count) for p in prompts]
    return plain.executor.seconds / engine.executor.seconds


@given(st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), min_size=1, max_size=40))
def test_a_lookup_follows_the_latest_of_the_longest_matches(tokens):
    def matched(end):
        same = (tokens[end - n : end] == tokens[-n:] for n in range(1, min(end, LONGEST_MATCH) + 1))
        return sum(same)

    end = max(range(len(tokens)), key=lambda end: (matched(end), end))
    lookup = NgramProposer(np.array(tokens, np.int32))
    assert lookup.matched == matched(end)
    assert lookup.propose(5) == ((tokens[end:] * 5)[:5] if lookup.matched else [])


@pytest.mark.parametrize("rows", [1, 4])
def test_a_rewrite_takes_several_tokens_a_pass(rows):
    assert speed(speculating(), [[COPY, *words(40, seed)] for seed in range(rows)]) > 3


@pytest.mark.parametrize("rows", [1, 8])
def test_text_that_does_not_repeat_is_as_fast_as_ever(rows):
    assert speed(speculating(), [words(300, seed) for seed in range(rows)]) > 0.99


def test_where_verifying_costs_as_much_as_decoding_it_is_given_up():
    engine = speculating(token_cost=1)
    assert speed(engine, [REWRITE], 1500) > 0.97
    assert sum(bool(step.drafts) for step in engine.steps[-1000:]) <= 2


def test_a_cost_that_was_measured_too_high_is_measured_again():
    engine = speculating(token_cost=1)
    engine.ask(REWRITE, 200)
    engine.executor.token_cost = 0.02
    assert engine.ask(REWRITE, 600).accepted > 300


@pytest.mark.parametrize("slow", ["token_cost", "model_cost"])
@pytest.mark.parametrize("rows", [1, 4])
def test_a_calibration_on_a_busy_machine_does_not_stop_a_drafter(slow, rows):
    def speed_after(**costs_at_load):
        speculator = Speculator(drafter_tokens=8)
        speculator.calibration = Calibration(drafter_tokens=8)
        engine = SimulatedEngine(speculator=speculator)
        vars(engine.executor).update({"model_cost": 0.02, **costs_at_load})
        warm_up = engine.add(words(2, 0), 200)
        engine.run(lambda: speculator.calibration is None)
        warm_up.sequence.is_finished = True
        vars(engine.executor).update(token_cost=0.02, model_cost=0.02, seconds=0)
        return speed(engine, [words(30, seed) for seed in range(rows)], 150)

    assert speed_after(**{slow: 2}) > 0.7 * speed_after() > 1.5


def test_a_draft_model_that_began_badly_is_tried_again():
    engine = speculating(has_draft_model=True, model_errs_every=1)
    engine.ask(words(30, 0), 20)
    engine.executor.model_errs_every = 1000
    assert engine.ask(words(30, 1), 400).accepted > 200


def test_one_rewrite_does_not_slow_many_chats_by_much():
    engine = speculating(token_cost=0.05)
    chats = [engine.add(words(30, seed), 200) for seed in range(7)]
    engine.add(REWRITE, 3000)
    engine.run(lambda: all(chat.ended for chat in chats))
    assert engine.executor.seconds < 1.2 * 200 * engine.executor.pass_s


@pytest.mark.parametrize(
    ("costs", "least"),
    [({}, 2), ({"model_errs_every": 1}, 0.97), ({"model_cost": 1}, 0.97)],
    ids=["good", "always wrong", "as slow as the model"],
)
def test_a_draft_model_is_used_as_far_as_it_pays(costs, least):
    assert speed(speculating(has_draft_model=True, **costs), [words(30, 0)]) > least


@pytest.mark.parametrize("stops", [True, False])
def test_no_draft_passes_a_stop_token_or_the_limit(stops):
    period = words(20, 5)
    engine, prompt = speculating(), [COPY, *period * 4]
    expected = right_answer(prompt, 16)
    limit = {"max_tokens": 99, "stop_token_ids": frozenset(expected[-1:])} if stops else {}
    answer = engine.add(prompt, **limit or {"max_tokens": 16})
    engine.run(lambda: answer.ended)
    assert answer.accepted > 5
    assert engine.executor.rows[answer.sequence.id] == prompt + expected[:-1]


def test_after_a_pass_with_drafts_fails_the_answer_goes_on_without():
    engine = speculating()
    engine.executor.fails = lambda: bool(engine.steps[-1].drafts)
    engine.ask(REWRITE, 300)
    assert sum(bool(step.drafts) for step in engine.steps) == 1
