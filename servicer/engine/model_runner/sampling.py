"""One sampler for the whole batch, with the meanings that OpenAI and vLLM give to the parameters.

Each row's parameters are entries of arrays, so the kernels do not multiply with the rows. A stage
that no row needs is left out, and changes nothing for a row that does not need it.
"""

import hashlib
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from servicer.engine.model_runner.penalties import Adjustments
from servicer.protocol.backend import LogprobEntry
from servicer.protocol.sampling import SamplingParams

# Dividing by a lower temperature overflows, and the result would be the likeliest token anyway.
GREEDY_BELOW = 1e-5
# Metal sorts a whole row even for its few largest values. Those are in the blocks with the largest
# maxima, so only these blocks are sorted.
BLOCK = 128


@dataclass(slots=True)
class Draw:
    """How to sample one token."""

    params: SamplingParams
    # In the output. The random numbers depend only on this and the seed, so all workers agree.
    position: int
    # How many top logprobs to report beside the token's own. None reports nothing.
    logprobs: int | None = None
    adjustments: Adjustments | None = None
    # A bit for each token that a grammar allows, lowest bit first.
    allowed: NDArray[np.uint8] | None = None
    # Why no token can be sampled.
    error: Exception | None = None


class Sample(NamedTuple):
    """A sampled token, which means nothing if there is an error."""

    token: int
    logprobs: tuple[LogprobEntry, ...] = ()
    error: Exception | None = None


class Samples:
    """The lazy tokens of some draws, and their logprobs."""

    def __init__(self, tokens: mx.array, logits: mx.array, draws: Sequence[Draw]) -> None:
        self.tokens, self._draws = tokens, draws
        self._reporting = [n for n, draw in enumerate(draws) if draw.logprobs is not None]
        # They must be queued with the tokens, or reading them would wait behind the next step.
        self.logprob_arrays: list[mx.array] = []
        if self._reporting:
            if len(self._reporting) < len(draws):
                rows = mx.array(self._reporting)
                logits, tokens = logits[rows], tokens[rows]
            count = max(draws[n].logprobs or 0 for n in self._reporting)
            self.logprob_arrays = _logprob_arrays(logits, tokens, count)

    def read(self) -> list[Sample]:
        mx.eval(self.tokens, self.logprob_arrays)
        tokens: Any = self.tokens.tolist()
        logprobs: list[tuple[LogprobEntry, ...]] = [()] * len(tokens)
        if self._reporting:
            counts = [self._draws[n].logprobs or 0 for n in self._reporting]
            entries = _entries([tokens[n] for n in self._reporting], counts, *self.logprob_arrays)
            for n, entry in zip(self._reporting, entries, strict=True):
                logprobs[n] = (entry,)
        return list(map(Sample, tokens, logprobs, [draw.error for draw in self._draws]))


def sample(logits: mx.array, draws: Sequence[Draw]) -> Samples:
    """Sample a token from each row of logits, lazily."""
    scores = process(logits, draws)
    if all(draw.params.temperature < GREEDY_BELOW for draw in draws):
        return Samples(mx.argmax(scores, axis=-1), logits, draws)
    digests = (
        hashlib.blake2b(struct.pack("<QQ", draw.params.seed, draw.position), digest_size=8).digest()
        for draw in draws
    )
    keys = np.frombuffer(b"".join(digests), ">u4").astype(np.uint32).reshape(-1, 2)
    is_random = mx.array([[draw.params.temperature >= GREEDY_BELOW] for draw in draws])
    scaled, floors = truncate(scores, [draw.params for draw in draws])
    return Samples(_gumbel_max(scaled, floors, mx.array(keys), is_random), logits, draws)


@mx.compile
def _gumbel_max(
    scaled: mx.array, floors: mx.array, keys: mx.array, is_random: mx.array
) -> mx.array:
    """With this rule, rounding matters only between near ties. Inverting the cumulative
    distribution, as `mx.random.categorical` may, lets rounding shift the draw to another id."""
    noise = mx.vmap(lambda key: mx.random.gumbel(scaled.shape[1:], key=key))(keys)
    kept = mx.where(scaled >= floors, scaled, -mx.inf)
    return mx.argmax(mx.where(is_random, kept + noise, scaled), axis=-1)


