"""The last few minutes of throughput and time to first token, for the status page's plots."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

STEP_S = 2
STEPS = 150


@dataclass(slots=True)
class HistoryBucket:
    """The totals of one interval of STEP_S seconds."""

    # The clock's time divided by STEP_S.
    number: int
    tokens: int = 0
    first_tokens: int = 0
    first_token_total_s: float = 0.0


class History:
    """A ring buffer of the last STEPS buckets."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # The extra slot is for the bucket in progress.
        self._ring = [HistoryBucket(-1) for _ in range(STEPS + 1)]

    def current(self) -> HistoryBucket:
        number = int(self._clock() / STEP_S)
        slot = number % (STEPS + 1)
        if self._ring[slot].number != number:
            self._ring[slot] = HistoryBucket(number)
        return self._ring[slot]

    def completed(self) -> list[HistoryBucket]:
        """The buckets that have ended, oldest first."""
        now = self.current().number
        kept = {bucket.number: bucket for bucket in self._ring}
        return [kept.get(number) or HistoryBucket(number) for number in range(now - STEPS, now)]


def series(buckets: list[HistoryBucket]) -> dict[str, Any]:
    """What the page plots: one value for each bucket."""
    return {
        "step_s": STEP_S,
        "tokens_per_s": [bucket.tokens / STEP_S for bucket in buckets],
        "time_to_first_token_s": [
            round(bucket.first_token_total_s / bucket.first_tokens, 4)
            if bucket.first_tokens
            else None
            for bucket in buckets
        ],
    }
