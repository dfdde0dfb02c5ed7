"""Measures how much memory a model's KV cache takes."""

import copy
import math
from collections import Counter

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, RotatingKVCache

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
        if isinstance(keys := getattr(leaf, "keys", None), mx.array):
            token_bytes = leaf.nbytes // keys.shape[2]
            if isinstance(leaf, RotatingKVCache):
                windows[leaf.max_size] += token_bytes
            elif is_sliceable:
                span += token_bytes
            else:
                growing += token_bytes
        elif isinstance(leaf, ArraysCache) or not leaf.nbytes:
            recurrent += leaf.nbytes
        else:
            unknown.append((index, leaf.nbytes))
    if unknown:  # only running the model tells how such a cache grows
        longer = prefilled(model, copy.deepcopy(cache), TOKENS[:1] * GROWTH_TOKENS)
        later = list(caches.leaves(longer))
        growth = sum(later[index].nbytes - size for index, size in unknown)
        growing += math.ceil(growth / GROWTH_TOKENS)
        recurrent += sum(size for _, size in unknown)
    return KvCost(span, growing, tuple(windows.items()), recurrent)
