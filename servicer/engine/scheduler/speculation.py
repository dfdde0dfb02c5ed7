"""The policy of speculative decoding: how many tokens each running sequence drafts.

Prompt lookup is scored against every output token, drafted or not, so its acceptance rate costs
nothing to learn. A pass has drafts only if they raise the geometric mean of its rows' speeds, so
one row's long draft cannot slow many rows that have none. A plain pass is one without drafts.
"""

import bisect
import heapq
import itertools
import math
import operator
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from servicer.engine.scheduler.capabilities import HEADROOM_TOKENS
from servicer.engine.scheduler.ngram import LONGEST_MATCH, NgramProposer
from servicer.engine.scheduler.output import ModelRunnerOutput, ScheduledDraft, SchedulerOutput
from servicer.engine.scheduler.pass_costs import MAX_PASS_DRAFT_TOKENS, Calibration, PassCosts
from servicer.engine.scheduler.sequence import Sequence

MAX_DRAFT_TOKENS = HEADROOM_TOKENS - 1
MAX_MODEL_DRAFT_TOKENS = 8
# The least expected speed-up for which a pass has drafts, since the measurements are noisy.
MIN_GAIN = 1.1

# Acceptance rates are kept for each of these lengths of n-gram match. Class 0 is the draft model.
MATCH_CLASSES = (0, 1, 2, 3, 4, 6, 10, 16, LONGEST_MATCH)
DRAFT_MODEL_CLASS = 0
# By the length of a match, as it would be at the end of any draft.
_CLASS_OF = [
    bisect.bisect_right(MATCH_CLASSES, n) - 1 for n in range(LONGEST_MATCH + HEADROOM_TOKENS)
]
PRIOR_RATES = (0.7, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.85, 0.93)
# The weight of the prior, in observed tokens. A sequence's prior is the worker's rate, and the
# worker's is PRIOR_RATES.
PRIOR_WEIGHT = 6
# Observations decay over about this many tokens.
MEMORY_TOKENS = 100

# A draft ends before a token that is less likely to be reached and accepted.
MIN_PROBABILITY = 0.02
# After this many passes with drafts, a plain pass runs, to measure the baseline again.
PLAIN_EVERY = 32
# A cost that was measured too high, or a draft model's unlucky start, stops the drafts that would
# measure it again. So after some plain passes comes a probe: a short draft that would gain much at
# the prior costs and the draft model's prior rate. The interval doubles with each probe that
# confirms the costs.
PROBE_TOKENS, PROBE_GAIN = 3, 1.3
FIRST_PROBE_AFTER, LAST_PROBE_AFTER = 8, 512
# The costs of longer drafts, and the draft model's acceptance rate, are reset after so many passes.
FORGET_EVERY = 4000


class AcceptanceRates:
    """The recent acceptance rate of draft tokens, for each match class."""

    def __init__(self) -> None:
        self._accepted = [0.0] * len(PRIOR_RATES)
        self._proposed = [0.0] * len(PRIOR_RATES)

    def given(self, priors: Iterable[float]) -> list[float]:
        """Return the rate of each class, drawn toward these priors while little is observed."""
        counts = zip(self._accepted, self._proposed, priors, strict=True)
        return [(hits + PRIOR_WEIGHT * prior) / (n + PRIOR_WEIGHT) for hits, n, prior in counts]

    def record(self, match_class: int, is_accepted: bool) -> None:
        kept = 1 - 1 / MEMORY_TOKENS
        self._accepted[match_class] *= kept
        if is_accepted:
            self._accepted[match_class] += 1
        self._proposed[match_class] = self._proposed[match_class] * kept + 1

    def forget(self, match_class: int) -> None:
        self._accepted[match_class] = self._proposed[match_class] = 0.0


@dataclass(eq=False)
class _DraftState:
    """The drafting state of one running sequence."""

    lookup: NgramProposer
    rates: AcceptanceRates
    # While a pass is planned: the probability that each draft token is reached and accepted, and
    # the tokens themselves, unless the draft model is to propose them.
    probabilities: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


