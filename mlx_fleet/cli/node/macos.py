"""macOS settings and tools that serving needs. Each function has a fallback for Linux."""

import contextlib
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from servicer import spawning

GIB = 1024**3
# macOS refuses a soft limit above OPEN_MAX, whatever the hard limit says.
OPEN_FILES = 10240


def is_mac() -> bool:
    return sys.platform == "darwin"


def tool_output(*command: str) -> str:
    """Run a system tool and return its output. Empty if the tool is missing or fails."""
    try:
        done = spawning.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return str(done.stdout.strip())


@contextlib.contextmanager
def kept_awake() -> Iterator[None]:
    """Prevent idle sleep during the block. With -w, caffeinate ends if this process is killed."""
    if not is_mac():
        yield
        return
    command = ["caffeinate", "-i", "-w", str(os.getpid())]
    with spawning.start_detached(command, stdin=subprocess.DEVNULL) as caffeinate:
        try:
            yield
        finally:
            caffeinate.terminate()


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files. A Mac's default of 256 is too low for Ray."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def wired_limit() -> int | None:
    """The bytes that the GPU may wire, or None if the Mac has the default limit."""
    megabytes = tool_output("sysctl", "-n", "iogpu.wired_limit_mb") if is_mac() else ""
    if not megabytes.isdigit() or int(megabytes) == 0:
        return None
    return int(megabytes) * 1024**2


def is_laptop() -> bool:
    return is_mac() and "InternalBattery" in tool_output("pmset", "-g", "batt")


def total_memory() -> int:
    return int(psutil.virtual_memory().total)


def log_folder() -> Path:
    if is_mac():
        return Path.home() / "Library/Logs/mlx-fleet"
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "mlx-fleet"
