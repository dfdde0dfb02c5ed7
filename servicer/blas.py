"""Gives MLX's Linux CPU backend a fast BLAS."""

import contextlib
import ctypes
import sys


def prefer_openblas() -> None:
    """Load the system's OpenBLAS, if installed, to override the slow BLAS in the mlx wheel."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
