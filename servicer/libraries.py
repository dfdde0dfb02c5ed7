"""Guards against what importing mlx-lm, mlx-vlm and transformers does to a process."""

import resource
import sys
import threading

# transformers imports its parts on first use, and a second thread can find one half imported. Code
# that may be the first to use a part of these libraries holds this lock.
first_use = threading.RLock()


def keep_open_file_limit() -> None:
    """Let mlx-lm raise the limit on open files, but not lower it.

    Its import sets the limit to 2,048 and the hard limit to 4,096, which cannot be raised again.
    """
    set_limit = resource.setrlimit

    def guarded(kind: int, limits: tuple[int, int], /) -> None:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if kind == resource.RLIMIT_NOFILE and caller.startswith("mlx_lm."):
            soft, hard = resource.getrlimit(kind)
            wanted = limits[0] if hard == resource.RLIM_INFINITY else min(limits[0], hard)
            limits = (soft if soft == resource.RLIM_INFINITY else max(soft, wanted), hard)
        set_limit(kind, limits)

    resource.setrlimit = guarded
