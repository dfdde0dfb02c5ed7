"""Length buckets, through the scheduler and a simulated executor."""

import random

import pytest

from tests.support.simulated_engine import SimulatedEngine, words


def running(lengths, max_tokens=2000, **settings):
    engine = SimulatedEngine(**settings)
    answers = [engine.add(words(n, seed), max_tokens) for seed, n in enumerate(lengths)]
    engine.run(lambda: all(answer.tokens for answer in answers))
    return engine, answers


def sizes(engine):
    return sorted(len(bucket.sequences) for bucket in engine.executor.buckets)


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        (random.Random(0).choices(range(50, 500), k=32), [32]),
        (random.Random(0).choices(range(600, 900), k=32), [32]),
        ([3000, *[30] * 7], [1, 7]),
        ([20_000, 21_000, 30_000, 100, 200], [1, 2, 2]),
    ],
)
def test_rows_of_like_length_share_a_bucket(lengths, expected):
    assert sizes(running(lengths, max_tokens=9000)[0]) == expected


def test_rows_come_and_go_without_resizing_their_bucket():
    engine, answers = running([100] * 12)
    before = engine.executor.resizes
    for seed in range(20):
        answers.pop(0).sequence.is_finished = True
        answers.append(engine.add(words(90, 100 + seed), 2000))
        engine.run(lambda: answers[-1].tokens)
    assert (sizes(engine), engine.executor.resizes) == ([12], before)


def test_padding_gives_way_to_a_request_and_preempts_nobody():
    engine, _ = running([400, 20, 20, 20], budget=3400)
    assert sizes(engine) == [4]
    engine.add(words(1300, 9), 5)
    engine.run(lambda: engine.scheduler.prefilling)
    assert (sizes(engine), engine.scheduler.load().preemptions) == ([1, 3], 0)
