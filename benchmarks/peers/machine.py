"""Describes the hardware and the software that a result belongs to."""

import contextlib
import ctypes.util
import platform
import re
import subprocess
import sys
from importlib.metadata import distributions, version
from pathlib import Path

import psutil

from benchmarks.peers.preparation import SMG_ENVIRONMENT, has_gpu


def hardware() -> str:
    blas = "OpenBLAS" if ctypes.util.find_library("openblas") else "its bundled BLAS"
    return (
        f"{_processor()}, {psutil.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"MLX on the {'GPU' if has_gpu() else f'CPU with {blas}'}"
    )


def software(*, with_smg: bool) -> str:
    names = ("mlx-fleet", "mlx", "mlx-lm", "ray")
    text = ", ".join(f"{name} {version(name)}" for name in names)
    if with_smg:
        folders = [str(folder) for folder in SMG_ENVIRONMENT.glob("lib/*/site-packages")]
        apart = {package.name: package.version for package in distributions(path=folders)}
        text += (
            f"; smg {version('smg')} before smg-grpc-servicer {apart['smg-grpc-servicer']} "
            f"on mlx-lm {apart['mlx-lm']}"
        )
    return f"Python {platform.python_version()}, {text}"


def _processor() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()
