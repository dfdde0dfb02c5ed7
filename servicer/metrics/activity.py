"""What one ingress has served, in a form that adds up over the ingresses of a fleet."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from servicer.metrics.counters import CallerCounters
from servicer.metrics.history import HistoryBucket
from servicer.metrics.records import Record

RECENT_REQUESTS = 20


@dataclass(frozen=True, slots=True)
class Activity:
    """The totals since an ingress started, its last minutes, and its recent records."""

    active_requests: int
    generated_tokens: int
    outcomes: dict[str, int]
    # By the key's name. The empty name has all other callers.
    callers: dict[str, CallerCounters]
    history: list[HistoryBucket]
    recent: list[Record]


def summed(parts: Sequence[Activity]) -> Activity:
    outcomes, callers = Counter[str](), defaultdict[str, CallerCounters](CallerCounters)
    for part in parts:
        outcomes.update(part.outcomes)
        for name, own in part.callers.items():
            total = callers[name]
            total.requests = {key: total.requests[key] + n for key, n in own.requests.items()}
            total.prompt_tokens += own.prompt_tokens
            total.completion_tokens += own.completion_tokens
    history = [
        HistoryBucket(
            buckets[0].number,
            sum(bucket.tokens for bucket in buckets),
            sum(bucket.first_tokens for bucket in buckets),
            sum(bucket.first_token_total_s for bucket in buckets),
        )
        for buckets in zip(*(part.history for part in parts), strict=True)
    ]
    return Activity(
        sum(part.active_requests for part in parts),
        sum(part.generated_tokens for part in parts),
        dict(outcomes),
        dict(callers),
        history,
        merged_records([part.recent for part in parts], RECENT_REQUESTS),
    )


def merged_records(lists: Sequence[list[Record]], count: int) -> list[Record]:
    """Up to `count` records: running requests, and then ended ones, each newest first.

    Ended ones get at least half of `count`, if there are that many.
    """
    records = sorted(
        (record for own in lists for record in own),
        key=lambda r: -(r["response_sent_timestamp_s"] or r["request_received_timestamp_s"]),
    )
    running = [record for record in records if record["outcome"] == "running"]
    ended = [record for record in records if record["outcome"] != "running"]
    return [*running[: count - min(len(ended), count // 2)], *ended][:count]
