"""Per-sequence sampling inside a shared batch."""

from collections import deque
from typing import Any

import mlx.core as mx

from servicer.engine.model_runner import device, sampling
from servicer.engine.model_runner.grammar import GrammarCursor
from servicer.engine.scheduler.output import JoinBatch, SampledToken
from servicer.protocol.images import position_shift


class Row:
    """One decoding sequence: its penalties, its grammar, and its tokens in flight."""

    def __init__(self, join: JoinBatch, grammar: Any) -> None:
        request = self.request = join.request
        self.sequence = join.sequence
        # The next step's input token, which may still be lazy.
        self.last = mx.array((join.output or request.prompt)[-1:], mx.uint32)
        # The output tokens that have been collected.
        self.output = list(join.output)
        # Known after the first forward pass.
        self.vocab_size = 0
        self.position_shift = position_shift(request.images, len(request.prompt))
        self._first_position = self._position = len(join.output)
        self._penalties = None
        if sampling.Penalties.needed(request.sampling):
            self._penalties = sampling.Penalties(request.sampling, request.prompt, join.output)
        self._grammar = None if grammar is None else GrammarCursor(grammar, join.output)
        # Each token in flight, with its raw logits or the error from sampling it.
        self._uncollected: deque[tuple[mx.array, mx.array | Exception]] = deque()

    def sample(self, logits: mx.array) -> mx.array:
        """Sample the next token, lazily, from logits of shape (1, vocabulary)."""
        raw: mx.array | Exception = logits
        self.vocab_size = logits.shape[-1]
        try:
            self.last = sampling.sample(
                self._process(logits), self.request.sampling, self._position
            )
        except Exception as error:
            if device.is_fatal(error):
                raise
            # Raising here would fail the step of every other row.
            raw = error
        self._position += 1
        self._uncollected.append((self.last, raw))
        return self.last

    def collect(self, *, eager: bool) -> list[SampledToken]:
        """Return the sampled tokens.

        Without `eager` the newest stays in flight, so that the GPU computes it while the next step
        is prepared.
        """
        count = len(self._uncollected) if eager else len(self._uncollected) - 1
        return [self._read(*self._uncollected.popleft()) for _ in range(count)]

    def _read(self, sampled: mx.array, raw: mx.array | Exception) -> SampledToken:
        token = _value(sampled)
        self.output.append(token)
        if isinstance(raw, Exception):
            return SampledToken(self.sequence, token, error=raw)
        if (count := self.request.logprobs) is None:
            return SampledToken(self.sequence, token)
        return SampledToken(
            self.sequence, token, tuple(sampling.read_logprobs(raw, [token], count))
        )

    def _process(self, logits: mx.array) -> mx.array:
        """Apply the penalties, `min_tokens` and the grammar to the logits."""
        # The penalties and the grammar were built with the first step's input already in them.
        is_new = self._position > self._first_position
        if self._penalties:
            if is_new:
                self._penalties.advance(self.last)
            logits = self._penalties.apply(logits)
        if self._position < self.request.min_tokens and (stops := self.request.stop_token_ids):
            logits = logits.at[:, mx.array(sorted(stops))].add(-mx.inf)
        if self._grammar:
            if is_new:
                self._grammar.advance(_value(self.last))
            logits = mx.where(mx.array(self._grammar.allowed(logits.shape[-1])), logits, -mx.inf)
        return logits


def _value(token: mx.array) -> int:
    # Indexing would be a new operation, which waits behind the step that is in flight.
    return int(token.item())  # type: ignore[arg-type]
