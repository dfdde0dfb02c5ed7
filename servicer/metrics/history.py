"""The last few minutes of throughput and first-token time, for the plots."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

STEP_S = 2
STEPS = 150


@dataclass(slots=True)
class HistoryBucket:
    number: int
    tokens: int = 0
    first_tokens: int = 0
    first_token_total_s: float = 0.0


class History:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # The spare slot is for the step in progress.
        self._ring = [HistoryBucket(-1) for _ in range(STEPS + 1)]

    def current(self) -> HistoryBucket:
        number = int(self._clock() / STEP_S)
        slot = number % (STEPS + 1)
        if self._ring[slot].number != number:
            self._ring[slot] = HistoryBucket(number)
        return self._ring[slot]

    def report(self) -> dict[str, Any]:
        """One value for each whole step, oldest first."""
        now = self.current().number
        kept = {step.number: step for step in self._ring}
        steps = [kept.get(number) or HistoryBucket(number) for number in range(now - STEPS, now)]
        return {
            "step_s": STEP_S,
            "tokens_per_s": [step.tokens / STEP_S for step in steps],
            "time_to_first_token_s": [
                round(step.first_token_total_s / step.first_tokens, 4)
                if step.first_tokens
                else None
                for step in steps
            ],
        }
