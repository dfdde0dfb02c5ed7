"""A target model and its trained drafter, as one model with one cache.

The drafter's cache follows the target's, and every pass advances both. What it holds for a token
depends only on the tokens up to that one. So it is sliced, batched, rolled back, stored and sent
as the target's is, and a draft needs nothing but the cache and each row's last token.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import mlx.core as mx
from mlx_lm.models.cache import KVCache, RotatingKVCache

from servicer.engine.model_runner import caches
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.forward_context import FINAL_HIDDEN, ForwardContext, LanguageModel

# Gives the target's and the drafter's cache for a pass of so many tokens a row (the second
# argument), which starts so far beyond each row's length (the first). Its writes do not last.
CachesAt = Callable[[int, int], tuple[Cache, Cache]]
# Samples from logits of the shape (rows, tokens, vocabulary), which start so far into the draft.
Pick = Callable[[mx.array, int], mx.array]


class Drafter(Protocol):
    """One kind of trained drafter, bound to its target."""

    max_tokens: int

    def make_cache(self, *, rewindable: bool) -> Cache:
        """Return its empty cache, which is to be sliceable if the target's is `rewindable`."""
        ...

    def observe(self, tokens: mx.array, hidden: dict[int, mx.array], cache: Cache) -> None:
        """Advance its cache by the tokens of a pass, given the target's hidden states."""
        ...

    def propose(self, last: mx.array, count: int, caches_at: CachesAt, pick: Pick) -> mx.array:
        """Return the next tokens after each row's `last`, lazily, in the shape (rows, count)."""
        ...


class DraftingModel:
    """The LanguageModel of a target with a trained drafter. Its logits are the target's."""

    def __init__(self, target: LanguageModel, drafter: Drafter, *, rewindable: bool) -> None:
        self.drafter, self._target, self._rewindable = drafter, target, rewindable
        own = target.make_cache()
        self.target_entries, self.target_leaves = len(own), len(list(caches.leaves(own)))

    def forward(self, context: ForwardContext) -> mx.array:
        hidden: dict[int, mx.array] = {}
        of_target, of_drafter = self.divide(context.cache)
        logits = self._target.forward(replace(context, cache=of_target, hidden=hidden))
        self.drafter.observe(context.tokens, hidden, of_drafter)
        return logits

    def divide(self, cache: Cache) -> tuple[Cache, Cache]:
        return cache[: self.target_entries], cache[self.target_entries :]

    def make_cache(self) -> Cache:
        return self._target.make_cache() + self.drafter.make_cache(rewindable=self._rewindable)

    def parameters(self) -> Any:
        return self._target.parameters()


def recent_tokens(count: int, *, rewindable: bool) -> Any:
    """Return a cache leaf that holds at least the last `count` tokens."""
    return KVCache() if rewindable else RotatingKVCache(count)


def keep_final_hidden(leaf: Any, hidden: dict[int, mx.array]) -> None:
    """Store the pass's final hidden states as the keys of a leaf, for `previous_keys` to read."""
    keys = hidden[FINAL_HIDDEN].flatten(2)[:, None]
    leaf.update_and_fetch(keys, keys[..., :0])
