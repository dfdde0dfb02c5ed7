from servicer.metrics.store import TraceStore
from servicer.metrics.trace import ChoiceTrace, Trace


def run(store, request_id, choices=1, *, end=True):
    trace = Trace(request_id, "grpc", choices=[ChoiceTrace(i, 0, 1) for i in range(choices)])
    store.open(trace)
    if end:
        store.close(trace)
    return trace


def kept(store):
    return [trace.request_id for trace in store.recent(1000)]


def test_old_records_go_but_running_requests_never_do():
    store = TraceStore(3)
    for number in range(5):
        run(store, f"running {number}", end=False)
    for number in range(100):
        run(store, f"ended {number}")
    assert kept(store) == [
        *(f"running {number}" for number in (4, 3, 2, 1, 0)),
        *(f"ended {number}" for number in (99, 98, 97)),
    ]
    assert store.get("running 0") and store.get("ended 96") is None


def test_the_bound_counts_choices():
    store = TraceStore(10)
    for request_id, choices in [("a", 4), ("b", 4), ("refused", 0), ("c", 4)]:
        run(store, request_id, choices)
    assert kept(store) == ["c", "refused", "b"]


def test_a_reused_id_means_the_latest_request_and_takes_no_more_room():
    store = TraceStore(2)
    run(store, "other")
    for _ in range(5):
        run(store, "same")
    latest = run(store, "same", end=False)
    assert store.get("same") is latest
    assert store.get("other")


def test_a_busy_fleet_still_lists_some_ended_requests():
    store = TraceStore(100)
    for number in range(10):
        run(store, f"ended {number}")
        run(store, f"running {number}", end=False)
    recent = [trace.request_id for trace in store.recent(4)]
    assert recent == ["running 9", "running 8", "ended 9", "ended 8"]