class Speculator:
    """Plans the drafts of each step, and learns acceptance rates and costs from the results."""

    def __init__(
        self, *, has_draft_model: bool = False, drafter_tokens: int = 0, pads_drafts: bool = False
    ) -> None:
        """`drafter_tokens` is the longest draft of a trained drafter, if that is the draft model.

        With `pads_drafts`, every row of a pass costs as much as the longest draft.
        """
        # While this is set, the drafts are those that it times, and mean nothing.
        self.calibration: Calibration | None = None
        self._pads_drafts = pads_drafts
        self._has_drafter = bool(drafter_tokens)
        self._model_tokens = drafter_tokens or (MAX_MODEL_DRAFT_TOKENS if has_draft_model else 0)
        self._rates = AcceptanceRates()
        self._costs, self._prior_costs = PassCosts(), PassCosts()
        self._rows: dict[int, _DraftState] = {}
        self._paused: dict[int, _DraftState] = {}
        # The times of recent plain passes of the current rows.
        self._plain_s = deque[float](maxlen=4)
        self._passes = self._since_plain = 0
        self._probe_after = self._until_probe = FIRST_PROBE_AFTER
        self._is_probing = False
        self._was_eager = True
        self._has_failed = False

    def plan(
        self, max_drafts: dict[Sequence, int], running: Collection[Sequence] = ()
    ) -> tuple[ScheduledDraft, ...]:
        """Return the best drafts, given the most tokens that each row of the step may draft.

        `running` also has the paused sequences, whose state is kept.
        """
        if self.calibration:
            if (draft := self.calibration.next_draft) is None:
                return ()
            fitting = (sequence for sequence, most in max_drafts.items() if draft.length <= most)
            return tuple(replace(draft, sequence=sequence.id) for sequence in fitting)
        if self._paused:
            self._paused = {s.id: self._paused[s.id] for s in running if s.id in self._paused}
        if self._rows.keys() != {sequence.id for sequence in max_drafts}:
            self._plain_s.clear()
            known = self._paused | self._rows
            self._rows = {
                s.id: known.get(s.id) or _DraftState(NgramProposer(s.tokens()), AcceptanceRates())
                for s in max_drafts
            }
            paused = known.keys() - self._rows.keys()
            self._paused = {s.id: known[s.id] for s in running if s.id in paused}
        if self._has_failed or any(sequence.probation for sequence in max_drafts):
            return ()
        drafts = self._best_drafts(max_drafts, is_probe=False)
        self._is_probing = not drafts and self._until_probe <= 0
        if self._is_probing:
            shorter = {sequence: min(most, PROBE_TOKENS) for sequence, most in max_drafts.items()}
            drafts = self._best_drafts(shorter, is_probe=True)
            self._until_probe = 0 if drafts else FIRST_PROBE_AFTER
        return drafts

    @property
    def needs_plain_pass(self) -> bool:
        if self.calibration:
            return len(self.calibration.eager_s) < 2
        return not self._plain_s or self._since_plain >= PLAIN_EVERY

    def record(
        self, step: SchedulerOutput, result: ModelRunnerOutput, *, has_switched: bool = False
    ) -> None:
        # A step that switches between eager and pipelined, or between priorities, waits for two
        # passes or for none, so its time is no sample.
        is_like_last = step.eager == self._was_eager and not has_switched
        is_steady = bool(result.tokens) and not step.joins and is_like_last
        if calibration := self.calibration:
            calibration.record(step, result, is_steady=is_steady)
            self._was_eager = step.eager
            if not calibration.drafts:
                self._costs.calibrate(calibration)
                self.calibration = None
            return
        for decoded in result.tokens:
            if row := self._rows.get(decoded.sequence) or self._paused.get(decoded.sequence):
                matched = row.lookup.matched
                is_accepted = row.lookup.advance(decoded.token)
                if matched:
                    self._score(row, _CLASS_OF[matched], is_accepted)
        if result.failed:
            self._has_failed |= any(draft.sequence in result.failed for draft in step.drafts)
            self._rows, self._paused = {}, {}
        elif step.drafts:
            self._record_drafts(step, result)
        elif is_steady:
            # The baseline is a pipelined pass, which is what drafts must beat.
            hidden_s = min(self._costs.overlap_s, result.decode_s / 2) if step.eager else 0
            self._plain_s.append(result.decode_s - hidden_s)
            self._since_plain = 0
        self._was_eager = step.eager
        if result.tokens:
            self._passes += 1
            self._until_probe = self._probe_after if step.drafts else self._until_probe - 1
        if self._passes >= FORGET_EVERY:
            self._passes = 0
            self._costs.forget_measurements()
            self._has_failed = False
            self._rates.forget(DRAFT_MODEL_CLASS)

    def _record_drafts(self, step: SchedulerOutput, result: ModelRunnerOutput) -> None:
        plain_s = min(self._plain_s)
        self._since_plain += 1
        drafted = [verification.drafted for verification in result.verifications.values()]
        further = len(self._rows) * max(drafted, default=0) if self._pads_drafts else sum(drafted)
        from_model = [draft.from_model for draft in step.drafts]
        drafting = result.draft_s / plain_s
        if self._has_drafter:
            drafting = self._costs.drafter(max(from_model))
        elif any(from_model):
            self._costs.record_model_token(drafting / sum(from_model))
        cost = result.decode_s / plain_s - drafting
        if further and self._is_probing:
            drafter_tokens = max(from_model) if self._has_drafter else 0
            self._record_probe(further, drafter_tokens, cost + self._costs.drafter(drafter_tokens))
        elif further:
            self._costs.record(len(self._rows), further, cost)
        for draft in step.drafts:
            verification = result.verifications[draft.sequence]
            for position in range(min(verification.accepted + 1, draft.from_model)):
                self._score(
                    self._rows[draft.sequence], DRAFT_MODEL_CLASS, position < verification.accepted
                )

    def _record_probe(self, further: int, drafter_tokens: int, cost: float) -> None:
        if self._costs.correct(len(self._rows), further, drafter_tokens, cost):
            self._probe_after = FIRST_PROBE_AFTER
        else:
            self._probe_after = min(2 * self._probe_after, LAST_PROBE_AFTER)

    def _best_drafts(
        self, max_drafts: dict[Sequence, int], *, is_probe: bool
    ) -> tuple[ScheduledDraft, ...]:
        """Return the drafts that gain the most, or none if that is too little."""
        costs, min_gain = (self._prior_costs, PROBE_GAIN) if is_probe else (self._costs, MIN_GAIN)
        rows = len(self._rows)
        if all(rows + n <= min_gain * cost * rows for n, cost in enumerate(costs.by_size(rows))):
            return ()  # as in a batch that is bound by arithmetic, not even sure drafts would pay
        worker_rates, most = self._rates.given(PRIOR_RATES), self._model_tokens
        token_cost = self._drafting_cost(costs, most, most) / most if most else math.inf
        for sequence, max_draft in max_drafts.items():
            rates = self._rows[sequence.id].rates.given(worker_rates)
            if is_probe:
                rates[DRAFT_MODEL_CLASS] = PRIOR_RATES[DRAFT_MODEL_CLASS]
            self._propose(sequence, max_draft, rates, token_cost)
        drafts = []
        for sequence_id, count in self._allocate_drafts(costs, min_gain).items():
            if tokens := self._rows[sequence_id].tokens:
                drafts.append(ScheduledDraft(sequence_id, tuple(tokens[:count])))
            else:
                drafts.append(ScheduledDraft(sequence_id, from_model=count))
        return tuple(drafts)

    def _score(self, row: _DraftState, match_class: int, is_accepted: bool) -> None:
        row.rates.record(match_class, is_accepted)
        self._rates.record(match_class, is_accepted)

    def _propose(
        self, sequence: Sequence, max_draft: int, rates: list[float], token_cost: float
    ) -> None:
        """Fill in the row's candidate draft, from prompt lookup or the draft model."""
        row = self._rows[sequence.id]
        row.tokens, row.probabilities = [], []
        tokens = row.lookup.propose(max(0, min(max_draft, MAX_DRAFT_TOKENS)))
        if not (tokens or self._model_tokens):
            return
        matched = row.lookup.matched
        lookup_rate = rates[_CLASS_OF[matched]] if matched else 0
        if rates[DRAFT_MODEL_CLASS] - token_cost > lookup_rate:
            counts = range(1, min(max_draft, self._model_tokens) + 1)
            row.probabilities = [rates[DRAFT_MODEL_CLASS] ** count for count in counts]
            return
        own_rates = map(rates.__getitem__, _CLASS_OF[matched : matched + len(tokens)])
        probabilities = list(itertools.accumulate(own_rates, operator.mul))
        ends = [tokens.index(stop) for stop in sequence.request.stop_token_ids if stop in tokens]
        ends.append(bisect.bisect_right(probabilities, -MIN_PROBABILITY, key=operator.neg))
        row.tokens, row.probabilities = tokens[: min(ends)], probabilities[: min(ends)]

    def _allocate_drafts(self, costs: PassCosts, min_gain: float) -> dict[int, int]:
        """Return how many tokens each sequence drafts."""
        rows = {id: row for id, row in self._rows.items() if row.probabilities}
        if not rows:
            return {}
        # Leaving the pipelined loop leaves a GPU idle for one step's Python time.
        switch = 0 if self._was_eager else costs.overlap_s / min(self._plain_s or [math.inf])
        best, best_counts, by_size = math.log(min_gain), {}, costs.by_size(len(self._rows))
        # The least that a pass of each size or a larger one costs.
        cheapest = list(itertools.accumulate(reversed(by_size), min))[::-1]
        most = sum(math.log1p(sum(row.probabilities)) for row in rows.values()) / len(self._rows)
        options = _equal_drafts(rows, len(self._rows)) if self._pads_drafts else _best_first(rows)
        for counts, further, from_model, longest, gain in options:
            if most - math.log(cheapest[further]) <= best:
                break  # not even every draft in full could pay for a pass of this size
            cost = by_size[further] + self._drafting_cost(costs, from_model, longest) + switch
            if (net_gain := gain / len(self._rows) - math.log(cost)) > best:
                best, best_counts = net_gain, dict(counts)
        return best_counts

    def _drafting_cost(self, costs: PassCosts, total: int, longest: int) -> float:
        """Return the cost of the draft model's tokens, given their total and the longest draft."""
        return costs.drafter(longest) if self._has_drafter else total * costs.model_token


