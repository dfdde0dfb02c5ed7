from servicer.auth import OPERATOR
from servicer.config import parse_config
from servicer.metrics.monitor import Monitor
from servicer.metrics.request_lists import RequestQuery
from servicer.metrics.store import TraceStore
from servicer.metrics.trace import ChoiceTrace, Trace


def run(store, request_id, choices=1, *, end=True):
    trace = Trace(request_id, "grpc", choices=[ChoiceTrace(i, 0, 1) for i in range(choices)])
    store.open(trace)
    if end:
        store.close(trace)
    return trace


def test_old_records_go_but_running_requests_never_do():
    store = TraceStore(3)
    for number in range(5):
        run(store, f"running {number}", end=False)
    for number in range(100):
        run(store, f"ended {number}")
    assert all(store.get(f"running {number}") for number in range(5))
    assert [number for number in range(100) if store.get(f"ended {number}")] == [97, 98, 99]


def test_the_bound_counts_choices():
    store = TraceStore(10)
    for request_id, choices in [("a", 4), ("b", 4), ("refused", 0), ("c", 4)]:
        run(store, request_id, choices)
    assert list(filter(store.get, ["a", "b", "refused", "c"])) == ["b", "refused", "c"]


def test_a_reused_id_means_the_latest_request_and_takes_no_more_room():
    store = TraceStore(2)
    run(store, "other")
    for _ in range(5):
        run(store, "same")
    latest = run(store, "same", end=False)
    assert store.get("same") is latest
    assert store.get("other")


def test_a_busy_fleet_still_lists_some_ended_requests():
    monitor = Monitor(parse_config({"models": ["a/b"]}))
    for number in range(30):
        monitor.opened(ended := Trace(f"ended {number}", "grpc", outcome="finished"))
        ended.sent_at = ended.received_at = number + 1
        monitor.closed(ended)
        monitor.opened(Trace(f"running {number}", "grpc", received_at=number + 1))
    recent = [record["request_id"] for record in monitor.recent(OPERATOR, RequestQuery())]
    assert recent == [f"{kind} {n}" for kind in ("running", "ended") for n in range(29, 19, -1)]
