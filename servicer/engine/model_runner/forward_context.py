"""The description of one forward pass, and the interface of a model that runs one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from servicer.engine.model_runner.caches import Cache

# Maps the output of rank 0's layers to the output of the model's last layer.
LaterStages = Callable[[mx.array], mx.array]


@dataclass(slots=True)
class StageHandoff:
    """The hidden states that enter and leave one pipeline rank's layers during a pass."""

    # Set on rank 0.
    later_stages: LaterStages | None = None
    # Set on a later rank: the hidden state before its first layer.
    received: mx.array | None = None
    # The hidden state after the most recent of the rank's own layers.
    output: mx.array | None = None


@dataclass(frozen=True)
class ForwardContext:
    """One forward pass of a language model: its rows, their positions, and any image input.

    A token's position is its row's cache offset plus its index in the row, unless
    `position_shifts` or `mrope_positions` says otherwise.
    """

    # The shape is (rows, tokens per row), or (all rows' tokens, 1) in a packed pass.
    tokens: mx.array
    cache: Cache
    # Each row's number of tokens in a packed pass. Empty in any other.
    packed_lengths: tuple[int, ...] = ()
    # What the images so far add to each row's RoPE positions. Empty means 0 for every row.
    position_shifts: tuple[int, ...] = ()
    # For a single row with image tokens: the M-RoPE positions, of shape (3, tokens).
    mrope_positions: mx.array | None = None
    # For such a row: the embeddings that replace those of `tokens`, and the DeepStack features
    # that are added to the output of each of the first layers.
    input_embeddings: mx.array | None = None
    deepstack: tuple[mx.array, ...] = ()
    # If False the logits are never evaluated, so a pipeline need not wait for its last rank.
    needs_logits: bool = True
    # Set by a PipelineStage.
    handoff: StageHandoff | None = None

    @functools.cached_property
    def batch_shifts(self) -> mx.array | None:
        """The position shift of each entry of the batch axis, or None if all are 0."""
        if not any(self.position_shifts):
            return None
        return mx.array(np.repeat(self.position_shifts, self.packed_lengths or 1), mx.int32)


class LanguageModel(Protocol):
    """What the model runner needs of a model: an MlxModel, a pipeline stage, or a wrapper."""

    def forward(self, context: ForwardContext) -> mx.array:
        """Advance the context's cache by its tokens, and return their logits, lazily."""
        ...

    def make_cache(self) -> Cache: ...

    def parameters(self) -> Any:
        """Return the weights, as a tree of arrays."""
        ...


class ContextSlot:
    """Gives the hooks inside one model the context of the pass that the model is running.

    mlx-lm's models pass no argument of ours down to their layers. The slot is apart from its
    MlxModel so that a hook makes no reference cycle, which would delay freeing the weights.
    """

    def __init__(self) -> None:
        self.context: ForwardContext | None = None

    def get(self) -> ForwardContext:
        if self.context is None:
            raise RuntimeError("the model was called outside MlxModel.forward")
        return self.context


class MlxModel:
    """A LanguageModel over one of mlx-lm's model classes."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.slot = ContextSlot()

    def forward(self, context: ForwardContext) -> mx.array:
        # Not every model has this parameter.
        options = {}
        if context.input_embeddings is not None:
            options["input_embeddings"] = context.input_embeddings
        self.slot.context = context
        try:
            logits: mx.array = self.module(context.tokens, cache=context.cache, **options)
        finally:
            self.slot.context = None
        return logits

    def make_cache(self) -> Cache:
        return list(make_prompt_cache(self.module))

    def parameters(self) -> Any:
        return self.module.parameters()
