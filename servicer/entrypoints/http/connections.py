"""Closes the HTTP connections on which no request arrives.

uvicorn times a connection only from the end of a response to the next byte. So it would keep one
for ever that never sends anything, or that stops within a request's headers.
"""

import time
import weakref
from typing import Any

import uvicorn

from servicer.protocol import limits

# uvicorn's server ticks ten times a second.
TICKS_PER_SWEEP = 10

# Since when each has had no request: by a connection's last request, or by one that has had none.
_idle_since = weakref.WeakKeyDictionary[object, float]()


def close_idle_connections(server: uvicorn.Server, tick: int) -> None:
    """Call this at each tick of the server."""
    if tick % TICKS_PER_SWEEP:
        return
    now = time.monotonic()
    connections: list[Any] = list(server.server_state.connections)
    for connection in connections:
        cycle = getattr(connection, "cycle", None)
        if cycle and not cycle.response_complete:
            continue
        patience_s = limits.SLOW_SENDER_S + (server.config.timeout_keep_alive if cycle else 0)
        if now > _idle_since.setdefault(cycle or connection, now) + patience_s:
            connection.transport.abort()
