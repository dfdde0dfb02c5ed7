"""Multi-token prediction (MTP) heads, which go on from a token and the state before it."""

from typing import Any

import mlx.core as mx
from mlx_vlm.speculative.drafters.qwen3_5_mtp.qwen3_5_mtp import Qwen3_5MTPDraftModel

from servicer.engine.model_runner import caches
from servicer.engine.model_runner.caches import Cache, LeafProxy
from servicer.engine.model_runner.drafters.model import (
    CachesAt,
    Pick,
    keep_final_hidden,
    recent_tokens,
)
from servicer.engine.model_runner.vlm import adapter, repairs


class MtpHead:
    """A Drafter whose cache is the target's last hidden states, and then the head's own KV cache.

    At each position the head has that token and the hidden state before it. The first token has
    none before it and is paired with its own, which is one entry more than in training.
    """

    max_tokens = 8

    def __init__(self, head: Any, target: Any) -> None:
        self._head, self._target = head, target
        self._repair = repairs.repair_head(head)

    def make_cache(self, *, rewindable: bool) -> Cache:
        own = self._repair.for_storage(self._head.make_cache())
        converts = getattr(self._target, "converts_leaves", True)
        own = adapter.for_engine(own, converts_leaves=converts)
        return [recent_tokens(2, rewindable=rewindable), *own]

    def observe(self, tokens: mx.array, hidden: dict[int, mx.array], cache: Cache) -> None:
        position = cache[0].offset
        keep_final_hidden(cache[0], hidden)
        # The output stays lazy, so only the head's keys and values are computed.
        self._run(tokens, caches.previous_keys(cache[0], tokens.shape[1]), position, cache[1:])

    def propose(self, last: mx.array, count: int, caches_at: CachesAt, pick: Pick) -> mx.array:
        tokens, hidden = [last[:, None]], None
        for step in range(count):
            states, *cache = caches_at(step, 1)[1]
            hidden = caches.previous_keys(states, 1) if hidden is None else hidden
            output, hidden = self._run(tokens[-1], hidden, states.offset, cache)
            tokens.append(pick(self._head._lm_head_fn(output), step))
        return mx.concatenate(tokens[1:], axis=1)

    def _run(
        self, tokens: mx.array, hidden: mx.array, position: Any, cache: Cache
    ) -> tuple[mx.array, mx.array]:
        """Return the input of the output layer, and the hidden state for the head's next step."""
        head = self._head
        if type(head) is Qwen3_5MTPDraftModel:
            # It only cuts its mask to the offset, and would stall to read one that is an array.
            cache = [LeafProxy(leaf, offset=1 << 30) for leaf in cache]
        head._cache = self._repair.for_pass(adapter.for_model(cache))
        head._next_position = position
        try:
            output = head._forward_tokens(tokens, hidden, tokens.dtype)
        finally:
            head._cache, head._next_position = [], 0
        return output if isinstance(output, tuple) else (output, output)