def process(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    """Apply the draws' adjustments and grammars."""
    rows, vocab_size = logits.shape
    if adjusted := [(n, d.adjustments) for n, d in enumerate(draws) if d.adjustments is not None]:
        numbers, tokens, terms = zip(*((n, *own) for n, own in adjusted), strict=True)
        starts = np.repeat(np.array(numbers, np.int32) * vocab_size, list(map(len, tokens)))
        places = mx.array(starts + np.concatenate(tokens))
        bias, penalty, subtracted = map(mx.array, np.concatenate(terms, axis=1))
        flat = logits.astype(mx.float32).flatten()
        biased = flat[places] + bias
        flat[places] = mx.where(biased > 0, biased / penalty, biased * penalty) - subtracted
        logits = flat.reshape(rows, vocab_size)
    if any(draw.allowed is not None for draw in draws):
        # The tokenizer may have more tokens than the model, or fewer.
        bits = np.full((rows, -(-vocab_size // 8), 1), 0xFF, np.uint8)
        for row, draw in zip(bits[..., 0], draws, strict=True):
            if draw.allowed is not None:
                row[: len(draw.allowed)], row[len(draw.allowed) :] = draw.allowed[: len(row)], 0
        allowed = mx.array(bits) & mx.array([1 << bit for bit in range(8)], mx.uint8)
        logits = mx.where(allowed.reshape(rows, -1)[:, :vocab_size], logits, -mx.inf)
    return logits


def truncate(logits: mx.array, params: Sequence[SamplingParams]) -> tuple[mx.array, mx.array]:
    """Return the logits over the temperatures, and the least that min_p, top_k and top_p keep."""
    vocab_size = logits.shape[-1]
    params = [p if p.temperature >= GREEDY_BELOW else SamplingParams() for p in params]
    scaled = logits.astype(mx.float32) / mx.array([[float(p.temperature)] for p in params])
    floors = mx.array([[math.log(p.min_p) if p.min_p else -math.inf] for p in params])
    if any(p.min_p for p in params):
        floors = floors + scaled.max(axis=-1, keepdims=True)
    # Each row's number of candidates, or 0 if it needs no ranking.
    counts = [
        p.top_k if 0 < p.top_k < vocab_size else vocab_size if p.top_p < 1 else 0 for p in params
    ]
    if not any(counts):
        return scaled, floors
    ranked = -mx.sort(-_candidates(scaled, max(counts))[0])[:, : max(counts)]
    is_kept = (mx.arange(max(counts)) < mx.array(counts)[:, None]) & (ranked >= floors)
    if any(p.top_p < 1 for p in params):
        shares = mx.softmax(mx.where(is_kept, ranked, -mx.inf), axis=-1)
        # The likeliest token is always kept, and a top_p of 1 is immune to rounding.
        top_p = mx.array([[max(p.top_p, 1e-30) if p.top_p < 1 else 2.0] for p in params])
        is_kept = is_kept & (mx.cumsum(shares, axis=-1, inclusive=False) < top_p)
    lowest = mx.where(is_kept, ranked, mx.inf).min(axis=-1, keepdims=True)
    return scaled, mx.where(mx.array([[count > 0] for count in counts]), lowest, floors)


def _candidates(scores: mx.array, count: int) -> tuple[mx.array, mx.array | None]:
    """Return scores among which are each row's `count` largest, and their blocks unless all are."""
    rows, vocab_size = scores.shape
    if 4 * count * BLOCK > vocab_size:
        return scores, None
    if vocab_size % BLOCK:
        scores = mx.pad(scores, [(0, 0), (0, -vocab_size % BLOCK)], constant_values=-mx.inf)
    blocks = scores.reshape(rows, -1, BLOCK)
    best = mx.argpartition(blocks.max(axis=-1), -count)[:, -count:]
    return mx.take_along_axis(blocks, best[..., None], axis=1).reshape(rows, -1), best


def _logprob_arrays(logits: mx.array, tokens: mx.array, count: int) -> list[mx.array]:
    """What `_entries` needs for each row's token and its `count` top logprobs, lazily."""
    logits, count = logits.astype(mx.float32), min(count, logits.shape[-1])
    arrays = [mx.logsumexp(logits, axis=-1), mx.take_along_axis(logits, tokens[:, None], axis=-1)]
    if count:
        candidates, blocks = _candidates(logits, count)
        places = mx.argpartition(candidates, -count)[:, -count:]
        arrays += [mx.take_along_axis(candidates, places, axis=-1), places]
        arrays += [] if blocks is None else [blocks]
    return arrays


def _entries(tokens: Sequence[int], counts: Sequence[int], *lazy: mx.array) -> list[LogprobEntry]:
    totals, chosen, *top = map(np.array, lazy)
    own = (chosen[:, 0] - totals).tolist()
    if not top:
        return list(map(LogprobEntry, tokens, own))
    values, ids = top[0] - totals[:, None], top[1]
    if len(top) > 2:
        ids = np.take_along_axis(top[2], ids // BLOCK, axis=-1) * BLOCK + ids % BLOCK
    order = np.lexsort((ids, -values))
    ranked = (np.take_along_axis(array, order, axis=-1).tolist() for array in (ids, values))
    tops = (tuple(zip(i, v, strict=True))[:n] for n, i, v in zip(counts, *ranked, strict=True))
    return list(map(LogprobEntry, tokens, own, tops))


def read_logprobs(logits: mx.array, tokens: Sequence[int], count: int) -> list[LogprobEntry]:
    """For each row of `logits`, return the logprob of its token and the `count` top logprobs."""
    arrays = _logprob_arrays(logits, mx.array(list(tokens)), count)
    mx.eval(arrays)
    return _entries(tokens, [count] * len(tokens), *arrays)
