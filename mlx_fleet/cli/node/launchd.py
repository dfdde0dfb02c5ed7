"""The launchd job that runs `up` or `join` from boot, and the commands that manage it."""

import getpass
import os
import plistlib
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from mlx_fleet.cli.errors import CommandError
from mlx_fleet.cli.node import macos
from servicer import spawning

LABEL = "mlx-fleet"
# A launch daemon, because macOS keeps a launch agent off the local network until someone allows it.
PLIST = Path("/Library/LaunchDaemons") / f"{LABEL}.plist"
EXIT_TIMEOUT_S = 60

# The environment variables that the job inherits. Everyone can read the plist, so none of them may
# hold a secret.
_KEPT_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "HF_ENDPOINT",
    "XDG_CACHE_HOME",
    "MLX_FLEET_NODE_NAME",
    "RAY_AUTH_TOKEN_PATH",
    "RAY_TMPDIR",
)


def job_file(arguments: Sequence[str]) -> bytes:
    """The plist of a job that runs `mlx-fleet` with these arguments."""
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    job = {
        "Label": LABEL,
        "ProgramArguments": [sys.executable, "-P", "-m", "mlx_fleet.cli.main", *arguments],
        "UserName": getpass.getuser(),
        # Relative paths in the arguments keep their meaning.
        "WorkingDirectory": str(Path.cwd()),
        "EnvironmentVariables": {
            "HOME": str(Path.home()),
            "PATH": "/usr/bin:/bin:/usr/sbin:/sbin",
            **kept,
        },
        "RunAtLoad": True,
        "KeepAlive": True,
        "ThrottleInterval": 15,
        "ExitTimeOut": EXIT_TIMEOUT_S,
        # A background job is throttled to a fraction of the speed.
        "ProcessType": "Interactive",
        "SoftResourceLimits": {"NumberOfFiles": macos.OPEN_FILES},
        # Standard output is dropped: the command keeps the same lines in a log that rotates.
        "StandardErrorPath": str(error_log()),
    }
    return plistlib.dumps(job)


def error_log() -> Path:
    return macos.log_folder() / "service-errors.log"


def install_job(content: bytes) -> None:
    error_log().parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    # Create the log now: if launchd created it, it would belong to root.
    error_log().touch()
    stop_job()
    with tempfile.NamedTemporaryFile(suffix=".plist") as file:
        file.write(content)
        file.flush()
        _sudo("install", "-m", "644", "-o", "root", "-g", "wheel", file.name, str(PLIST))
    _sudo("launchctl", "enable", f"system/{LABEL}")
    _sudo("launchctl", "bootstrap", "system", str(PLIST))


def uninstall_job() -> bool:
    """Stop the job and remove its plist. Return whether there was a job."""
    was_loaded = stop_job()
    if not PLIST.exists():
        return was_loaded
    _sudo("rm", str(PLIST))
    return True


def is_this_process() -> bool:
    """Whether launchd has started this process as the job. It names the job in this variable."""
    return os.environ.get("XPC_SERVICE_NAME") == LABEL


def is_loaded() -> bool:
    return bool(macos.tool_output("launchctl", "print", f"system/{LABEL}"))


def stop_job() -> bool:
    """Stop the job, and return whether it was loaded.

    Unless it is uninstalled, it starts again at boot.
    """
    if not is_loaded():
        return False
    _sudo("launchctl", "bootout", f"system/{LABEL}")
    # bootout returns while the job still drains, and bootstrap fails until it has gone.
    deadline = time.monotonic() + EXIT_TIMEOUT_S + 5
    while is_loaded() and time.monotonic() < deadline:
        time.sleep(0.2)
    return True


def _sudo(*command: str) -> None:
    if code := spawning.run(["sudo", *command], check=False).returncode:
        raise CommandError(f"`sudo {' '.join(command)}` failed with exit code {code}.")
