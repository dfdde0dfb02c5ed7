"""The policy of speculative decoding: how many tokens each running sequence drafts.

Prompt lookup is scored against every output token, drafted or not, so its acceptance rate costs
nothing to learn. A pass has drafts only if they raise the geometric mean of its rows' speeds, so
one row's long draft cannot slow many rows that have none. A plain pass is one without drafts.
"""

import bisect
import heapq
import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from servicer.engine.scheduler.ngram import LONGEST_MATCH, NgramProposer
from servicer.engine.scheduler.output import ModelRunnerOutput, ScheduledDraft, SchedulerOutput
from servicer.engine.scheduler.sequence import Sequence

MAX_DRAFT_TOKENS = 31
MAX_MODEL_DRAFT_TOKENS = 8
MAX_PASS_DRAFT_TOKENS = 128
# The least expected speed-up for which a pass has drafts, since the measurements are noisy.
MIN_GAIN = 1.1

# Acceptance rates are kept for each of these lengths of n-gram match. Class 0 is the draft model.
MATCH_CLASSES = (0, 1, 2, 3, 4, 6, 10, 16, LONGEST_MATCH)
DRAFT_MODEL_CLASS = 0
PRIOR_RATES = (0.7, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.85, 0.93)
# The weight of the prior, in observed tokens. A sequence's prior is the worker's rate, and the
# worker's is PRIOR_RATES.
PRIOR_WEIGHT = 6
# Observations decay over about this many tokens.
MEMORY_TOKENS = 100

# The costs that are assumed until measured, in plain passes: of verifying at all, of each draft
# token, and of each token from the draft model.
VERIFYING_COST = 0.05
TOKEN_COST = 0.02
MODEL_TOKEN_COST = 0.15
# After this many passes with drafts, a plain pass runs, to measure the baseline again.
PLAIN_EVERY = 32
# Costs are reset after this many passes. One that was measured too high would stop all drafting,
# and so never be measured again.
FORGET_EVERY = 4000


class AcceptanceRates:
    """The recent acceptance rate of draft tokens, for each match class."""

    def __init__(self, prior: Callable[[int], float] = PRIOR_RATES.__getitem__) -> None:
        self._prior = prior
        self._accepted = [0.0] * len(PRIOR_RATES)
        self._proposed = [0.0] * len(PRIOR_RATES)

    def of(self, match_class: int) -> float:
        return (self._accepted[match_class] + PRIOR_WEIGHT * self._prior(match_class)) / (
            self._proposed[match_class] + PRIOR_WEIGHT
        )

    def record(self, match_class: int, is_accepted: bool) -> None:
        kept = 1 - 1 / MEMORY_TOKENS
        self._accepted[match_class] *= kept
        if is_accepted:
            self._accepted[match_class] += 1
        self._proposed[match_class] = self._proposed[match_class] * kept + 1

    def forget(self, match_class: int) -> None:
        self._accepted[match_class] = self._proposed[match_class] = 0.0


class PassCosts:
    """The time of a pass with drafts, as a multiple of a plain pass of the same rows."""

    def __init__(self) -> None:
        # The measured cost minus the assumed cost, by the size class of the rows and of the drafts.
        self._excess = defaultdict[tuple[int, int], deque[float]](lambda: deque(maxlen=8))
        self._model_token = deque[float](maxlen=8)

    @property
    def model_token(self) -> float:
        """The cost of one token from the draft model."""
        return _typical(self._model_token) if len(self._model_token) > 1 else MODEL_TOKEN_COST

    def excesses(self, rows: int) -> list[float]:
        """Return the excess cost of each draft size class.

        An unmeasured class takes the one below.
        """
        found = [0.0]
        for size in range(1, _size_class(MAX_PASS_DRAFT_TOKENS) + 1):
            samples = self._excess[rows.bit_length(), size]
            found.append(_typical(samples) if len(samples) > 1 else found[-1])
        return found

    def record(self, rows: int, drafted: int, cost: float) -> None:
        self._excess[rows.bit_length(), _size_class(drafted)].append(cost - _assumed_cost(drafted))

    def record_model_token(self, cost: float) -> None:
        self._model_token.append(cost)


def _assumed_cost(drafted: int) -> float:
    return 1 + VERIFYING_COST + TOKEN_COST * drafted


def _size_class(drafted: int) -> int:
    """Return one of two classes for each doubling, because a GPU changes kernels at some sizes."""
    return (drafted * drafted).bit_length()


