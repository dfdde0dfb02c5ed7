"""A sequence's logit_bias, penalties and min_tokens, as a table of the few tokens that they touch.

The table is on the CPU, so a row has no state on the GPU that would have to follow it in the batch.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from servicer.engine.scheduler.capabilities import HEADROOM_TOKENS
from servicer.protocol.backend import GenerateRequest
from servicer.protocol.sampling import SamplingParams

# A table grows by this many columns, and always has room for a draft's new tokens.
SPARE_COLUMNS = 4 * HEADROOM_TOKENS


class Adjustments(NamedTuple):
    """Changes to the logits of some tokens."""

    tokens: NDArray[np.int32]
    # Three rows: what to add, the repetition penalty to apply next, and what to subtract last.
    terms: NDArray[np.float32]


class Penalties:
    """One row's logit processors.

    In order: logit_bias, the repetition penalty on prompt and output, and the frequency and
    presence penalties on the output alone. No stop token is allowed before `min_tokens`.
    """

    def __init__(self, request: GenerateRequest, output: Sequence[int]) -> None:
        sampling = self._sampling = request.sampling
        self._min_tokens, self._counts_tokens = request.min_tokens, _counts_tokens(sampling)
        stops = sorted(request.stop_token_ids) if request.min_tokens else []
        repeated = set(request.prompt) if sampling.repetition_penalty != 1 else set()
        # By token: its column in the table. The stop tokens come first.
        listed = dict.fromkeys([*stops, *sampling.logit_bias, *repeated])
        self._columns = {token: column for column, token in enumerate(listed)}
        self._stop_count = len(stops)
        padded = [*listed, *[0] * SPARE_COLUMNS]
        self._tokens = np.array(padded, np.int32)
        self._terms = np.zeros((3, len(padded)), np.float32)
        self._terms[0, : len(listed)] = [sampling.logit_bias.get(token, 0) for token in listed]
        self._terms[1] = [sampling.repetition_penalty if t in repeated else 1 for t in padded]
        self._counts: dict[int, int] = {}
        for token in output:
            self.advance(token)

    @staticmethod
    def needed(request: GenerateRequest) -> bool:
        sampling = request.sampling
        return bool(sampling.logit_bias or request.min_tokens) or _counts_tokens(sampling)

    def advance(self, token: int) -> None:
        """Count one more output token."""
        if not self._counts_tokens:
            return
        column = self._columns.setdefault(token, len(self._columns))
        if column + HEADROOM_TOKENS == len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, SPARE_COLUMNS))
            self._terms = np.pad(self._terms, [(0, 0), (0, SPARE_COLUMNS)])
        count = self._counts[token] = self._counts.get(token, 0) + 1
        self._tokens[column] = token
        self._penalise(self._terms, column, count)

    def adjustments(self, position: int) -> Adjustments:
        """The changes for the output token at that position. They hold until the next `advance`."""
        return self._in_use(self._terms, len(self._columns), position)

    def adjustments_after(self, position: int, draft: Sequence[int]) -> Iterator[Adjustments]:
        """The changes after each token of a draft at that position, which is not counted."""
        terms, new = self._terms, dict[int, int]()
        for number, token in enumerate(draft, 1):
            if self._counts_tokens:
                if (column := self._columns.get(token)) is None:
                    column = new.setdefault(token, len(self._columns) + len(new))
                    self._tokens[column] = token
                count = self._counts.get(token, 0) + draft[:number].count(token)
                self._penalise(terms := terms.copy(), column, count)
            yield self._in_use(terms, len(self._columns) + len(new), position + number)

    def _penalise(self, terms: NDArray[np.float32], column: int, count: int) -> None:
        sampling = self._sampling
        terms[1, column] = sampling.repetition_penalty
        terms[2, column] = sampling.frequency_penalty * count + sampling.presence_penalty

    def _in_use(self, terms: NDArray[np.float32], columns: int, position: int) -> Adjustments:
        if position < self._min_tokens:
            terms = terms.copy()
            terms[2, : self._stop_count] = np.inf
        return Adjustments(self._tokens[:columns], terms[:, :columns])


def _counts_tokens(sampling: SamplingParams) -> bool:
    additive = sampling.frequency_penalty or sampling.presence_penalty
    return bool(additive) or sampling.repetition_penalty != 1
