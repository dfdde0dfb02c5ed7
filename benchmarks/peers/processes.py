"""Starts a contender's processes, waits until they are ready, and leaves none behind."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks.peers.calls import BenchmarkError
from benchmarks.peers.memory import gauge_environment
from benchmarks.peers.preparation import ROOT

START_LIMIT_S = 300
STOP_LIMIT_S = 10


@contextlib.contextmanager
def running(
    command: list[object],
    *,
    ready: Callable[[], bool],
    log: Path,
    environment: dict[str, str] | None = None,
) -> Iterator[None]:
    with log.open("ab") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=ROOT,
            env={**(environment or os.environ), **gauge_environment(), "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + START_LIMIT_S
        while not ready():
            if process.poll() is not None:
                raise BenchmarkError(f"it exited with status {process.returncode} while starting")
            if time.monotonic() > deadline:
                raise BenchmarkError(f"it was not ready after {START_LIMIT_S} s")
            time.sleep(0.25)
        yield
    finally:
        _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    # Ray's workers leave the process group, so they are listed while their parents still live.
    descendants = psutil.Process(process.pid).children(True) if process.poll() is None else []
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_LIMIT_S)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()
    psutil.wait_procs(descendants, STOP_LIMIT_S)
