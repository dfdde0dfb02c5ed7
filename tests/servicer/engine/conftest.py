"""Pins the engine's tests to one core."""

import contextlib
import os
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
