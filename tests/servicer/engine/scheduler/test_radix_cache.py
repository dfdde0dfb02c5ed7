"""The prefix cache's hits and evictions, through the real scheduler."""

import numpy as np
import pytest

from deployments.router.policy import cached_tokens
from servicer.protocol.prefix_keys import prefix_keys
from tests.support.simulated_engine import NAMESPACE, PLAIN, RECURRENT, SimulatedEngine, words

SYSTEM = words(1000, 0)


def tokens(values):
    return np.array(values, np.int32)


def chat(engine, history, prefix=SYSTEM):
    """Run one turn, whose prompt ends in three tokens that begin the reply."""
    prompt = [*history, 7, 7, 7]
    return engine.ask(prompt, 20, boundaries=(len(prefix), len(history)))


@pytest.mark.parametrize("capabilities", [PLAIN, RECURRENT])
def test_a_conversation_that_takes_most_of_the_budget_hits_on_every_turn(capabilities):
    engine, history = SimulatedEngine(capabilities, budget=4000), words(1500, 0)
    history += engine.ask(history, 20).tokens
    while len(history) < 3000:
        known, history = len(history), history + words(100, len(history))
        answer = engine.ask(history, 20)
        assert answer.cached == known - 1
        history += answer.tokens


def test_of_a_conversation_longer_than_the_cache_the_prefix_is_kept():
    engine, prompt = SimulatedEngine(cache=1500), words(3000, 0)
    engine.ask(prompt)
    assert engine.ask(prompt).cached == 1500


@pytest.mark.parametrize("capabilities", [PLAIN, RECURRENT])
def test_a_prefix_that_twenty_prompts_share_is_held_once(capabilities):
    engine = SimulatedEngine(capabilities)
    for number in range(20):
        chat(engine, [*SYSTEM, 1000 + number, *words(9, number)])
    assert sum(map(len, engine.executor.spans.values())) == 1000 + 20 * (10 + 3 + 19)


@pytest.mark.parametrize("rewrites_replies", [False, True])
def test_an_agents_abandoned_turns_are_evicted_before_its_system_prompt_and_other_chats(
    rewrites_replies,
):
    engine = SimulatedEngine(RECURRENT, budget=30_000, cache=11_000)
    others = [words(60, seed) for seed in (1, 2)]
    for history in others:
        chat(engine, history, prefix=history[:20])
    history = list(SYSTEM)
    for turn in range(30):
        known, history = len(history), history + words(40, 10 + turn)
        answer = chat(engine, history)
        assert not turn or answer.cached >= known - 23
        history += [8, 8] if rewrites_replies else [7, 7, 7, *answer.tokens]
    assert engine.scheduler.prefix_cache.nbytes > 10_000
    find = engine.scheduler.prefix_cache.find
    found = [find(tokens([*known, 5]), "").length for known in (SYSTEM, *others)]
    assert found == [1000, 60, 60]


def test_a_hit_saves_a_branch_from_eviction():
    engine = SimulatedEngine(cache=300)
    prompts = [words(100, seed) for seed in range(4)]
    for index in (0, 1, 2, 0, 3):
        engine.ask(prompts[index], 1)
    assert [engine.scheduler.prefix_cache.find(tokens(p), "").length for p in prompts] == [
        100,
        0,
        100,
        100,
    ]


@pytest.mark.parametrize(("capabilities", "expected"), [(PLAIN, 1024), (RECURRENT, 992)])
def test_the_router_reads_from_the_keys_what_a_worker_can_restore(capabilities, expected):
    engine, history = SimulatedEngine(capabilities), SYSTEM + words(100, 1)
    chat(engine, history)
    stored, asked = engine.scheduler.prefix_cache.keys(), [*history[:1030], *words(50, 2)]
    assert cached_tokens(prefix_keys(asked, NAMESPACE, ""), stored, ()) == expected
    assert cached_tokens(prefix_keys(asked, "other weights", ""), stored, ()) == 0
    assert cached_tokens(prefix_keys(asked, NAMESPACE, "another caller"), stored, ()) == 0
    assert expected <= engine.ask(asked).cached < expected + 16
