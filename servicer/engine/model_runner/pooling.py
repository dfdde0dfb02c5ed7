"""Runs a pooling model: an embedding model or a reranker. It needs `mlx-fleet[all]`."""

import functools
import time
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from servicer import extra, libraries
from servicer.config import ModelConfig
from servicer.engine.model_runner import device, hooks
from servicer.engine.model_runner.mpnet import MPNet, MPNetConfig
from servicer.engine.scheduler.pooling import PoolingInput
from servicer.models.tasks import EncoderFacts
from servicer.protocol.backend import Vectors
from servicer.protocol.errors import UnavailableError
from servicer.protocol.prefix_keys import Tokens
from servicer.protocol.progress import note_progress


class PoolingRunner:
    """Turns batches of token sequences into vectors or relevance logits."""

    def __init__(self, folder: Path, config: ModelConfig, facts: EncoderFacts) -> None:
        """Build the model without reading a tensor."""
        with libraries.first_use:
            self._model = _build(folder, config, facts)
        self._facts = facts
        parameters: Any = tree_flatten(self._model.parameters())
        self.nbytes = sum(array.nbytes for _, array in parameters)
        self._padding = getattr(self._model.config, "pad_token_id", None) or 0
        self._last_type = getattr(self._model.config, "type_vocab_size", 1) - 1

    def read_weights(self) -> None:
        device.read_tensors(self._model.parameters())

    def run(self, inputs: list[PoolingInput]) -> Vectors:
        """Return a vector or a logit for each input.

        Vectors are not normalised here, because that must follow any cut to fewer dimensions.
        """
        return self._forward(
            [item.tokens for item in inputs], [item.first_text_tokens for item in inputs]
        )

    def warm_up(self, length: int) -> float:
        """Return the speed in tokens a second, from the second of two passes.

        The first pass compiles kernels and touches the weights.
        """
        for _ in range(2):
            started = time.monotonic()
            self._forward([np.full(length, 5, np.int32)], [length])
            note_progress()
        return length / (time.monotonic() - started)

    def _forward(self, texts: list[Tokens], firsts: list[int]) -> Vectors:
        from mlx_vlm.models.pooling import pool_by_config

        lengths = np.array([[len(text)] for text in texts])
        positions = np.arange(lengths.max())
        tokens = np.full((len(texts), len(positions)), self._padding, np.int32)
        tokens[positions < lengths] = np.concatenate(texts)
        types = np.where(positions >= np.array(firsts)[:, None], min(1, self._last_type), 0)
        mask = mx.array((positions < lengths).astype(np.int32))
        output = self._model(mx.array(tokens), mask, token_type_ids=mx.array(types, mx.int32))
        if self._facts.task == "rerank":
            result = output.logits
        else:
            hidden = output.last_hidden_state.astype(mx.float32)
            pooled = pool_by_config(hidden, mask, {"pooling_mode": self._facts.pooling})
            layers = getattr(self._model, "dense", ())
            result = functools.reduce(lambda vector, layer: layer(vector), layers, pooled)
        vectors = np.array(result.astype(mx.float32))
        if not np.isfinite(vectors).all():
            raise FloatingPointError("its numbers overflowed; try another dtype")
        return vectors


def _build(folder: Path, config: ModelConfig, facts: EncoderFacts) -> Any:
    if not extra.has_extra():
        raise UnavailableError(f"{config.name} is an encoder, and needs the extra: {extra.ADVICE}.")
    from mlx_vlm.embedding_loader import load_embedding_model
    from mlx_vlm.reranker_loader import load_sequence_classification_model
    from mlx_vlm.utils import load_config

    load = load_embedding_model if facts.task == "embed" else load_sequence_classification_model
    try:
        checkpoint_config = load_config(folder)
        if checkpoint_config["model_type"] == "mpnet":
            classes = (MPNet, MPNetConfig)
            model = load_model(folder, lazy=True, get_model_classes=lambda config: classes)[0]
        else:
            model = load(folder, lazy=True, config=_with_rope_bases(checkpoint_config))
    except Exception as error:
        cause = str(error)[:500]
        raise UnavailableError(f"The model {config.model} does not load: {cause}") from error
    device.set_dtype(model, config.dtype)
    if model.model_type == "gemma3_embedding":
        _apply_sliding_windows(model.layers, model.config)
    elif model.model_type == "modernbert":
        masks = model._masks
        model._masks = lambda *arguments: tuple(map(_with_diagonal, masks(*arguments)))
    return model


def _with_rope_bases(config: dict[str, Any]) -> dict[str, Any]:
    """Copy the RoPE bases from where transformers 5 saves them to where mlx-vlm looks."""
    given = config.get("rope_parameters") or {}
    bases: dict[str, Any] = {}
    if full := given.get("full_attention", given).get("rope_theta"):
        bases |= dict.fromkeys(("rope_theta", "global_rope_theta", "rope_global_base_freq"), full)
    if sliding := given.get("sliding_attention", {}).get("rope_theta"):
        bases |= dict.fromkeys(("local_rope_theta", "rope_local_base_freq"), sliding)
    return bases | config


def _with_diagonal(mask: mx.array) -> mx.array:
    """Let each token attend to itself. Fully masked padding would become NaN, which spreads."""
    return mx.where(mx.eye(mask.shape[-1], dtype=mx.bool_), 0, mask)


def _apply_sliding_windows(layers: list[Any], config: Any) -> None:
    """Apply EmbeddingGemma's sliding windows, which mlx-vlm ignores and transformers applies."""

    def windowed(number: int, run: Any, arguments: tuple[Any, ...]) -> Any:
        if (number + 1) % config.sliding_window_pattern == 0:
            return run()
        layer = layers[number]
        hidden, mask, *rest = arguments
        positions = mx.arange(hidden.shape[1])
        is_near = mx.abs(positions[:, None] - positions) <= config.sliding_window // 2
        near = _with_diagonal(mx.where(is_near, mask, -mx.inf))
        return layer.unhooked.__call__(layer, hidden, near, *rest)

    hooks.intercept(layers, windowed)
