"""The API keys of an ingress that does not read them from this Mac's own files."""

import math
import time
from collections.abc import Mapping

from deployments.supervision import KEYS_LEASE_S


class ReplicatedKeys:
    """The KeySource that a supervisor's orders fill, or under `serve run` the routing table."""

    def __init__(self) -> None:
        self._names: Mapping[str, str] = {}
        self._checked_at = 0.0

    def replace(self, names: Mapping[str, str], checked_at: float = math.inf) -> None:
        self._names, self._checked_at = names, checked_at

    def names(self) -> Mapping[str, str]:
        return self._names

    @property
    def is_current(self) -> bool:
        # The wall clock counts sleep, which a Mac's monotonic clock does not.
        return time.time() < self._checked_at + KEYS_LEASE_S
