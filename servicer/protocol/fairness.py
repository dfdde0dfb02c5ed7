"""The scheduling policy: which priority gets a step, and which waiting sequence gets a row.

The router, the engine's scheduler and the scheduler of pooling models all use it.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol, TypeVar

from servicer.protocol.backend import PRIORITIES, EngineRequest, Priority

# What a tenant was served counts half as much after this long.
HALF_LIFE_S = 30.0
# A computed prompt token counts as this share of an output token.
PROMPT_TOKEN_WEIGHT = 0.25
# A running sequence counts as this many output tokens, for those that it has yet to get.
ROW_TOKENS = 256

# While interactive work never pauses, background work gets this much time for each second of that,
# in turns of at least BACKGROUND_TURN_S.
BACKGROUND_SHARE = 0.05
BACKGROUND_TURN_S = 0.1
# A step that seems longer has spanned a system sleep.
LONGEST_STEP_S = 5.0
# For this long after interactive work more is expected, so a background step takes this share of
# the usual time.
EXPECTS_INTERACTIVE_S = 300.0
SHORT_STEP_SHARE = 0.25


class Schedulable(Protocol):
    """A waiting or running sequence: its request and its arrival time."""

    @property
    def request(self) -> EngineRequest: ...

    @property
    def arrived(self) -> float: ...


Waiting = TypeVar("Waiting", bound=Schedulable)


class FairShare:
    """Counts the tokens that each tenant was served lately, and orders waiting sequences by them.

    The priorities are counted apart, so a caller's batch job does not count against its chats.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._served: dict[tuple[Priority, str], float] = {}
        self._decayed_at = clock()

    def charge(
        self, request: EngineRequest, *, prompt_tokens: int = 0, output_tokens: int = 0
    ) -> None:
        """Count tokens that were computed for the request."""
        self._decay()
        account = request.priority, request.tenant
        tokens = PROMPT_TOKEN_WEIGHT * prompt_tokens + output_tokens
        self._served[account] = self._served.get(account, 0) + tokens

    def order(
        self, priority: Priority, waiting: Iterable[Waiting], running: Iterable[Schedulable] = ()
    ) -> Iterator[Waiting]:
        """Yield the waiting sequences of one priority, in the order in which they should start.

        The tenant that was served the least goes first, then its request with the fewest running
        sequences, then the oldest sequence. Each yielded sequence counts as running from then on.
        """
        self._decay()
        requests = [s.request for s in running if s.request.priority == priority]
        by_tenant = Counter(request.tenant for request in requests)
        by_request = Counter(request.request_id for request in requests)
        queues: dict[str, deque[Waiting]] = {}
        for sequence in sorted(waiting, key=lambda sequence: sequence.arrived):
            if sequence.request.priority == priority:
                queues.setdefault(sequence.request.request_id, deque()).append(sequence)

        def rank(request_id: str) -> tuple[float, int, float]:
            first = queues[request_id][0]
            tenant = first.request.tenant
            served = self._served.get((priority, tenant), 0) + ROW_TOKENS * by_tenant[tenant]
            return served, by_request[request_id], first.arrived

        while queues:
            request_id = min(queues, key=rank)
            sequence = queues[request_id].popleft()
            if not queues[request_id]:
                del queues[request_id]
            by_tenant[sequence.request.tenant] += 1
            by_request[request_id] += 1
            yield sequence

    def _decay(self) -> None:
        if (elapsed := self._clock() - self._decayed_at) >= 1:
            kept = 0.5 ** (elapsed / HALF_LIFE_S)
            self._served = {key: n * kept for key, n in self._served.items() if n * kept >= 1}
            self._decayed_at += elapsed


class PriorityTurns:
    """Divides a worker's steps between the priorities. A step has the work of only one."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        # Whether another model's worker has interactive work on this worker's GPU.
        self.is_device_busy = False
        self._clock = clock
        self._interactive_at = -math.inf
        # While both priorities have work: the time of the last step, and what background is owed.
        self._stepped_at: float | None = None
        self._owed_s = 0.0
        self._is_background_turn = False

    @property
    def expects_interactive(self) -> bool:
        return self._clock() < self._interactive_at + EXPECTS_INTERACTIVE_S

    def must_be_short(self, priority: Priority) -> bool:
        """Whether a step should be short, because an interactive request would wait for its end."""
        return priority == "background" and self.expects_interactive

    def forget_interactive(self) -> None:
        self._interactive_at = -math.inf

    def next(self, present: Collection[Priority]) -> list[Priority]:
        """Return those of the priorities with work that may take the next step, best first."""
        now, order = self._clock(), [priority for priority in PRIORITIES if priority in present]
        is_contended = "interactive" in present or self.is_device_busy
        if is_contended:
            self._interactive_at = now
        if not (is_contended and "background" in present):
            self._stepped_at, self._owed_s, self._is_background_turn = None, 0.0, False
            return order
        elapsed = 0 if self._stepped_at is None else now - self._stepped_at
        self._stepped_at = now
        if self._is_background_turn:
            self._owed_s -= min(elapsed, LONGEST_STEP_S)
            self._is_background_turn = self._owed_s > 0
        else:
            self._owed_s = min(self._owed_s + BACKGROUND_SHARE * elapsed, BACKGROUND_TURN_S)
            self._is_background_turn = self._owed_s == BACKGROUND_TURN_S
        if self._is_background_turn:
            return order[::-1]
        return order[:-1] if self.is_device_busy else order
