from servicer.metrics.history import STEP_S, STEPS, History, series


def test_steps_appear_once_whole_and_leave_when_old():
    now = 1000.0
    history = History(lambda: now)
    step = history.current()
    step.tokens, step.first_tokens, step.first_token_total_s = 30 * STEP_S, 2, 0.5
    assert not any(series(history.completed())["tokens_per_s"])

    now += 2 * STEP_S
    report = series(history.completed())
    assert report["tokens_per_s"] == [0] * (STEPS - 2) + [30, 0]
    assert report["time_to_first_token_s"] == [None] * (STEPS - 2) + [0.25, None]

    now += (STEPS - 2) * STEP_S
    assert series(history.completed())["tokens_per_s"][0] == 30
    for _ in range(2):
        now += STEP_S
        assert not any(series(history.completed())["tokens_per_s"])
