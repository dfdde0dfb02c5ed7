"""Describes the machine that this process runs on."""

import contextlib
import os
import platform
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil

from servicer import extra, spawning
from servicer.protocol.status import Machine

NAME_VARIABLE = "MLX_FLEET_NODE_NAME"


def this_machine() -> Machine:
    return Machine(
        machine_name(), _chip(), psutil.virtual_memory().total, extra.has_extra(), _versions()
    )


def machine_name() -> str:
    return os.environ.get(NAME_VARIABLE) or socket.gethostname().removesuffix(".local")


def _versions() -> str:
    system = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system()
    found = [system, f"Python {platform.python_version()}"]
    for package in ("mlx-fleet", "mlx", "mlx-lm", "mlx-vlm", "transformers", "ray"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return ", ".join(found)


def _chip() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            return _apple_chip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _apple_chip() -> str:
    command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
    done = spawning.run(command, capture_output=True, text=True, timeout=5, check=True)
    return str(done.stdout.strip())
