"""The engine's dealings with the GPU and its memory. The Metal branches run only on a Mac."""

import mlx.core as mx
import psutil

# Freed buffers otherwise stay pooled without bound.
BUFFER_POOL_BYTES = 1 << 30

# The wired limit is one for the process, which may run several models.
_wired: dict[str, int] = {}


def has_gpu() -> bool:
    return bool(mx.default_device() == mx.gpu)


def working_set_bytes() -> int:
    recommended = mx.device_info().get("max_recommended_working_set_size")
    return int(recommended or psutil.virtual_memory().total)


def limit_memory(model: str, wired_memory: str, weight_bytes: int) -> None:
    """Call this after making a BatchGenerator, which wires the whole working set.

    Wired KV caches that grow under load can panic the kernel, and unwired weights are slow.
    """
    working_set = working_set_bytes()
    mx.set_cache_limit(min(BUFFER_POOL_BYTES, working_set // 16))
    if mx.metal.is_available():
        _wired[model] = {"weights": weight_bytes, "all": working_set, "none": 0}[wired_memory]
        mx.set_wired_limit(min(sum(_wired.values()), working_set))


def is_fatal(error: Exception) -> bool:
    """After a Metal fault the GPU may ignore this process, so only a new process will do."""
    return "[metal" in str(error).lower()
