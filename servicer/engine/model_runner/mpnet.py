"""The MPNet encoder, which mlx-vlm lacks: BERT with one relative position bias for all layers.

The attributes have the names of the checkpoint's tensors.
"""

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.activations import gelu
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import LayerNorm
from mlx_lm.models.base import BaseModelArgs

# MPNet fixes these, whatever its config says.
PADDING_TOKEN = 1
BUCKETS = 32
MAX_DISTANCE = 128


@dataclass
class MPNetConfig(BaseModelArgs):  # type: ignore[misc]
    """The fields of an MPNet checkpoint's config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    relative_attention_num_buckets: int = BUCKETS
    layer_norm_eps: float = 1e-12
    pad_token_id: int = PADDING_TOKEN


@dataclass(frozen=True, slots=True)
class MPNetOutput:
    """The encoder's result, in the form that mlx-vlm's encoders return."""

    last_hidden_state: mx.array


class MPNetLayer(Module):
    """One transformer layer, with layer normalisation after each residual connection."""

    def __init__(self, config: MPNetConfig) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        width, inner = config.hidden_size, config.intermediate_size
        self.heads = config.num_attention_heads
        self.attention: Any = {
            "attn": {name: Linear(width, width) for name in "qkvo"},
            "LayerNorm": LayerNorm(width, config.layer_norm_eps),
        }
        self.intermediate: Any = {"dense": Linear(width, inner)}
        self.output: Any = {
            "dense": Linear(inner, width),
            "LayerNorm": LayerNorm(width, config.layer_norm_eps),
        }

    def __call__(self, hidden: mx.array, bias: mx.array) -> mx.array:
        projections = self.attention["attn"]
        queries, keys, values = (
            mx.unflatten(projections[name](hidden), -1, (self.heads, -1)).swapaxes(1, 2)
            for name in "qkv"
        )
        attended = mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=queries.shape[-1] ** -0.5, mask=bias
        )
        attended = projections["o"](attended.swapaxes(1, 2).flatten(2))
        hidden = self.attention["LayerNorm"](hidden + attended)
        expanded = gelu(self.intermediate["dense"](hidden))
        return mx.array(self.output["LayerNorm"](hidden + self.output["dense"](expanded)))


class MPNet(Module):
    """The embeddings and the stack of layers."""

    model_type = "mpnet"

    def __init__(self, config: MPNetConfig) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.config = config
        width = config.hidden_size
        self.embeddings: Any = {
            "word_embeddings": Embedding(config.vocab_size, width),
            "position_embeddings": Embedding(config.max_position_embeddings, width),
            "LayerNorm": LayerNorm(width, config.layer_norm_eps),
        }
        self.encoder: Any = {
            "layer": [MPNetLayer(config) for _ in range(config.num_hidden_layers)],
            "relative_attention_bias": Embedding(
                config.relative_attention_num_buckets, config.num_attention_heads
            ),
        }

    def __call__(self, tokens: mx.array, mask: mx.array, token_type_ids: mx.array) -> MPNetOutput:
        """MPNet has no token types. The parameter is there because the other encoders have it."""
        is_token = (tokens != PADDING_TOKEN).astype(mx.int32)
        positions = is_token.cumsum(axis=1) * is_token + PADDING_TOKEN
        tables = self.embeddings
        hidden = tables["word_embeddings"](tokens) + tables["position_embeddings"](positions)
        hidden = tables["LayerNorm"](hidden)
        buckets = mx.array(_distance_buckets(tokens.shape[1]))
        bias = self.encoder["relative_attention_bias"](buckets).transpose(2, 0, 1)
        bias = mx.where(mask[:, None, None, :], bias, -mx.inf).astype(hidden.dtype)
        for layer in self.encoder["layer"]:
            hidden = layer(hidden, bias)
        return MPNetOutput(hidden)

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        bare = {name.removeprefix("mpnet."): tensor for name, tensor in weights.items()}
        unused = ("pooler.", "lm_head.", "embeddings.position_ids")
        return {name: tensor for name, tensor in bare.items() if not name.startswith(unused)}


def _distance_buckets(length: int) -> np.ndarray[Any, Any]:
    """T5's bucket for each query and key: exact when near, logarithmic when far, by direction."""
    offsets = np.arange(length) - np.arange(length)[:, None]
    distances = np.abs(offsets)
    per_direction = BUCKETS // 2
    exact = BUCKETS // 4
    ratios = np.maximum(distances, exact).astype(np.float32) / exact
    far = exact + np.log(ratios) / math.log(MAX_DISTANCE / exact) * (per_direction - exact)
    buckets = np.where(distances < exact, distances, np.minimum(far, per_direction - 1))
    return np.array(np.where(offsets > 0, per_direction, 0) + buckets.astype(np.int32))
