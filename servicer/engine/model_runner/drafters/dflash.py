"""DFlash, which drafts a block in one pass, from the outputs of some of the target's layers."""

import functools
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from servicer.engine.model_runner import hooks
from servicer.engine.model_runner.attention import InParts
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.drafters.model import CachesAt, Pick, recent_tokens
from servicer.engine.model_runner.forward_context import ContextSlot, MlxModel
from servicer.engine.scheduler.capabilities import HEADROOM_TOKENS


class DFlash:
    """A Drafter whose cache has each of its layers' keys and values of those outputs."""

    def __init__(self, module: Any, target: MlxModel) -> None:
        self._module, self._taps = module, list(module.config.target_layer_ids)
        self.max_tokens: int = min(module.config.block_size, HEADROOM_TOKENS) - 1
        for number in self._taps:
            keep = functools.partial(_keep_output, target.slot, number)
            hooks.watch_output(target.module.layers[number], keep)
        for layer in module.layers:
            hooks.override(layer.self_attn, "__call__", _attend_to_slots)
        # It would keep a second copy of these weights, for a result that is never read.
        module._project_context_kv = lambda hidden: None

    def make_cache(self, *, rewindable: bool) -> Cache:
        windows = (_window(layer.self_attn, self.max_tokens + 1) for layer in self._module.layers)
        return [
            recent_tokens(size, rewindable=rewindable) if size else KVCache() for size in windows
        ]

    def observe(self, tokens: mx.array, hidden: dict[int, mx.array], cache: Cache) -> None:
        module = self._module
        outputs = mx.concatenate([hidden[number] for number in self._taps], axis=-1)
        context = module.hidden_norm(module.fc(outputs))
        for layer, leaf in zip(module.layers, cache, strict=True):
            rope = module.rope if getattr(layer, "use_rope", True) else lambda keys, offset: keys
            _write(layer.self_attn, context, rope, leaf)

    def propose(self, last: mx.array, count: int, caches_at: CachesAt, pick: Pick) -> mx.array:
        module = self._module
        unread = mx.zeros((len(last), 1, len(self._taps) * module.config.hidden_size))
        tokens: mx.array = module.draft_block(
            last, unread, caches_at(0, count + 1)[1], count + 1, lambda logits: pick(logits, 0)
        )
        return tokens


def _keep_output(slot: ContextSlot, number: int, output: Any) -> None:
    if slot.context and slot.context.hidden is not None:
        slot.context.hidden[number] = hooks.hidden_of(output)


def _window(attention: Any, length: int) -> int | None:
    """How many tokens the last of a block sees, if not all. The block itself may count extra."""
    window: int | None = attention.sliding_window
    return window if window is None or attention.is_causal else window - 1 + length


def _write(attention: Any, inputs: mx.array, rope: Any, leaf: Any) -> Any:
    """Add the inputs' keys and values to a cache leaf, and return all that it has."""
    shape = (*inputs.shape[:2], attention.n_kv_heads, -1)
    keys, values = (array.reshape(shape) for array in attention._project_kv(inputs))
    keys = rope(attention.k_norm(keys).swapaxes(1, 2), offset=leaf.offset)
    return leaf.update_and_fetch(keys, values.swapaxes(1, 2))


def _attend_to_slots(
    attention: Any, block: mx.array, context: Any, rope: Any, leaf: Any, projected: Any = None
) -> Any:
    """Replaces DFlash's attention, which needs rows of one length.

    The context is already in the leaf. The block is written after it, where later tokens will go.
    """
    rows, length, _ = block.shape
    queries = attention.q_proj(block).reshape(rows, length, attention.n_heads, -1)
    queries = rope(attention.q_norm(queries).swapaxes(1, 2), offset=leaf.offset)
    mask = leaf.make_mask(length, window_size=_window(attention, length))
    keys, values = _write(attention, block, rope, leaf)
    output = mx.fast.scaled_dot_product_attention(
        queries,
        keys,
        values,
        scale=attention.scale,
        mask=mask if attention.is_causal else _as_the_last_query(mask),
        sinks=attention.attention_sink_bias,
    )
    return attention.o_proj(output.swapaxes(1, 2).flatten(2))


def _as_the_last_query(mask: Any) -> Any:
    """Return a mask with which every token of the block sees the whole block."""
    if isinstance(mask, InParts):
        return replace(mask, parts=list(map(_as_the_last_query, mask.parts)))
    return mask[..., -1:, :]
