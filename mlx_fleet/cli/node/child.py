"""A Python process that a command starts, and that never outlives it."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from servicer import spawning


class ChildProcess:
    """A subprocess that runs a Python module. Each line of its output goes to `on_line`.

    The module must exit when its standard input closes, which also happens if the command is
    killed.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        *,
        environment: Mapping[str, str],
        folder: Path,
        on_line: Callable[[str], None],
    ) -> None:
        # Ctrl-C reaches only the command, which stops its children in order.
        self._process = spawning.start_detached(
            [sys.executable, "-P", "-u", "-m", module, *arguments],
            env=environment,
            folder=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        self._descendants: set[psutil.Process] = set()
        self._reader = threading.Thread(target=self._read, args=(on_line,), daemon=True)
        self._reader.start()

    def is_running(self) -> bool:
        return self._process.poll() is None

    def send(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            print(line, file=self._process.stdin, flush=True)

    def stop(self, *, grace_s: float, force_stop: Callable[[], bool] = lambda: False) -> None:
        """Ask the child to exit, and then kill whatever is left of it and its descendants.

        The kill comes after `grace_s`, or as soon as `hurried` returns true.
        """
        assert self._process.stdin
        if self._process.stdin.closed:
            return
        self._record_descendants()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        deadline = time.monotonic() + grace_s
        while self.is_running() and time.monotonic() < deadline and not force_stop():
            time.sleep(0.05)
        self._record_descendants()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # Ray's workers have process groups of their own. psutil never signals a reused pid.
        for process in self._descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.kill()  # the child may not have made its process group yet
        self._process.wait()
        self._reader.join(timeout=2)

    def _record_descendants(self) -> None:
        if self.is_running():
            with contextlib.suppress(psutil.Error):
                self._descendants.update(psutil.Process(self._process.pid).children(recursive=True))

    def _read(self, on_line: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                on_line(line.rstrip())
