"""The draft model of speculative decoding: a small model that proposes a row's next tokens.

It sees only the row's recent tokens, so it never prefills a long prompt, and its KV cache has a
fixed size. Prompt lookup covers text that is copied from further back.
"""

import copy
import itertools
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from servicer.engine.model_runner import caches, sampling
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.forward_context import ForwardContext, LanguageModel
from servicer.engine.model_runner.kv_cost import measure_cost
from servicer.engine.model_runner.row import Row
from servicer.engine.scheduler.capabilities import GROWTH_TOKENS

# The draft model starts from this many tokens, and starts again when its cache holds twice as many.
RECENT_TOKENS = 256
MAX_TOKENS = 2 * RECENT_TOKENS


@dataclass(slots=True)
class _DraftCache:
    cache: Cache
    # How many tokens the cache holds, and how long the row's output was then.
    length: int = 0
    output_length: int = 0


class DraftModel:
    """A draft model, with its KV cache for each sequence."""

    def __init__(self, model: LanguageModel, target_vocab_size: int) -> None:
        self._model, self._target_vocab_size = model, target_vocab_size
        self._vocab_size = self._forward(mx.array([[0]]), model.make_cache()).shape[-1]
        self.row_bytes = measure_cost(model).row_bytes(MAX_TOKENS + GROWTH_TOKENS)
        self._drafts: dict[int, _DraftCache] = {}

    @property
    def nbytes(self) -> int:
        return sum(caches.size_bytes(draft.cache) for draft in self._drafts.values())

    def release(self, sequences: list[int]) -> None:
        for sequence in sequences:
            self._drafts.pop(sequence, None)

    def propose(self, row: Row, count: int) -> tuple[int, ...]:
        """Return up to `count` draft tokens, ending before any stop token.

        They are sampled with the row's own random keys, so the two models agree wherever their
        logits nearly do.
        """
        cache, logits = self._catch_up(row)
        # Draft tokens go into a copy, since not every cache can be rewound.
        scratch = copy.deepcopy(cache)
        tokens: list[mx.array] = []
        for place in range(count):
            if tokens:
                logits = self._forward(tokens[-1][None], scratch)[:, -1]
            spare = [(0, 0), (0, max(0, self._target_vocab_size - self._vocab_size))]
            fitted = mx.pad(logits.astype(mx.float32), spare, constant_values=-mx.inf)
            draw = row.draft_draw(place)
            token = sampling.sample(fitted[:, : self._target_vocab_size], [draw]).tokens
            tokens.append(mx.minimum(token, self._vocab_size - 1))
        mx.eval(draft := mx.concatenate(tokens), caches.states(cache))
        proposed: Any = draft.tolist()
        return tuple(itertools.takewhile(lambda t: t not in row.request.stop_token_ids, proposed))

    def _forward(self, tokens: mx.array, cache: Cache) -> mx.array:
        return self._model.forward(ForwardContext(tokens, cache))

    def _catch_up(self, row: Row) -> tuple[Cache, mx.array]:
        """Run the row's new tokens, and return the draft model's cache and last logits."""
        draft = self._drafts.get(row.sequence)
        new_tokens = row.output[draft.output_length :] if draft else []
        if draft is None or draft.length + len(new_tokens) > MAX_TOKENS:
            draft = self._drafts[row.sequence] = _DraftCache(self._model.make_cache())
            # The first token is kept, because models attend heavily to it, and it may be a special
            # one.
            prompt = row.request.prompt
            recent = [*prompt[1:][-RECENT_TOKENS:], *row.output][-RECENT_TOKENS:]
            new_tokens = [prompt[0], *recent]
        draft.length += len(new_tokens)
        draft.output_length = len(row.output)
        # MLX checks no index, and the target model's vocabulary may be padded to a larger size.
        inputs = mx.minimum(mx.array([new_tokens]), self._vocab_size - 1)
        if len(new_tokens) > RECENT_TOKENS // 16:
            # A pass of their own, whose logits are never computed.
            self._forward(inputs[:, :-1], draft.cache)
            inputs = inputs[:, -1:]
        logits = self._forward(inputs, draft.cache)[:, -1]
        caches.trim_windows(draft.cache)
        return draft.cache, logits
