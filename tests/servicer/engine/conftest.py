"""Pins the engine's tests to one core, and fails one in which a step failed unnoticed."""

import contextlib
import os
import re
import sys

import mlx.core as mx
import psutil
import pytest

from servicer.engine.model_runner import device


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


@pytest.fixture
def without_compiling():
    """On a CPU, MLX runs the C++ compiler for each new fused function, which takes seconds."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def macs_precision(monkeypatch):
    """Load weights in their own precision, as a Mac does."""

    def in_any_dtype(a, b, *indices, gather_mm=mx.gather_mm, **options):
        """MLX's CPU backend has this for float32 alone."""
        wide = gather_mm(a.astype(mx.float32), b.astype(mx.float32), *indices, **options)
        return wide.astype(a.dtype)

    monkeypatch.setattr(mx, "gather_mm", in_any_dtype)
    monkeypatch.setattr(device, "dtype_for", lambda setting: setting)
