"""A model's size, parameter count and precision, for lists of models."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servicer.models import weight_files
from servicer.models.architecture import text_sections
from servicer.models.facts import read_config
from servicer.models.weight_files import Headers


@dataclass(frozen=True, slots=True)
class ModelSummary:
    """What a model's files say of it. What they do not say is 0 or empty."""

    weight_bytes: int = 0
    parameters: int = 0
    # Such as "4bit", "mxfp4" or "BF16".
    precision: str = ""
    hidden_size: int = 0


def summarise(folder: Path, headers: Headers | None) -> ModelSummary:
    """Summarise the model of a folder. `headers` stand in for weights that are not there."""
    config = read_config(folder)
    headers = headers or weight_files.read_headers(folder)
    tensors = {name: tensor for file in headers.values() for name, tensor in file.items()}
    quantization = config.get("quantization") or {}
    bytes_by_dtype = Counter[str]()
    for tensor in tensors.values():
        bytes_by_dtype[tensor["dtype"]] += weight_files.tensor_bytes(tensor, None)
    precision = max(bytes_by_dtype, key=bytes_by_dtype.__getitem__, default="")
    if quantization:
        mode = quantization.get("mode", "affine")
        precision = f"{quantization.get('bits')}bit" if mode == "affine" else mode
    widths = (section.get("hidden_size") for section in (*text_sections(config), config))
    return ModelSummary(
        bytes_by_dtype.total(),
        sum(_parameters(name, tensors, quantization) for name in tensors),
        precision,
        next(filter(None, widths), 0),
    )


def _parameters(name: str, tensors: dict[str, Any], quantization: dict[str, Any]) -> int:
    """A tensor's parameters. A quantised layer's are counted by its scales, one for each group."""
    layer, _, kind = name.rpartition(".")
    count: int = math.prod(tensors[name]["shape"])
    if f"{layer}.scales" not in tensors or kind == "bias":
        return count
    own = quantization.get(layer)
    group_size: int = (own if isinstance(own, dict) else quantization).get("group_size", 64)
    return count * group_size if kind == "scales" else 0
