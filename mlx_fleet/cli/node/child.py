"""A Python process that a command starts, and that never outlives it."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from servicer import spawning


class ChildHandles(NamedTuple):
    """A child's pid, and this process's ends of its standard input and output."""

    pid: int
    input: int
    output: int


def start_child(
    module: str, arguments: Sequence[str], *, environment: Mapping[str, str], folder: Path
) -> ChildHandles:
    """Start a Python module. Give the result to a ChildProcess at once."""
    (its_input, our_input), (our_output, its_output) = os.pipe(), os.pipe()
    # Ctrl-C reaches only the command, which stops its children in order.
    started = spawning.start_detached(
        [sys.executable, "-P", "-u", "-m", module, *arguments],
        env=environment,
        folder=folder,
        stdin=its_input,
        stdout=its_output,
        stderr=its_output,
    )
    started.returncode = 0  # so that Popen leaves the reaping to `ChildProcess.stop`
    os.close(its_input)
    os.close(its_output)
    return ChildHandles(started.pid, our_input, our_output)


class ChildProcess:
    """A subprocess that runs a Python module. Each line of its output goes to `on_line`.

    The module must exit when its standard input closes, which also happens if the command is
    killed.
    """

    def __init__(self, handles: ChildHandles, on_line: Callable[[str], None]) -> None:
        """Take charge of a child, which may have been started before this process's last exec."""
        self._handles, self._process = handles, psutil.Process(handles.pid)
        for descriptor in (handles.input, handles.output):
            os.set_inheritable(descriptor, False)
        self._is_stopped = False
        self._descendants: set[psutil.Process] = set()
        self._reader = threading.Thread(target=self._read, args=(on_line,), daemon=True)
        self._reader.start()

    def is_running(self) -> bool:
        return not self._is_stopped and self._process.status() != psutil.STATUS_ZOMBIE

    def send(self, line: str) -> None:
        with (
            contextlib.suppress(BrokenPipeError),
            os.fdopen(self._handles.input, "w", encoding="utf-8", closefd=False) as pipe,
        ):
            print(line, file=pipe)

    def keep_through_exec(self) -> None:
        for descriptor in (self._handles.input, self._handles.output):
            os.set_inheritable(descriptor, True)

    def stop(self, *, grace_s: float, force_stop: Callable[[], bool] = lambda: False) -> None:
        """Ask the child to exit, and then kill whatever is left of it and its descendants.

        The kill comes after `grace_s`, or as soon as `force_stop` returns true.
        """
        if self._is_stopped:
            return
        self._record_descendants()
        os.close(self._handles.input)
        deadline = time.monotonic() + grace_s
        while self.is_running() and time.monotonic() < deadline and not force_stop():
            time.sleep(0.05)
        self._record_descendants()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # Ray's workers have process groups of their own, and the child may not have made its own
        # yet. psutil never signals a reused pid.
        for process in (*self._descendants, self._process):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
        self._is_stopped = True
        self._reader.join(timeout=2)

    def _record_descendants(self) -> None:
        if self.is_running():
            with contextlib.suppress(psutil.Error):
                self._descendants.update(self._process.children(recursive=True))

    def _read(self, on_line: Callable[[str], None]) -> None:
        with os.fdopen(self._handles.output, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                on_line(line.rstrip())
