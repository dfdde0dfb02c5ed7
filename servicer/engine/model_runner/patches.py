"""Every process-wide patch of MLX and mlx-lm. Importing this module changes nothing.

The guard against mlx-lm's import is in `servicer.libraries`, because it must run before MLX is
loaded, and in layers that may not import the engine.
"""

import importlib
import threading
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models import gated_delta

from servicer.engine.model_runner import attention
from servicer.engine.model_runner.rollback import RecordingState

_installing = threading.Lock()


def install_patches() -> None:
    """Install the patches that the model runner needs. Calling it again does nothing."""
    with _installing:
        _wrap(mx.fast, "scaled_dot_product_attention", _Attention)
        _wrap(gated_delta, "gated_delta_kernel", _DeltaRule)
        _wrap(gated_delta, "gated_delta_ops", _DeltaRule)
        _patch_wired_limit()


class _Attention:
    """MLX's attention, which also accepts the forms of keys and values in `attention.py`."""

    def __init__(self, original: Callable[..., mx.array]) -> None:
        self.original = original

    def __call__(self, q: Any, k: Any, v: Any, **options: Any) -> mx.array:
        if isinstance(k, mx.array):
            return self.original(q, k, v, **options)
        return attention.attend(self.original, q, k, v, **options)


class _DeltaRule:
    """One of mlx-lm's implementations of the gated delta rule, which accepts a RecordingState."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original

    def __call__(
        self, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any = None, mask: Any = None
    ) -> Any:
        if isinstance(state, RecordingState):
            return state.run(self.original, (q, k, v, g, beta), mask)
        return self.original(q, k, v, g, beta, state, mask)


def _wrap(module: Any, name: str, wrapper: type[_Attention | _DeltaRule]) -> None:
    if not isinstance(getattr(module, name), wrapper):
        setattr(module, name, wrapper(getattr(module, name)))


def _patch_wired_limit() -> None:
    """Stop each new BatchGenerator from raising the limit that `device.wire_memory` has set.

    Lowering the limit again afterward would unwire buffers in no useful order.
    """
    # The package's attribute `generate` is a function, which hides the module.
    generate: Any = importlib.import_module("mlx_lm.generate")
    if not hasattr(generate, "maybe_set_recommended_wired_limit"):
        raise RuntimeError("this version of mlx-lm sets the wired limit in an unknown way")
    generate.maybe_set_recommended_wired_limit = lambda: None
