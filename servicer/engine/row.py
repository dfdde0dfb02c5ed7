"""One sequence's way from logits to a token, inside a shared batch."""

from collections import deque
from dataclasses import dataclass

import mlx.core as mx

from servicer.backend import TokenLogprob
from servicer.engine import device, sampling
from servicer.engine.grammar import GrammarCursor
from servicer.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Decoded:
    sequence: Sequence
    token: int
    logprobs: tuple[TokenLogprob, ...] = ()
    # If set, picking the token failed, and the token means nothing.
    error: Exception | None = None


class Row:
    """`process` and `sample` run one step ahead of `collect`."""

    def __init__(self, sequence: Sequence, vocab_size: int) -> None:
        request = sequence.request
        self.sequence = sequence
        self._sampling = request.sampling
        self._position = len(sequence.output)
        self._started = False
        self._penalties = None
        if sampling.Penalties.needed(request.sampling):
            self._penalties = sampling.Penalties(request.sampling, request.prompt, sequence.output)
        self._grammar = None
        if sequence.grammar is not None:
            self._grammar = GrammarCursor(sequence.grammar, sequence.output, vocab_size)
        self._uncollected: deque[mx.array | Exception] = deque()
        self.processes = bool(self._penalties or self._grammar) or request.logprobs is not None
        # Rows that share the one `greedy` function are sampled in a single call.
        self.sampler = sampling.greedy if sampling.is_greedy(request.sampling) else self._sample

    def process(self, context: mx.array, logits: mx.array) -> mx.array:
        try:
            processed = self._process(context[-1:], logits)
        except Exception as error:
            if device.is_fatal(error):
                raise
            # Raising here would cost every other row its step.
            self._uncollected.append(error)
            return logits
        self._uncollected.append(logits)
        return processed

    def collect(self, token: int) -> Decoded:
        raw = self._uncollected.popleft() if self.processes else None
        if isinstance(raw, Exception):
            return Decoded(self.sequence, token, error=raw)
        count = self.sequence.request.logprobs
        if raw is None or count is None:
            return Decoded(self.sequence, token)
        return Decoded(self.sequence, token, tuple(sampling.read_logprobs(raw, [token], count)))

    def _process(self, previous: mx.array, logits: mx.array) -> mx.array:
        # The first call's token was known when this row was made.
        is_new, self._started = self._started, True
        if self._penalties:
            if is_new:
                self._penalties.advance(previous)
            logits = self._penalties.apply(logits)
        if self._grammar:
            if is_new:
                self._grammar.advance(int(previous[0]))
            logits = mx.where(mx.array(self._grammar.allowed(logits.shape[-1])), logits, -mx.inf)
        return logits

    def _sample(self, logprobs: mx.array) -> mx.array:
        self._position += 1
        return sampling.sample(logprobs, self._sampling, self._position - 1)
