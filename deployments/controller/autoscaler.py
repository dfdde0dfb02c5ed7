"""How many workers a model's load calls for."""

import math

from servicer.config import ModelConfig

# An agent's next request follows its last at once, and the gap is no reason to unload its model.
IDLE_AFTER_S = 2.0


class Autoscaler:
    """Is told of each sequence that opens or closes, and is asked several times a second."""

    def __init__(self) -> None:
        self.open = 0
        self.used_at = -math.inf
        self.busy_since: float | None = None
        self.wanted = self.kept = 0
        self._recent: list[tuple[float, int]] = []
        self._peak = 0
        self._high_since: float | None = None
        self._low_since: float | None = None

    def count(self, change: int, now: float) -> None:
        self.open += change
        self._peak, self.used_at = max(self._peak, self.open), now
        if self.busy_since is None:
            self.busy_since = now

    def update(self, config: ModelConfig, workers: int, now: float) -> None:
        """The first worker is wanted at once. Every other change waits out its delay."""
        self._recent = [(at, n) for at, n in self._recent if at > now - IDLE_AFTER_S]
        self._recent.append((now, self._peak))
        self._peak = self.open
        needed = math.ceil(max(n for _, n in self._recent) / config.target_requests_per_replica)
        if not needed:
            self.busy_since = None
        self._high_since = _since(self._high_since, needed > workers, now)
        self._low_since = _since(self._low_since, needed < workers, now)
        grows = _has_lasted(self._high_since, config.scale_up_delay_s, now)
        shrinks = _has_lasted(self._low_since, config.scale_down_delay_s, now)
        self.wanted = needed if grows else min(needed, max(workers, 1))
        self.kept = needed if shrinks else max(workers, self.wanted)


def _since(start: float | None, holds: bool, now: float) -> float | None:
    return None if not holds else now if start is None else start


def _has_lasted(start: float | None, seconds: float, now: float) -> bool:
    return start is not None and now >= start + seconds
