"""Loads a model's weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_reduce
from mlx_lm.utils import load_model

from servicer.config import ModelConfig
from servicer.engine import device
from servicer.errors import UnavailableError


@dataclass(frozen=True)
class Weights:
    model: Any
    nbytes: int


def load_weights(folder: Path, config: ModelConfig) -> Weights:
    try:
        model, _ = load_model(folder, lazy=True, trust_remote_code=config.trust_remote_code)
    except Exception as error:
        # A mismatch of weights lists every tensor.
        cause = str(error)[:500]
        raise UnavailableError(f"mlx-lm cannot load the model {config.model}: {cause}") from error
    # On a CPU only float32 reaches the BLAS, which is ten times faster.
    dtype = "float32" if config.dtype == "auto" and not device.has_gpu() else config.dtype
    if dtype != "auto":
        model.set_dtype(getattr(mx, dtype))
    nbytes = tree_reduce(lambda total, array: total + array.nbytes, model.parameters(), 0)
    if nbytes > (available := device.working_set_bytes()):
        raise UnavailableError(
            f"The weights of {config.model} take {nbytes:,} bytes, and this machine can use "
            f"{available:,}. Choose a smaller or more quantised model."
        )
    mx.eval(model.parameters())
    return Weights(model, nbytes)
