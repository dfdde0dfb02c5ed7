"""Starts subprocesses without a fork, whose child can abort on macOS once gRPC or MLX runs.

`subprocess` uses posix_spawn only if the program has a full path, `close_fds` is off, and there is
no new session or working folder.
"""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# A trampoline that does what posix_spawn cannot, and then becomes the real program.
_DETACH = (
    "import os, sys; os.setsid(); os.closerange(3, 1 << 14); os.chdir(sys.argv[1]); "
    "os.execv(sys.argv[2], sys.argv[2:])"
)


def run(command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[Any]:
    """`subprocess.run`, without a fork."""
    return subprocess.run(_with_path(command), close_fds=False, **options)  # noqa: TID251


def start_detached(
    command: Sequence[str], *, folder: Path = Path(), **options: Any
) -> subprocess.Popen[Any]:  # noqa: TID251
    """Start a process in a new session, which a Ctrl-C in the terminal does not reach."""
    detaching = [sys.executable, "-I", "-S", "-c", _DETACH, str(folder), *_with_path(command)]
    return subprocess.Popen(detaching, close_fds=False, **options)  # noqa: TID251


def _with_path(command: Sequence[str]) -> list[str]:
    if (program := shutil.which(command[0])) is None:
        raise FileNotFoundError(f"{command[0]} is not installed")
    return [str(Path(program).absolute()), *command[1:]]
