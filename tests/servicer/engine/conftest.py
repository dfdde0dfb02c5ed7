"""Pins the engine's tests to one core, and fails one in which a step failed unnoticed."""

import contextlib
import os
import re
import sys

import psutil
import pytest


def schedule_threads(cores, policy):
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
            os.sched_setscheduler(thread.id, policy, os.sched_param(0))


@pytest.fixture(autouse=True)
def on_one_core():
    """Use one core, as waking MLX's thread on another costs more than a tiny model's operation."""
    if sys.platform != "linux":
        yield
        return
    cores = os.sched_getaffinity(0)
    schedule_threads({psutil.Process().cpu_num()}, os.SCHED_BATCH)
    yield
    schedule_threads(cores, os.SCHED_OTHER)


@pytest.fixture(autouse=True)
def no_hidden_failure(request, caplog):
    """The engine recovers from a failed step with the right tokens, which would hide a bug."""
    yield
    failures = [
        r for r in caplog.get_records("call") if re.match("A step .*failed", r.getMessage())
    ]
    assert not failures or request.node.get_closest_marker("fails_a_step"), failures[0].exc_text
