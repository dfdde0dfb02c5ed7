"""The scheduler of pooling models, which embed or rerank: fair turns, and batching by length."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from servicer.engine.scheduler.speed import PrefillPace
from servicer.protocol.backend import EngineOutput, PoolingRequest, SequenceStart, Vectors
from servicer.protocol.errors import FleetError, MigrationError
from servicer.protocol.fairness import SHORT_STEP_SHARE, FairShare, PriorityTurns
from servicer.protocol.prefix_keys import Tokens
from servicer.protocol.status import EngineLoad

MIN_PASS_TOKENS = 64
# Padding may take this share of a full pass.
PADDING_SHARE = 0.06
# The capacity that is reported to the router. A waiting request takes almost no memory, so the
# router need not hold one back.
UNLIMITED_TOKENS = 1 << 40


@dataclass(eq=False, slots=True)
class PoolingInput:
    """One text to embed, or one pair to rerank."""

    sequence: "PoolingSequence"
    index: int
    tokens: Tokens
    # How many tokens have the token type of a pair's first text.
    first_text_tokens: int
    # Whether the input was in a forward pass that failed. It is then retried alone.
    is_suspect: bool = False


class PoolingSequence:
    """The scheduler's record of one PoolingRequest. Its flags are those of a Sequence."""

    def __init__(
        self, request: PoolingRequest, send: Callable[[EngineOutput | FleetError], None]
    ) -> None:
        self.request, self.send, self.arrived = request, send, time.monotonic()
        self.is_finished = self.must_migrate = self.admitted = False
        ends = list(itertools.accumulate(request.inputs.lengths))
        parts = np.split(np.array(request.prompt, np.int32), ends[:-1])
        firsts = enumerate(request.inputs.firsts)
        inputs = (PoolingInput(self, n, parts[n], first) for n, first in firsts)
        # The inputs that are still to run, longest first, and the results so far by index.
        self.pending = sorted(inputs, key=lambda item: -len(item.tokens))
        self.vectors: dict[int, Vectors] = {}


@dataclass(frozen=True, slots=True)
class _Turn:
    """A sequence's place in the queue. `arrived` is the turn of its request's last pass."""

    sequence: PoolingSequence
    request: PoolingRequest
    arrived: float


class PoolingScheduler:
    """Chooses the inputs of each forward pass of a pooling model.

    The tenant that was served the least goes first. Its requests take turns, and the sequences of
    one request run in order. Inputs of similar length and the same priority fill the pass.
    """

    def __init__(
        self,
        *,
        tokens_per_s: float,
        pass_s: float,
        node: str,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.turns = PriorityTurns(clock)
        self._share = FairShare(clock)
        self.max_pass_tokens = MIN_PASS_TOKENS
        self._pace = PrefillPace(tokens_per_s)
        self._pass_s = pass_s
        self._node = node
        self.sequences: list[PoolingSequence] = []
        self._turn = 0
        # By request id: the turn of its last pass, or else of its arrival.
        self._last_turns: dict[str, float] = {}
        # How many tokens the current pass may have, padding included.
        self._budget = MIN_PASS_TOKENS

    @property
    def has_work(self) -> bool:
        return bool(self.sequences)

    def add(self, sequence: PoolingSequence) -> None:
        self.sequences.append(sequence)
        self._last_turns.setdefault(sequence.request.request_id, self._turn - 0.5)

    def schedule(self) -> list[PoolingInput]:
        """Return the inputs of the next forward pass, longest first."""
        for sequence in list(self.sequences):
            if sequence.must_migrate and not sequence.is_finished:
                self._end(sequence, MigrationError("The worker has let go of the inputs."))
            elif sequence.is_finished:
                self.sequences.remove(sequence)
        queue = [
            _Turn(s, s.request, self._last_turns[s.request.request_id]) for s in self.sequences
        ]
        self._last_turns = {turn.request.request_id: turn.arrived for turn in queue}
        if not (priorities := self.turns.next({turn.request.priority for turn in queue})):
            return []
        order = [turn.sequence for turn in self._share.order(priorities[0], queue)]
        self._turn += 1
        self._last_turns[order[0].request.request_id] = self._turn
        seconds = self._pass_s * (
            SHORT_STEP_SHARE if self.turns.must_be_short(priorities[0]) else 1
        )
        in_time = int(self._pace.tokens_per_s * seconds)
        self._budget = max(MIN_PASS_TOKENS, min(self.max_pass_tokens, in_time))
        inputs = self._fill(order)
        for sequence in {item.sequence for item in inputs if not item.sequence.admitted}:
            sequence.admitted = True
            admission = SequenceStart(self._node, 0, time.monotonic() - sequence.arrived)
            sequence.send(EngineOutput(admission=admission))
        return inputs

    def update(self, inputs: list[PoolingInput], vectors: Vectors, seconds: float) -> None:
        """Record a pass's results, and finish each sequence that has all its vectors."""
        padded = len(inputs) * len(inputs[0].tokens)
        self._pace.record(padded, 0, seconds, planned_tokens=self._budget)
        for item, vector in zip(inputs, vectors, strict=True):
            item.sequence.vectors[item.index] = vector
            self._share.charge(item.sequence.request, prompt_tokens=len(item.tokens))
        for sequence in {item.sequence for item in inputs}:
            sequence.pending = [
                item for item in sequence.pending if item.index not in sequence.vectors
            ]
            if not sequence.pending:
                done = np.stack([sequence.vectors[index] for index in sorted(sequence.vectors)])
                self._end(sequence, EngineOutput(vectors=done, finish="stop"))

    def fail(self, inputs: list[PoolingInput], error: FleetError) -> None:
        """Retry the inputs of a failed pass one by one.

        An input that fails alone ends its sequence.
        """
        for item in inputs:
            item.is_suspect = True
        if len(inputs) == 1:
            self._end(inputs[0].sequence, error)

    def flush_cache(self) -> int:
        return 0

    def load(self) -> EngineLoad:
        unfinished = [s for s in self.sequences if not s.is_finished]
        background = [s for s in unfinished if s.request.priority == "background"]
        running = sum(sequence.admitted for sequence in unfinished)
        return EngineLoad(
            running=running,
            waiting=len(unfinished) - running,
            pending_prefill_tokens=sum(len(item.tokens) for s in unfinished for item in s.pending),
            background_prefill_tokens=sum(
                len(item.tokens) for s in background for item in s.pending
            ),
            prefill_tokens_per_s=self._pace.tokens_per_s,
            max_sequence_tokens=UNLIMITED_TOKENS,
            kv_capacity_tokens=UNLIMITED_TOKENS,
        )

    def _fill(self, order: list[PoolingSequence]) -> list[PoolingInput]:
        """Take the first sequence's longest input, and add the inputs nearest to it in length."""
        anchor = order[0].pending[0]
        if anchor.is_suspect:
            return [anchor]
        budget = self._budget
        inputs: list[PoolingInput] = []
        longest = tokens = 0
        trusted = (item for s in order for item in s.pending if not item.is_suspect)
        for item in sorted(trusted, key=lambda item: abs(len(item.tokens) - len(anchor.tokens))):
            longest = max(longest, len(item.tokens))
            tokens += len(item.tokens)
            padded = longest * (len(inputs) + 1)
            if inputs and (padded > budget or padded - tokens > PADDING_SHARE * budget):
                break
            inputs.append(item)
        return sorted(inputs, key=lambda item: -len(item.tokens))

    def _end(self, sequence: PoolingSequence, last: EngineOutput | FleetError) -> None:
        sequence.is_finished = True
        self.sequences.remove(sequence)
        sequence.send(last)
