"""Decides each pass of an encoder: whose turn it is, and which inputs of like length come along."""

import itertools
import time
from dataclasses import dataclass

import numpy as np

from servicer.engine.scheduler.sequence import Sequence
from servicer.engine.scheduler.speed import PrefillPace
from servicer.protocol.backend import EngineOutput, SequenceStart, Vectors
from servicer.protocol.errors import FleetError, MigrationError
from servicer.protocol.prefix_keys import Tokens
from servicer.protocol.status import EngineLoad

LEAST_PASS_TOKENS = 64
# Padding may take this share of a full pass.
PADDING_SHARE = 0.06
# The ingress need not hold a batch back for lack of memory: one that waits takes next to none.
ANY_TOKENS = 1 << 40


@dataclass(eq=False, slots=True)
class PoolingInput:
    sequence: Sequence
    index: int
    tokens: Tokens
    # How many have the type of a pair's first text.
    first: int
    # It was in a pass that failed, and so gets one of its own.
    is_suspect: bool = False


class _Batch:
    def __init__(self, sequence: Sequence) -> None:
        inputs = sequence.request.inputs
        assert inputs
        parts = np.split(sequence.prompt, list(itertools.accumulate(inputs.lengths))[:-1])
        given = (
            PoolingInput(sequence, n, parts[n], first) for n, first in enumerate(inputs.firsts)
        )
        self.left = sorted(given, key=lambda own: -len(own.tokens))
        self.vectors: dict[int, Vectors] = {}


class PoolingScheduler:
    """Callers take turns, and so do the requests of one caller. A request's batches go in order."""

    def __init__(self, *, tokens_per_s: float, pass_s: float, node: str) -> None:
        self.most_tokens = LEAST_PASS_TOKENS
        self._pace, self._pass_s, self._node = PrefillPace(tokens_per_s), pass_s, node
        self._batches: dict[Sequence, _Batch] = {}
        self._turn = 0
        # When each caller, and each request, last had a pass or else came.
        self._turns: dict[tuple[str, str], float] = {}

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._batches)

    @property
    def has_work(self) -> bool:
        return bool(self._batches)

    def add(self, sequence: Sequence) -> None:
        self._batches[sequence] = _Batch(sequence)
        for party in _parties(sequence):
            self._turns.setdefault(party, self._turn - 0.5)

    def schedule(self) -> list[PoolingInput]:
        """The longest comes first."""
        for sequence in self.sequences:
            if sequence.leaving and not sequence.over:
                self._end(sequence, MigrationError("The worker has let go of the inputs."))
            elif sequence.over:
                del self._batches[sequence]
        self._turns = {p: self._turns[p] for s in self._batches for p in _parties(s)}
        order = sorted(self._batches, key=lambda s: [self._turns[party] for party in _parties(s)])
        if not order:
            return []
        self._turn += 1
        self._turns |= dict.fromkeys(_parties(order[0]), self._turn)
        inputs = self._fill(order)
        for sequence in {own.sequence for own in inputs if not own.sequence.admitted}:
            sequence.admitted = True
            admission = SequenceStart(self._node, 0, time.monotonic() - sequence.arrived)
            sequence.send(EngineOutput(admission=admission))
        return inputs

    def update(self, inputs: list[PoolingInput], vectors: Vectors, seconds: float) -> None:
        padded = len(inputs) * len(inputs[0].tokens)
        self._pace.record(padded, 0, seconds, planned_tokens=self._budget)
        for own, vector in zip(inputs, vectors, strict=True):
            self._batches[own.sequence].vectors[own.index] = vector
        for sequence in {own.sequence for own in inputs}:
            batch = self._batches[sequence]
            batch.left = [own for own in batch.left if own.index not in batch.vectors]
            if not batch.left:
                done = np.stack([batch.vectors[index] for index in sorted(batch.vectors)])
                self._end(sequence, EngineOutput(vectors=done, finish="stop"))

    def fail(self, inputs: list[PoolingInput], error: FleetError) -> None:
        for own in inputs:
            own.is_suspect = True
        if not inputs[1:]:
            self._end(inputs[0].sequence, error)

    def flush_cache(self) -> int:
        return 0

    def load(self) -> EngineLoad:
        batches = {s: batch for s, batch in self._batches.items() if not s.over}
        running = sum(sequence.admitted for sequence in batches)
        return EngineLoad(
            running=running,
            waiting=len(batches) - running,
            pending_prefill_tokens=sum(len(own.tokens) for b in batches.values() for own in b.left),
            prefill_tokens_per_s=self._pace.tokens_per_s,
            max_sequence_tokens=ANY_TOKENS,
            kv_capacity_tokens=ANY_TOKENS,
        )

    @property
    def _budget(self) -> int:
        in_time = int(self._pace.tokens_per_s * self._pass_s)
        return max(LEAST_PASS_TOKENS, min(self.most_tokens, in_time))

    def _fill(self, order: list[Sequence]) -> list[PoolingInput]:
        lead = self._batches[order[0]].left[0]
        if lead.is_suspect:
            return [lead]
        budget, inputs, longest, tokens = self._budget, list[PoolingInput](), 0, 0
        trusted = (own for s in order for own in self._batches[s].left if not own.is_suspect)
        for own in sorted(trusted, key=lambda own: abs(len(own.tokens) - len(lead.tokens))):
            longest, tokens = max(longest, len(own.tokens)), tokens + len(own.tokens)
            padded = longest * (len(inputs) + 1)
            if inputs and (padded > budget or padded - tokens > PADDING_SHARE * budget):
                break
            inputs.append(own)
        return sorted(inputs, key=lambda own: -len(own.tokens))

    def _end(self, sequence: Sequence, last: EngineOutput | FleetError) -> None:
        sequence.over = True
        del self._batches[sequence]
        sequence.send(last)


def _parties(sequence: Sequence) -> list[tuple[str, str]]:
    request = sequence.request
    return [(request.tenant, ""), (request.tenant, request.request_id)]
