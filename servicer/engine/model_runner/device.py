"""The engine's dealings with the GPU and its memory. The Metal branches run only on a Mac."""

import contextlib
import importlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import mlx.core as mx
import psutil
from mlx.utils import tree_map_with_path

from servicer.protocol.pipeline import PipelineBrokenError

# The wired limit is one for the process, which may run several models.
_wired: dict[str, int] = {}
_patching = threading.Lock()


def has_gpu() -> bool:
    return bool(mx.default_device() == mx.gpu)


def dtype_for(setting: str) -> str:
    """On a CPU only float32 reaches the BLAS, which is ten times faster."""
    return "float32" if setting == "auto" and not has_gpu() else setting


def set_dtype(model: Any, setting: str) -> None:
    """Cast the floating-point weights, but for those that the model's `cast_predicate` protects."""
    if (dtype := dtype_for(setting)) == "auto":
        return
    may_cast = getattr(model, "cast_predicate", None) or (lambda path: True)

    def cast(path: str, tensor: mx.array) -> mx.array:
        is_cast = mx.issubdtype(tensor.dtype, mx.floating) and may_cast(path)
        return tensor.astype(getattr(mx, dtype)) if is_cast else tensor

    model.update(tree_map_with_path(cast, model.parameters()))


def working_set_bytes() -> int:
    recommended = mx.device_info().get("max_recommended_working_set_size")
    return int(recommended or psutil.virtual_memory().total)


def model_memory() -> int:
    """What to offer to models. Without a GPU to say, the system keeps a share as macOS does."""
    total = int(psutil.virtual_memory().total)
    share = total * 3 // 4 if total > 32 << 30 else total * 2 // 3
    return int(mx.device_info().get("max_recommended_working_set_size") or share)


def peak_bytes() -> int:
    return int(mx.get_peak_memory())


def limit_pool(size: int) -> None:
    """Freed buffers otherwise stay pooled without bound."""
    mx.set_cache_limit(size)
    mx.clear_cache()


def wire_memory(model: str, wired_memory: str, weight_bytes: int) -> None:
    """Call this before the weights are read, so that they are what fills the wired limit.

    Wired KV caches that grow under load can panic the kernel, and unwired weights are slow.
    """
    working_set = working_set_bytes()
    if mx.metal.is_available():
        _wired[model] = {"weights": weight_bytes, "all": working_set, "none": 0}[wired_memory]
        mx.set_wired_limit(min(sum(_wired.values()), working_set))


@contextlib.contextmanager
def wired_limit_kept() -> Iterator[None]:
    """A new BatchGenerator raises the limit, and lowering it again unwires in no useful order."""
    generate = importlib.import_module("mlx_lm.generate")
    with _patching, mock.patch.object(generate, "maybe_set_recommended_wired_limit", lambda: None):
        yield


def is_refused_allocation(error: Exception) -> bool:
    """The allocator says no before any work reaches the GPU, which stays usable."""
    return isinstance(error, MemoryError) or "malloc]" in str(error)


def is_fatal(error: Exception) -> bool:
    """After a Metal fault the GPU may ignore this process, so only a new process will do."""
    is_metals = "[metal" in str(error).lower() and not is_refused_allocation(error)
    return is_metals or isinstance(error, PipelineBrokenError)
