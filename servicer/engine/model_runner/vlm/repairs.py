"""Repairs of mlx-vlm's models: of faults that give wrong logits, and of what defeats batching."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_vlm.models.cache import ArraysCache, CacheList
from mlx_vlm.models.deepseek_v4 import language as deepseek_v4
from mlx_vlm.models.glm5_next import language as glm5_next
from mlx_vlm.models.qwen4_exp import language as qwen4_exp

from servicer.engine.model_runner import hooks
from servicer.engine.model_runner.caches import Cache, LeafProxy

# Raise this when a repair changes what a KV cache holds, so that stored ones are not used.
CACHE_FORMAT = 1


class Repair:
    """What a model needs around its calls. This base class changes nothing."""

    # Further arguments of each call.
    options: Mapping[str, Any] = {}

    def for_storage(self, cache: Cache) -> Cache:
        """Return the model's empty cache as the engine is to hold it."""
        return cache

    def for_pass(self, cache: Cache) -> Cache:
        """Return the cache that the model is given for one pass."""
        return cache


def repair(model: Any) -> Repair:
    """Repair one of mlx-vlm's language models, if it has a known fault."""
    if isinstance(model, qwen4_exp.LanguageModel):
        return _Qwen4Repair(model)
    if isinstance(model, deepseek_v4.LanguageModel):
        return _DeepseekV4Repair(model)
    if isinstance(model, glm5_next.LanguageModel):
        return _Glm5Repair()
    return Repair()


def repair_head(head: Any) -> Repair:
    """The same for an MTP head, which is made of its model's layers."""
    keep_sparse_selection(head)
    mask_within_bounds(head)
    attend_at_once(head)
    is_glm5 = any(isinstance(module, glm5_next.Glm5NextAttention) for module in head.modules())
    return _Glm5Repair() if is_glm5 else Repair()


def keep_sparse_selection(model: Any) -> None:
    """Give Qwen4's attention an array for a padded batch's mask.

    Under the mask "left_padded_decode" it attends to all tokens, and not to those it selected.
    """

    def with_array_mask(options: dict[str, Any]) -> dict[str, Any]:
        if isinstance(options.get("mask"), str) and options["mask"] == "left_padded_decode":
            return options | {"mask": options["cache"].make_mask(1, return_array=True)}
        return options

    for module in model.modules():
        if isinstance(module, qwen4_exp.Qwen4ExpAttention):
            hooks.map_options(module, with_array_mask)


def mask_within_bounds(model: Any) -> None:
    """Keep Qwen4's sparse mask from writing outside its buffer for a prompt of two tokens.

    It marks an unused selection as block -1, and then sets that block's tokens in the mask.
    """

    def past_the_end(selection: Any) -> Any:
        blocks = selection.selected_blocks
        blocks = mx.where(blocks < 0, selection.key_len, blocks)
        return SimpleNamespace(**vars(selection) | {"selected_blocks": blocks})

    for module in model.modules():
        if isinstance(module, qwen4_exp.Qwen4ExpQSAIndexer):
            hooks.map_input(module, "build_mask", past_the_end)


def attend_at_once(model: Any) -> None:
    """Have DeepSeek V4 attend to a few tokens as it does to many, and not one by one."""
    for module in model.modules():
        if isinstance(module, deepseek_v4.LocalAttention):
            hooks.map_options(module, lambda options: options | {"causal": False})


class _Qwen4Repair(Repair):
    def __init__(self, model: Any) -> None:
        keep_sparse_selection(model)
        mask_within_bounds(model)
        # That second implementation of a decode step has the same fault, and calls no layer's hook.
        model._batch_invariant_decode = None
        # Without this, a batch of drafts runs row by row, and the caches are replaced.
        self.options = {"return_hidden": True}


class _Glm5Repair(Repair):
    """Does without the last leaf of each attention layer, which only speeds up a prefill.

    It holds the expanded keys and values, at many times the size of the latent cache.
    """

    def for_storage(self, cache: Cache) -> Cache:
        return [CacheList(*e.caches[:-1]) if isinstance(e, CacheList) else e for e in cache]

    def for_pass(self, cache: Cache) -> Cache:
        return [CacheList(*e.caches, None) if isinstance(e, CacheList) else e for e in cache]


class _DeepseekV4Repair(Repair):
    """Lets a compressor with overlapping windows see the window before a pass's first.

    mlx-vlm forgets it between calls. So such a layer's cache gets a further leaf, with the recent
    inputs of its two compressors.
    """

    def __init__(self, model: Any) -> None:
        self._overlaps = [
            isinstance(layer.attn, deepseek_v4.SparseCompressedAttention)
            and layer.attn.compressor.overlap
            for layer in model.layers
        ]
        attend_at_once(model)

    def for_storage(self, cache: Cache) -> Cache:
        pairs = zip(cache, self._overlaps, strict=True)
        return [CacheList(*own.caches, ArraysCache(2)) if has else own for own, has in pairs]

    def for_pass(self, cache: Cache) -> Cache:
        def overlapping(window: Any, first: Any, second: Any, recent: Any) -> Any:
            pools = (
                _OverlappingPool(pool, _recent=recent, _index=index)
                for index, pool in enumerate((first, second))
            )
            return CacheList(window, *pools)

        pairs = zip(cache, self._overlaps, strict=True)
        return [overlapping(*own.caches) if has else own for own, has in pairs]


class _OverlappingPool(LeafProxy):
    """A pooling cache that puts the previous window before the new ones, and drops its result."""

    def accumulate_windows(self, kv: mx.array, gate: mx.array, offset: Any) -> tuple[Any, ...]:
        ratio, new = self._leaf.ratio, mx.stack([kv, gate], axis=2)
        # The previous window, and the most tokens that the current one can already have.
        width = 2 * ratio - 1
        if (recent := self._recent[self._index]) is None:
            no_token = mx.array([[0], [-mx.inf]], new.dtype)
            recent = mx.broadcast_to(no_token, (len(new), width, *new.shape[2:]))
        self._recent.update_window(self._index, mx.concatenate([recent, new], axis=1), width)
        ready_kv, ready_gate, start = self._leaf.accumulate_windows(kv, gate, offset)
        if not ready_kv.size:
            return ready_kv, ready_gate, start
        first = mx.array(ratio - 1 - offset % ratio).reshape(-1, 1)
        places = (first + mx.arange(ratio))[..., None, None]
        previous = mx.take_along_axis(recent, places, axis=1)
        return (
            mx.concatenate([previous[:, :, 0], ready_kv], axis=1),
            mx.concatenate([previous[:, :, 1], ready_gate], axis=1),
            start - ratio,
        )

    def update_and_fetch(self, pooled: mx.array) -> Any:
        return self._leaf.update_and_fetch(pooled[:, 1:] if pooled.size else pooled)
