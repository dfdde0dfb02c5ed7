"""The traces of running and recent requests."""

from collections import OrderedDict

from servicer.metrics.trace import Trace


class TraceStore:
    """Keeps the trace of every running request, and of the most recently ended ones.

    `capacity` limits the total number of choices in the ended traces.
    """

    def __init__(self, capacity: int) -> None:
        self.running: dict[str, Trace] = {}
        self._ended: OrderedDict[str, Trace] = OrderedDict()
        self.capacity = capacity
        self._size = 0

    def open(self, trace: Trace) -> None:
        self.running[trace.request_id] = trace

    def close(self, trace: Trace) -> None:
        del self.running[trace.request_id]
        if same_id := self._ended.pop(trace.request_id, None):
            self._size -= _size(same_id)
        self._ended[trace.request_id] = trace
        self._size += _size(trace)
        while self._size > self.capacity and len(self._ended) > 1:
            self._size -= _size(self._ended.popitem(last=False)[1])

    def get(self, request_id: str) -> Trace | None:
        return self.running.get(request_id) or self._ended.get(request_id)


def _size(trace: Trace) -> int:
    return max(len(trace.choices), 1)
