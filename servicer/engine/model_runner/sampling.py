"""Sampling, with the meanings that OpenAI and vLLM give to the parameters."""

import hashlib
import struct
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from servicer.protocol.backend import LogprobEntry
from servicer.protocol.sampling import SamplingParams

# Dividing by a lower temperature overflows, and the result would be the likeliest token anyway.
GREEDY_BELOW = 1e-5


def sample(logits: mx.array, sampling: SamplingParams, position: int) -> mx.array:
    """Sample a token. The random key depends only on seed and position, so all workers agree."""
    if sampling.temperature < GREEDY_BELOW:
        return mx.argmax(logits, axis=-1)
    digest = hashlib.blake2b(struct.pack("<QQ", sampling.seed, position), digest_size=8).digest()
    key = mx.random.key(int.from_bytes(digest))
    # With the Gumbel-max rule, rounding matters only between near ties. Inverting the cumulative
    # distribution, as `mx.random.categorical` may, lets rounding shift the draw to a neighbouring
    # id.
    noise = mx.random.gumbel(logits.shape, key=key)
    return mx.argmax(truncate(logits, sampling) + noise, axis=-1)


def truncate(logits: mx.array, sampling: SamplingParams) -> mx.array:
    """Apply temperature, then min_p, top_k and top_p, to logits of shape (1, vocabulary)."""
    scaled = logits / sampling.temperature
    if sampling.min_p > 0:
        scaled = _keep_from(scaled, scaled.max() + float(np.log(sampling.min_p)))
    candidates = scaled
    if 0 < sampling.top_k < scaled.shape[-1]:
        candidates = mx.topk(scaled, sampling.top_k)
        scaled = _keep_from(scaled, candidates.min())
    if sampling.top_p < 1:
        ranked = -mx.sort(-candidates)
        mass_before = mx.cumsum(mx.softmax(ranked, axis=-1), axis=-1, inclusive=False)
        kept = mx.where(mass_before < sampling.top_p, ranked, ranked[:, :1])
        scaled = _keep_from(scaled, kept.min())
    return scaled


def _keep_from(logits: mx.array, floor: mx.array) -> mx.array:
    return mx.where(logits >= floor, logits, -mx.inf)


class Penalties:
    """One row's logit processors.

    In order: logit_bias, the repetition penalty on prompt and output, and the frequency and
    presence penalties on the output alone.
    """

    def __init__(
        self, sampling: SamplingParams, prompt: Sequence[int], output: Sequence[int]
    ) -> None:
        self._sampling = sampling
        additive = sampling.frequency_penalty or sampling.presence_penalty
        self._reads_counts = bool(additive) or sampling.repetition_penalty != 1
        self._history = (prompt, tuple(output))
        self._tables: tuple[mx.array, mx.array, mx.array] | None = None

    @staticmethod
    def needed(sampling: SamplingParams) -> bool:
        additive = sampling.frequency_penalty or sampling.presence_penalty or sampling.logit_bias
        return bool(additive) or sampling.repetition_penalty != 1

    def advance(self, token: mx.array) -> None:
        """Count one more output token."""
        assert self._tables is not None
        bias, in_prompt, counts = self._tables
        # Counts that nothing reads would stay lazy, and grow by an operation with every token.
        if self._reads_counts:
            self._tables = (bias, in_prompt, counts.at[token].add(1))

    def apply(self, logits: mx.array) -> mx.array:
        sampling = self._sampling
        self._tables = self._tables or self._build_tables(logits.shape[-1])
        bias, in_prompt, counts = self._tables
        logits = logits + bias
        if (penalty := sampling.repetition_penalty) != 1:
            penalised = mx.where(logits > 0, logits / penalty, logits * penalty)
            logits = mx.where(in_prompt | (counts > 0), penalised, logits)
        if sampling.frequency_penalty or sampling.presence_penalty:
            logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
        return logits

    def _build_tables(self, vocab_size: int) -> tuple[mx.array, mx.array, mx.array]:
        bias = np.zeros(vocab_size, np.float32)
        bias[list(self._sampling.logit_bias)] = list(self._sampling.logit_bias.values())
        prompt, output = (
            np.bincount(np.array(t, int), minlength=vocab_size) for t in self._history
        )
        return mx.array(bias), mx.array(prompt) > 0, mx.array(output.astype(np.float32))


def read_logprobs(logits: mx.array, tokens: Sequence[int], count: int) -> list[LogprobEntry]:
    """For each row of `logits`, return the logprob of its token and the `count` top logprobs."""
    logits = logits.astype(mx.float32)
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    chosen = np.array(mx.take_along_axis(logprobs, mx.array(list(tokens))[:, None], axis=-1))[:, 0]
    count = min(count, logits.shape[-1])
    tops: list[tuple[tuple[int, float], ...]] = [()] * len(tokens)
    if count:
        ids = mx.argpartition(-logprobs, kth=count - 1, axis=-1)[:, :count]
        values = np.array(mx.take_along_axis(logprobs, ids, axis=-1)).tolist()
        rows = zip(np.array(ids).tolist(), values, strict=True)
        tops = [tuple(sorted(zip(*row, strict=True), key=lambda p: (-p[1], p[0]))) for row in rows]
    return list(map(LogprobEntry, tokens, chosen.tolist(), tops))
