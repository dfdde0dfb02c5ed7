"""A small model that guesses a row's next tokens.

It sees only the row's recent tokens. So it never has a long prompt to read, and its cache has a
fixed size. Lookups cover what is copied from further back.
"""

import copy
import itertools
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from servicer.engine.model_runner import caches, sampling
from servicer.engine.model_runner.caches import Cache
from servicer.engine.model_runner.row import Row
from servicer.engine.model_runner.self_test import measure_cost
from servicer.engine.scheduler.capabilities import GROWTH_TOKENS

# It starts from this many tokens, and starts afresh when it has read twice as many.
RECENT_TOKENS = 256
MOST_TOKENS = 2 * RECENT_TOKENS


@dataclass(slots=True)
class _Reading:
    cache: Cache
    # How many tokens the cache holds, and how long the row's output was then.
    held: int = 0
    position: int = 0


class DraftModel:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._width = model(mx.array([[0]]), cache=make_prompt_cache(model)).shape[-1]
        self.row_bytes = measure_cost(model).row_bytes(MOST_TOKENS + GROWTH_TOKENS)
        self._readings: dict[int, _Reading] = {}

    @property
    def nbytes(self) -> int:
        return sum(caches.size_bytes(reading.cache) for reading in self._readings.values())

    def release(self, sequences: list[int]) -> None:
        for sequence in sequences:
            self._readings.pop(sequence, None)

    def guess(self, row: Row, count: int) -> tuple[int, ...]:
        """It draws with the row's own noise, so the two agree wherever their logits nearly do."""
        cache, logits = self._catch_up(row)
        # Guesses go into a copy, since not every cache can take them back.
        scratch, tokens = copy.deepcopy(cache), list[mx.array]()
        for position in range(len(row.output), len(row.output) + count):
            if tokens:
                logits = self._model(tokens[-1][None], cache=scratch)[:, -1]
            spare = [(0, 0), (0, max(0, row.width - self._width))]
            fitted = mx.pad(logits.astype(mx.float32), spare, constant_values=-mx.inf)
            tokens.append(sampling.sample(fitted[:, : row.width], row.request.sampling, position))
            tokens[-1] = mx.minimum(tokens[-1], self._width - 1)
        guessed: Any = mx.concatenate(tokens).tolist()
        caches.evaluate(cache)
        return tuple(itertools.takewhile(lambda t: t not in row.request.stop_token_ids, guessed))

    def _catch_up(self, row: Row) -> tuple[Cache, mx.array]:
        reading = self._readings.get(row.sequence)
        unread = row.output[reading.position :] if reading else []
        if reading is None or reading.held + len(unread) > MOST_TOKENS:
            reading = self._readings[row.sequence] = _Reading(make_prompt_cache(self._model))
            # Models lean on their first token, which may be a special one.
            prompt = row.request.prompt
            unread = [prompt[0], *[*prompt[1:][-RECENT_TOKENS:], *row.output][-RECENT_TOKENS:]]
        reading.held, reading.position = reading.held + len(unread), len(row.output)
        # MLX checks no index, and the large model may have more spare tokens.
        inputs = mx.minimum(mx.array([unread]), self._width - 1)
        if len(unread) > RECENT_TOKENS // 16:  # the logits of these stay lazy
            self._model(inputs[:, :-1], cache=reading.cache)
            inputs = inputs[:, -1:]
        logits = self._model(inputs, cache=reading.cache)[:, -1]
        caches.trim_windows(reading.cache)
        return reading.cache, logits
