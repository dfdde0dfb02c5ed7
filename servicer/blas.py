"""Gives MLX's Linux CPU backend a fast BLAS."""

import contextlib
import ctypes
import sys


def prefer_openblas() -> None:
    """Let the system's OpenBLAS, if any, take the place of the slow BLAS in the mlx wheel."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
