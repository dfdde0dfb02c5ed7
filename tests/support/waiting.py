"""Waiting on conditions instead of on the clock."""

import asyncio
import random
import socket
import time

# Below those that Linux and macOS hand out by themselves, as to each of Ray's processes.
PORTS = range(20_000, 30_000)
KEPT_CLAIMS = 64
_claims = []


async def until(condition, timeout=30):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        await asyncio.sleep(0.01)
    return value


def wait_until(condition, timeout=60):
    """It asks less often as it waits, since asking a cluster takes time from what is awaited."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(min(0.03 + waited / 10, 0.5))
    return value


def free_port():
    """A port that stays free until its server binds it, which can be a minute later."""
    for port in random.SystemRandom().sample(PORTS, 100):
        # The UDP port of the same number is a claim that other test processes see.
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > KEPT_CLAIMS:
            _claims.pop(0).close()
        return port
    raise OSError(f"no free port in {PORTS}")
