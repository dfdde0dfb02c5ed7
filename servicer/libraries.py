"""Guards against the side effects of importing mlx-lm, mlx-vlm and transformers."""

import resource
import sys
import threading
from collections.abc import Callable

# transformers imports its submodules on first use, and a second thread can find one half imported.
# Code that may be the first to use a part of these libraries holds this lock.
first_use = threading.RLock()
_installing = threading.Lock()


def keep_open_file_limit() -> None:
    """Let mlx-lm raise the limit on open files, but not lower it. Call this before importing it.

    Importing mlx-lm sets the soft limit to 2,048 and the hard limit to 4,096, and a hard limit
    cannot be raised again. Calling this again does nothing.
    """
    with _installing:
        current: Callable[..., None] = resource.setrlimit
        if not isinstance(current, _GuardedSetrlimit):
            resource.setrlimit = _GuardedSetrlimit(current)


class _GuardedSetrlimit:
    def __init__(self, original: Callable[..., None]) -> None:
        self._original = original

    def __call__(self, kind: int, limits: tuple[int, int], /) -> None:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if kind == resource.RLIMIT_NOFILE and caller.startswith("mlx_lm."):
            soft, hard = resource.getrlimit(kind)
            wanted = limits[0] if hard == resource.RLIM_INFINITY else min(limits[0], hard)
            if soft != resource.RLIM_INFINITY:
                soft = max(soft, wanted)
            limits = (soft, hard)
        self._original(kind, limits)
