"""The lists of recent, failed and slow requests, and the queries that read them."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from servicer.metrics.activity import RECENT_REQUESTS
from servicer.metrics.records import is_failed, is_slow
from servicer.metrics.trace import Trace
from servicer.protocol.errors import InvalidRequestError

FILTERS: dict[str, Callable[[Trace], bool]] = {"failed": is_failed, "slow": is_slow}
KEPT_IN_A_LIST = 200
# Anyone can send a wrong key, so those requests must not push the others out of a list.
KEPT_WRONG_KEYS = 20


@dataclass(frozen=True, slots=True)
class RequestQuery:
    """Which requests to list. `only` names one of FILTERS."""

    only: str | None = None
    caller: str | None = None
    model: str | None = None

    def __post_init__(self) -> None:
        if self.only not in (None, *FILTERS):
            raise InvalidRequestError(f"only must be {' or '.join(FILTERS)}.", "only")

    @property
    def limit(self) -> int:
        return RECENT_REQUESTS if self == RequestQuery() else KEPT_IN_A_LIST

    def matches(self, trace: Trace) -> bool:
        return (
            self.caller in (None, trace.caller)
            and self.model in (None, trace.model)
            and (self.only is None or FILTERS[self.only](trace))
        )


class RequestLists:
    """Ended requests. Each key name has its own lists, so no caller pushes out another's."""

    def __init__(self) -> None:
        # By filter and caller, newest first.
        self._lists = defaultdict[tuple[str | None, str | None], deque[Trace]](
            lambda: deque(maxlen=KEPT_IN_A_LIST)
        )
        self._wrong_keys = deque[Trace](maxlen=KEPT_WRONG_KEYS)

    def add(self, trace: Trace) -> None:
        for only in (None, *(name for name, applies in FILTERS.items() if applies(trace))):
            self._lists[only, trace.caller].appendleft(trace)

    def add_wrong_key(self, trace: Trace) -> None:
        self._wrong_keys.appendleft(trace)

    def newest(self, query: RequestQuery) -> Iterator[Trace]:
        lists: list[Iterable[Trace]] = [
            own
            for (only, caller), own in self._lists.items()
            if only == query.only and query.caller in (None, caller)
        ]
        if query.only == "failed":
            lists.append(self._wrong_keys)
        return filter(query.matches, heapq.merge(*lists, key=lambda t: -(t.sent_at or 0)))