class _DraftOption(NamedTuple):
    """Draft lengths by sequence, with their cost in tokens and their gain in log speed."""

    counts: dict[int, int]
    # The tokens that the pass has beyond one for each row, those from the draft model, and the most
    # of those in one row.
    further: int
    from_model: int
    longest_from_model: int
    gain: float


def _best_first(rows: dict[int, _DraftState]) -> Iterator[_DraftOption]:
    """Yield ever longer drafts for a packed pass, adding the token that gains the most."""
    heap = [(-math.log1p(row.probabilities[0]), id, 1.0) for id, row in rows.items()]
    heapq.heapify(heap)
    counts: dict[int, int] = {}
    gain, from_model, longest = 0.0, 0, 0
    for further in range(1, MAX_PASS_DRAFT_TOKENS + 1):
        if not heap:
            return
        negative_gain, id, expected_tokens = heapq.heappop(heap)
        row, position = rows[id], counts.get(id, 0)
        counts[id] = position + 1
        gain -= negative_gain
        expected_tokens += row.probabilities[position]
        if not row.tokens:
            from_model, longest = from_model + 1, max(longest, position + 1)
        yield _DraftOption(counts, further, from_model, longest, gain)
        if position + 1 < len(row.probabilities):
            negative_gain = -math.log1p(row.probabilities[position + 1] / expected_tokens)
            heapq.heappush(heap, (negative_gain, id, expected_tokens))


def _equal_drafts(rows: dict[int, _DraftState], batch_size: int) -> Iterator[_DraftOption]:
    """Yield ever longer drafts for a padded pass, in which every row pays for the longest."""
    longest = max(len(row.probabilities) for row in rows.values())
    for length in range(1, min(longest, MAX_PASS_DRAFT_TOKENS // batch_size) + 1):
        counts = {id: min(length, len(row.probabilities)) for id, row in rows.items()}
        own = [counts[id] for id, row in rows.items() if not row.tokens]
        gain = sum(math.log1p(sum(row.probabilities[:length])) for row in rows.values())
        yield _DraftOption(counts, length * batch_size, sum(own), max(own, default=0), gain)
