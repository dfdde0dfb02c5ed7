"""Measures how much memory a model's KV cache takes."""

import copy
import math
from collections import Counter

import mlx.core as mx
from mlx_lm.models.cache import RotatingKVCache

from servicer.engine.model_runner import caches
from servicer.engine.model_runner.caches import Cache, CacheLayout
from servicer.engine.model_runner.forward_context import ForwardContext, LanguageModel
from servicer.engine.scheduler.capabilities import GROWTH_TOKENS, KvCost
from servicer.protocol.progress import note_progress

# Every vocabulary has these ids.
TOKENS = tuple(range(11, 16))


def prefilled(model: LanguageModel, cache: Cache, tokens: tuple[int, ...]) -> Cache:
    model.forward(ForwardContext(mx.array([tokens]), cache))
    caches.trim_windows(cache)
    caches.evaluate(cache)
    note_progress()
    return cache


def measure_cost(model: LanguageModel) -> KvCost:
    cache = prefilled(model, model.make_cache(), TOKENS)
    return cost_of(model, cache, CacheLayout(model.make_cache, cache, len(TOKENS)))


def cost_of(model: LanguageModel, cache: Cache, layout: CacheLayout) -> KvCost:
    """Return the cost, from a cache of the model that holds some tokens."""
    span = growing = recurrent = 0
    windows = Counter[int]()
    unknown = []
    for index, (leaf, is_sliceable) in enumerate(
        zip(caches.leaves(cache), layout.is_sliceable, strict=True)
    ):
        keys, size = getattr(leaf, "keys", None), caches.size_bytes([leaf])
        is_window = isinstance(leaf, RotatingKVCache) or caches.is_window(leaf)
        if isinstance(keys, mx.array) and (is_window or not caches.is_opaque(leaf)):
            token_bytes = size // keys.shape[2]
            if is_window:
                windows[leaf.max_size] += token_bytes
            elif is_sliceable:
                span += token_bytes
            else:
                growing += token_bytes
        elif caches.is_recurrent(leaf) or not size:
            recurrent += size
        else:
            unknown.append(index)
    if unknown:
        fixed, per_token = _growth(model, copy.deepcopy(cache), unknown)
        recurrent, growing = recurrent + fixed, growing + per_token
    return KvCost(span, growing, tuple(windows.items()), recurrent)


def _growth(model: LanguageModel, cache: Cache, indices: list[int]) -> tuple[int, int]:
    """Return the fixed bytes and the bytes per token of these leaves, by running the model.

    The first chunk only uses up their spare capacity.
    """
    sizes = []
    for _ in range(2):
        leaves = list(caches.leaves(prefilled(model, cache, TOKENS[:1] * GROWTH_TOKENS)))
        sizes.append(caches.size_bytes([leaves[index] for index in indices]))
    growth = max(0, sizes[1] - sizes[0])
    return max(0, sizes[0] - growth), math.ceil(growth / GROWTH_TOKENS)
