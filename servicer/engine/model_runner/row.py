"""One sequence's way from logits to a token, inside a shared batch."""

from collections import deque
from typing import Any

import mlx.core as mx

from servicer.engine.model_runner import device, sampling
from servicer.engine.model_runner.grammar import GrammarCursor
from servicer.engine.scheduler.output import Decoded, Join
from servicer.protocol.images import position_shift


class Row:
    def __init__(self, join: Join, grammar: Any) -> None:
        request = self.request = join.request
        self.sequence = join.sequence
        # The next step's input, the output that has been read, and the number of logits.
        self.last = mx.array((join.output or request.prompt)[-1:], mx.uint32)
        self.output, self.width = list(join.output), 0
        self.shift = position_shift(request.images, len(request.prompt))
        self._first_position = self._position = len(join.output)
        self._penalties = None
        if sampling.Penalties.needed(request.sampling):
            self._penalties = sampling.Penalties(request.sampling, request.prompt, join.output)
        self._grammar = None if grammar is None else GrammarCursor(grammar, join.output)
        # Each token, with its logits before processing or what went wrong with them.
        self._uncollected: deque[tuple[mx.array, mx.array | Exception]] = deque()

    def pick(self, logits: mx.array) -> mx.array:
        """The next token, lazily, from logits of shape (1, vocabulary)."""
        raw: mx.array | Exception = logits
        self.width = logits.shape[-1]
        try:
            self.last = sampling.sample(
                self._process(logits), self.request.sampling, self._position
            )
        except Exception as error:
            if device.is_fatal(error):
                raise
            # Raising here would cost every other row its step.
            raw = error
        self._position += 1
        self._uncollected.append((self.last, raw))
        return self.last

    def collect(self, *, eager: bool) -> list[Decoded]:
        """Without `eager`, the newest token is left to compute behind the next step's set-up."""
        count = len(self._uncollected) - (not eager)
        return [self._read(*self._uncollected.popleft()) for _ in range(count)]

    def _read(self, sampled: mx.array, raw: mx.array | Exception) -> Decoded:
        self.output.append(token := _value(sampled))
        if isinstance(raw, Exception):
            return Decoded(self.sequence, token, error=raw)
        if (count := self.request.logprobs) is None:
            return Decoded(self.sequence, token)
        return Decoded(self.sequence, token, tuple(sampling.read_logprobs(raw, [token], count)))

    def _process(self, logits: mx.array) -> mx.array:
        # The first step's input was known when this row was made.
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
