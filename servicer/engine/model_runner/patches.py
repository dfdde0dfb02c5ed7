"""Every process-wide patch of MLX and mlx-lm. Importing this module changes nothing.

The guard against mlx-lm's import is in `servicer.libraries`, because it must run before MLX is
loaded, and in layers that may not import the engine.
"""

import importlib
import threading
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from servicer.engine.model_runner import unpadded

_installing = threading.Lock()


def install_patches() -> None:
    """Install the patches that the model runner needs. Calling it again does nothing."""
    with _installing:
        _patch_attention()
        _patch_wired_limit()


class _AttentionByRow:
    """MLX's attention, which also accepts the per-row keys and values of an unpadded batch."""

    def __init__(self, original: Callable[..., mx.array]) -> None:
        self.original = original

    def __call__(self, q: Any, k: Any, v: Any, **options: Any) -> mx.array:
        if isinstance(k, unpadded.ByRow):
            return unpadded.attend_by_row(self.original, q, k, v, **options)
        return self.original(q, k, v, **options)


def _patch_attention() -> None:
    current: Callable[..., mx.array] = mx.fast.scaled_dot_product_attention
    if not isinstance(current, _AttentionByRow):
        mx.fast.scaled_dot_product_attention = _AttentionByRow(current)


def _patch_wired_limit() -> None:
    """Stop each new BatchGenerator from raising the limit that `device.wire_memory` has set.

    Lowering the limit again afterward would unwire buffers in no useful order.
    """
    # The package's attribute `generate` is a function, which hides the module.
    generate: Any = importlib.import_module("mlx_lm.generate")
    if not hasattr(generate, "maybe_set_recommended_wired_limit"):
        raise RuntimeError("this version of mlx-lm sets the wired limit in an unknown way")
    generate.maybe_set_recommended_wired_limit = lambda: None