def _typical(samples: deque[float]) -> float:
    """Return the mean without the slowest sample, which may have compiled a kernel or slept."""
    return statistics.fmean(sorted(samples)[:-1])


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

    def __init__(self, *, has_draft_model: bool = False) -> None:
        self._has_draft_model = has_draft_model
        self._rates = AcceptanceRates()
        self._costs = PassCosts()
        self._rows: dict[int, _DraftState] = {}
        # The times of recent plain passes of the current rows.
        self._plain_s = deque[float](maxlen=4)
        self._passes = self._since_plain = 0
        self._was_eager = True
        self._has_failed = False

    def plan(self, max_drafts: dict[Sequence, int]) -> tuple[ScheduledDraft, ...]:
        """Return the best drafts, given the most tokens that each running sequence may draft."""
        if self._rows.keys() != {sequence.id for sequence in max_drafts}:
            self._plain_s.clear()
            self._rows = {
                s.id: self._rows.get(s.id)
                or _DraftState(NgramProposer(s.tokens()), AcceptanceRates(self._rates.of))
                for s in max_drafts
            }
        if self._has_failed or any(sequence.probation for sequence in max_drafts):
            return ()
        for sequence, max_draft in max_drafts.items():
            self._propose(self._rows[sequence.id], sequence, max_draft)
        drafts = []
        for sequence_id, count in self._allocate_drafts().items():
            if tokens := self._rows[sequence_id].tokens:
                drafts.append(ScheduledDraft(sequence_id, tuple(tokens[:count])))
            else:
                drafts.append(ScheduledDraft(sequence_id, from_model=count))
        return tuple(drafts)

    @property
    def needs_plain_pass(self) -> bool:
        return not self._plain_s or self._since_plain >= PLAIN_EVERY

    def record(self, step: SchedulerOutput, result: ModelRunnerOutput) -> None:
        for decoded in result.tokens:
            if (row := self._rows.get(decoded.sequence)) is not None:
                matched = row.lookup.matched
                is_accepted = row.lookup.advance(decoded.token)
                if matched:
                    self._score(row, _match_class(matched), is_accepted)
        if result.failed:
            self._has_failed |= any(draft.sequence in result.failed for draft in step.drafts)
            self._rows.clear()
        elif step.drafts:
            self._record_drafts(step, result)
        # A step that switches between eager and asynchronous waits for two passes or for none, so
        # its time is no sample.
        elif result.tokens and not step.joins and step.eager == self._was_eager:
            self._plain_s.append(result.decode_s)
            self._since_plain = 0
        self._was_eager = step.eager
        if result.tokens:
            self._passes += 1
        if self._passes >= FORGET_EVERY:
            self._passes = 0
            self._costs = PassCosts()
            self._has_failed = False
            self._rates.forget(DRAFT_MODEL_CLASS)

    def _record_drafts(self, step: SchedulerOutput, result: ModelRunnerOutput) -> None:
        plain_s = min(self._plain_s)
        self._since_plain += 1
        if drafted := sum(verification.drafted for verification in result.verifications.values()):
            cost = (result.decode_s - result.draft_s) / plain_s
            self._costs.record(len(self._rows), drafted, cost)
        if from_model := sum(draft.from_model for draft in step.drafts):
            self._costs.record_model_token(result.draft_s / from_model / plain_s)
        for draft in step.drafts:
            verification = result.verifications[draft.sequence]
            for position in range(min(verification.accepted + 1, draft.from_model)):
                self._score(
                    self._rows[draft.sequence], DRAFT_MODEL_CLASS, position < verification.accepted
                )

    def _score(self, row: _DraftState, match_class: int, is_accepted: bool) -> None:
        row.rates.record(match_class, is_accepted)
        self._rates.record(match_class, is_accepted)

    def _propose(self, row: _DraftState, sequence: Sequence, max_draft: int) -> None:
        """Fill in the row's candidate draft, from prompt lookup or the draft model.

        A stop token is never drafted, so the KV cache holds nothing beyond the reply.
        """
        matched = row.lookup.matched
        stops = sequence.request.stop_token_ids
        row.tokens = []
        row.probabilities = []
        probability = 1.0
        lookup_rate = row.rates.of(_match_class(matched)) if matched else 0
        if (
            self._has_draft_model
            and row.rates.of(DRAFT_MODEL_CLASS) - self._costs.model_token > lookup_rate
        ):
            counts = range(1, min(max_draft, MAX_MODEL_DRAFT_TOKENS) + 1)
            row.probabilities = [row.rates.of(DRAFT_MODEL_CLASS) ** count for count in counts]
            return
        for position, token in enumerate(
            row.lookup.propose(max(0, min(max_draft, MAX_DRAFT_TOKENS)))
        ):
            probability *= row.rates.of(_match_class(matched + position))
            if token in stops or probability < TOKEN_COST:
                return
            row.tokens.append(token)
            row.probabilities.append(probability)

    def _allocate_drafts(self) -> dict[int, int]:
        """Return how many tokens each sequence drafts.

        Tokens are added greedily by their gain in log speed, and the best total is kept.
        """
        rows, costs = self._rows, self._costs
        heap = [
            (-math.log1p(row.probabilities[0]), n, 0, 1.0)
            for n, row in rows.items()
            if row.probabilities
        ]
        heapq.heapify(heap)
        excesses = costs.excesses(len(rows))
        model_token = costs.model_token
        order: list[int] = []
        best = math.log(MIN_GAIN)
        best_count = 0
        gain = draft_model_cost = 0.0
        while heap and len(order) < MAX_PASS_DRAFT_TOKENS:
            negative_gain, sequence_id, position, expected_tokens = heapq.heappop(heap)
            row = rows[sequence_id]
            order.append(sequence_id)
            gain -= negative_gain
            expected_tokens += row.probabilities[position]
            if not row.tokens:
                draft_model_cost += model_token
            cost = (
                max(1, _assumed_cost(len(order)) + excesses[_size_class(len(order))])
                + draft_model_cost
            )
            if (net_gain := gain / len(rows) - math.log(cost)) > best:
                best, best_count = net_gain, len(order)
            position += 1
            if position < len(row.probabilities):
                negative_gain = -math.log1p(row.probabilities[position] / expected_tokens)
                heapq.heappush(heap, (negative_gain, sequence_id, position, expected_tokens))
        return Counter(order[:best_count])


def _match_class(matched: int) -> int:
    return bisect.bisect_right(MATCH_CLASSES, matched) - 1
