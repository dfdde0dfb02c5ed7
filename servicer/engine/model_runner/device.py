"""The device, its memory limits and its errors. The Metal branches run only on a Mac."""

import ctypes
from typing import Any

import mlx.core as mx
import psutil
from mlx.utils import tree_flatten, tree_map_with_path

from servicer.protocol.pipeline import PipelineBrokenError
from servicer.protocol.progress import note_progress

# MLX counts whole pages against the wired limit, so without a margin the last tensors stay unwired.
MIN_WIRED_MARGIN_BYTES = 64 << 20

# The bytes to wire for each model. The limit is per process, and a process may run several models.
_wired: dict[str, int] = {}


def has_gpu() -> bool:
    return bool(mx.default_device() == mx.gpu)


def dtype_for(setting: str) -> str:
    """Resolve the `dtype` setting.

    On a CPU only float32 uses the BLAS, which is ten times faster.
    """
    return "float32" if setting == "auto" and not has_gpu() else setting


def set_dtype(model: Any, setting: str) -> None:
    """Cast the floating-point weights, except those that the model's `cast_predicate` protects."""
    if (dtype := dtype_for(setting)) == "auto":
        return
    may_cast = getattr(model, "cast_predicate", None) or (lambda path: True)

    def cast(path: str, tensor: mx.array) -> mx.array:
        is_cast = mx.issubdtype(tensor.dtype, mx.floating) and may_cast(path)
        return tensor.astype(getattr(mx, dtype)) if is_cast else tensor

    model.update(tree_map_with_path(cast, model.parameters()))


def is_float32(parameters: Any) -> bool:
    """Whether a tree of weights has none in 16 bits. A quantised tensor's scales tell its type."""
    named: Any = tree_flatten(parameters)
    return not any(tensor.dtype in (mx.float16, mx.bfloat16) for _, tensor in named)


def size_of(parameters: Any) -> int:
    named: Any = tree_flatten(parameters)
    return sum(tensor.nbytes for _, tensor in named)


def read_tensors(parameters: Any) -> None:
    """Read a tree of lazy weights into memory, and count each tensor as a step of the load.

    They are read one at a time, so that a dtype conversion never holds two copies of many.
    """
    named: Any = tree_flatten(parameters)
    for _, tensor in named:
        mx.eval(tensor)
        note_progress()


def working_set_bytes() -> int:
    recommended = mx.device_info().get("max_recommended_working_set_size")
    return int(recommended or psutil.virtual_memory().total)


def model_memory() -> int:
    """Return the memory that this node offers to models.

    Without a GPU's recommendation, the system keeps the share that macOS would keep.
    """
    total = int(psutil.virtual_memory().total)
    share = total * 3 // 4 if total > 32 << 30 else total * 2 // 3
    return int(mx.device_info().get("max_recommended_working_set_size") or share)


def peak_bytes() -> int:
    return int(mx.get_peak_memory())


def limit_pool(size: int) -> None:
    """Limit and empty MLX's pool of freed buffers, which otherwise grows without bound."""
    mx.set_cache_limit(size)
    mx.clear_cache()


def release_pool() -> None:
    """Give MLX's pool of freed buffers back to the system.

    On a CPU they come from malloc, and glibc keeps what is freed below a live block until told.
    """
    if mx.get_cache_memory():
        mx.clear_cache()
        if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            malloc_trim(0)


def wire_memory(model: str, wired_memory: str, weight_bytes: int) -> None:
    """Set how much memory macOS keeps resident for the GPU.

    Call this before the weights are read, so that they are what fills the wired limit. Wired KV
    caches that grow under load can panic the kernel, and unwired weights are slow.
    """
    working_set = working_set_bytes()
    if mx.metal.is_available():
        weights = weight_bytes + max(MIN_WIRED_MARGIN_BYTES, weight_bytes // 100)
        _wired[model] = {"weights": weights, "all": working_set, "none": 0}[wired_memory]
        mx.set_wired_limit(min(sum(_wired.values()), working_set))


def keep_warm() -> None:
    """Run one tiny kernel. macOS unwires a GPU's memory after about a second without any."""
    mx.eval(mx.array(0) + 1)


def is_refused_allocation(error: Exception) -> bool:
    """Return whether the allocator refused a buffer.

    No work reached the GPU, so it stays usable.
    """
    return isinstance(error, MemoryError) or "malloc]" in str(error)


def is_fatal(error: Exception) -> bool:
    """Return whether only a new process can recover from the error.

    After a Metal fault the GPU may ignore this process, and a broken pipeline is not repaired.
    """
    is_metal_fault = "[metal" in str(error).lower() and not is_refused_allocation(error)
    return is_metal_fault or isinstance(error, PipelineBrokenError)
