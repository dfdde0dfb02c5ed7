"""Autoscaling: how many replicas a model's load calls for."""

import math
from dataclasses import dataclass

from servicer.config import ModelConfig


@dataclass(frozen=True, slots=True)
class Scaling:
    """The autoscaler's state for one model."""

    # The replicas to start up to, and those to keep if they exist.
    wanted: int = 0
    kept: int = 0
    # When the present spell of requests began, or None if it is idle.
    busy_since: float | None = None
    # Since when the load has called for more replicas than there are, or for fewer.
    high_since: float | None = None
    low_since: float | None = None


def autoscale(
    before: Scaling, config: ModelConfig, *, sequences: int, replicas: int, now: float
) -> Scaling:
    """The next state. The first replica is wanted at once, and other changes after their delay."""

    def since(start: float | None, holds: bool) -> float | None:
        if not holds:
            return None
        return now if start is None else start

    needed = math.ceil(sequences / config.target_requests_per_replica)
    high_since = since(before.high_since, needed > replicas)
    low_since = since(before.low_since, needed < replicas)
    grows = high_since is not None and now >= high_since + config.scale_up_delay_s
    shrinks = low_since is not None and now >= low_since + config.scale_down_delay_s
    wanted = needed if grows else min(needed, max(replicas, 1))
    kept = needed if shrinks else max(replicas, wanted)
    return Scaling(wanted, kept, since(before.busy_since, needed > 0), high_since, low_since)
