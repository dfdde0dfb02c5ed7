"""Gemma 4's assistant, which attends to its target's KV cache and has none of its own."""

from typing import Any

import mlx.core as mx

from servicer.engine.model_runner import caches
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.drafters.model import (
    CachesAt,
    Pick,
    keep_final_hidden,
    recent_tokens,
)


class GemmaAssistant:
    """A Drafter whose cache is only the target's last hidden states."""

    max_tokens = 8

    def __init__(self, module: Any) -> None:
        self._module = module

    def make_cache(self, *, rewindable: bool) -> Cache:
        return [recent_tokens(2, rewindable=rewindable)]

    def observe(self, tokens: mx.array, hidden: dict[int, mx.array], cache: Cache) -> None:
        keep_final_hidden(cache[0], hidden)

    def propose(self, last: mx.array, count: int, caches_at: CachesAt, pick: Pick) -> mx.array:
        module = self._module
        hidden = caches.previous_keys(caches_at(0, 1)[1][0], 1)
        # Every step attends as the last cached token did, in the last layer of each kind.
        leaves = {
            "sliding_attention" if leaf.max_size else "full_attention": leaf
            for leaf in caches_at(-1, 1)[0]
        }
        inputs = {
            kind: {"mask": leaf.make_mask(1), "shared_kv": leaf.keys_and_values()}
            | {"offset": leaf.offset, "cache": None, "per_layer_input": None}
            for kind, leaf in leaves.items()
        }
        tokens = [last[:, None]]
        for step in range(count):
            embedded = module._input_embed(tokens[-1]) * module._input_embed_scale
            own = module.pre_projection(mx.concatenate([embedded, hidden], axis=-1))
            for layer in module.model.layers:
                own = layer(own, **inputs[layer.layer_type])[0]
            own = module.model.norm(own)
            hidden = module.post_projection(own)
            tokens.append(pick(module._lm_head_fn(own), step))
        return mx.concatenate(tokens[1:], axis=1)
