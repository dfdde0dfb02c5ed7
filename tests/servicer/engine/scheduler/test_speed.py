"""The measurement of prefill and decode speed, and the sizing of prefill chunks."""

import pytest

from servicer.engine.scheduler.speed import WINDOW_STEPS, DecodeSpeed, PrefillPace
from tests.support.engines import running_engine


def measured(*steps_s):
    speed = DecodeSpeed()
    for seconds in steps_s:
        speed.record(seconds)
    return speed


@pytest.mark.parametrize("odd_s", [0.0001, 600])
@pytest.mark.parametrize("position", [0, 3, WINDOW_STEPS])
def test_one_odd_step_changes_no_speed(odd_s, position):
    steps_s = [0.02] * WINDOW_STEPS
    steps_s.insert(position, odd_s)
    speed = measured(*steps_s)
    assert speed.tokens_per_s == speed.best_tokens_per_s == 50


def test_a_lasting_slowdown_is_followed_and_the_best_is_kept():
    speed = measured(*[0.02] * WINDOW_STEPS, *[0.1] * WINDOW_STEPS)
    assert (speed.tokens_per_s, speed.best_tokens_per_s) == (10, 50)
    pace = PrefillPace(100)
    pace.record(300, 0, 1.0, planned_tokens=300)
    pace.record(50, 0, 1.0, planned_tokens=50)
    assert (pace.tokens_per_s, pace.best_tokens_per_s) == (125, 200)


async def test_an_engine_knows_its_speeds_when_ready_and_reports_the_best_while_idle(tiny_model):
    def loads_around_a_slowdown(core):
        scheduler = core.scheduler
        before = scheduler.load()
        for _ in range(WINDOW_STEPS):
            scheduler.speed.record(600)
            scheduler.pace.record(50, 0, 600, planned_tokens=50)
        return before, scheduler.load()

    async with running_engine(tiny_model()) as engine:
        before, after = engine._thread.call(loads_around_a_slowdown).result()
    assert after.decode_tokens_per_s == before.decode_tokens_per_s > 0
    assert after.prefill_tokens_per_s == before.prefill_tokens_per_s > 0


def test_a_chunk_takes_the_same_time_on_any_machine_and_shrinks_with_context():
    assert PrefillPace(100).chunk_tokens(0.5, context=0) == 50
    assert PrefillPace(3000).chunk_tokens(0.5, context=0) == 1500
    assert PrefillPace(3000).chunk_tokens(0.5, context=9 * 4096) == 150


def test_the_pace_follows_full_chunks_and_ignores_small_ones():
    pace = PrefillPace(100)
    pace.record(2, 0, 1.0, planned_tokens=50)
    assert pace.tokens_per_s == 100
    pace.record(50, 0, 0.25, planned_tokens=50)
    assert pace.tokens_per_s == 150
