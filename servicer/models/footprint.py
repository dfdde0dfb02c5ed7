"""How much memory a model needs, and its share of a machine."""

import sys
from collections.abc import Sequence

from servicer.config import ModelConfig
from servicer.models.source import weight_bytes

# The worker's process, and a first few thousand tokens of KV cache.
BASE_BYTES = 512 << 20
ACTIVATION_SHARE = 0.2


def required_memory(config: ModelConfig) -> int | None:
    """None when the model's size is unknown. This may ask the Hub."""
    if config.memory is not None:
        return int(config.memory)
    if (weights := weight_bytes(config)) is None:
        return None
    if config.dtype == "float32" or (config.dtype == "auto" and sys.platform != "darwin"):
        weights *= 2  # they are usually stored in 16 bits
    return int(weights * (1 + ACTIVATION_SHARE)) + BASE_BYTES + (config.kv_cache_budget or 0)


def memory_share(own: int, every_model: Sequence[int], node_memory: float) -> float:
    """This model's part of a node, such that the models that can be there together add up to 1."""
    rivals = list(every_model)
    rivals.remove(own)
    together = own + sum(rival for rival in rivals if own + rival <= node_memory)
    return own / min(together, node_memory) if own else 1 / len(every_model)
