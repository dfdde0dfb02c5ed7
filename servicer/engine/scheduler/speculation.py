"""Decides how many tokens each running sequence drafts, by what it has measured.

A lookup is scored against every token that comes, drafted or not, so its odds cost nothing to
learn. A pass has drafts only if the geometric mean of its rows' speeds gains by them. So one row's
long draft cannot slow many rows that have none.
"""

import bisect
import heapq
import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from servicer.engine.scheduler.ngram import LONGEST_MATCH, NgramProposer
from servicer.engine.scheduler.output import Draft, ModelRunnerOutput, SchedulerOutput
from servicer.engine.scheduler.sequence import Sequence

MAX_DRAFT_TOKENS = 31
MAX_MODEL_DRAFT_TOKENS = 8
MAX_PASS_DRAFT_TOKENS = 128
# Drafts must be expected to gain this much, as the measures are noisy.
LEAST_GAIN = 1.1

# Odds are kept for each of these lengths of match, and for the draft model, whose length is 0.
MATCH_CLASSES = (0, 1, 2, 3, 4, 6, 10, 16, LONGEST_MATCH)
FIRST_ODDS = (0.7, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.85, 0.93)
# How many of a sequence's own tokens weigh as much as all that the worker knows, or first assumes.
TRUST = 6
MEMORY_TOKENS = 100

# Until it is measured: what verifying costs, and each drafted token, in plain passes.
VERIFYING_COST = 0.05
TOKEN_COST = 0.02
MODEL_TOKEN_COST = 0.15
# After this many passes with drafts, one goes without, to be measured.
PLAIN_EVERY = 32
# A cost that was measured too high would never be measured again.
FORGET_EVERY = 4000


class Odds:
    """How often guesses of each class came true, lately."""

    def __init__(self, prior: Callable[[int], float] = FIRST_ODDS.__getitem__) -> None:
        self._prior = prior
        self._right, self._made = [0.0] * len(FIRST_ODDS), [0.0] * len(FIRST_ODDS)

    def of(self, kind: int) -> float:
        return (self._right[kind] + TRUST * self._prior(kind)) / (self._made[kind] + TRUST)

    def record(self, kind: int, is_right: bool) -> None:
        kept = 1 - 1 / MEMORY_TOKENS
        self._right[kind] = self._right[kind] * kept + is_right
        self._made[kind] = self._made[kind] * kept + 1

    def forget(self, kind: int) -> None:
        self._right[kind] = self._made[kind] = 0.0


class PassCosts:
    """What a pass with drafts takes, as a multiple of a plain pass of the same rows."""

    def __init__(self) -> None:
        # By the class of the rows and of the drafted tokens: how much the first guess fell short.
        self._excess = defaultdict[tuple[int, int], deque[float]](lambda: deque(maxlen=8))
        self._model_token = deque[float](maxlen=8)

    @property
    def model_token(self) -> float:
        return _typical(self._model_token) if len(self._model_token) > 1 else MODEL_TOKEN_COST

    def excesses(self, rows: int) -> list[float]:
        """For each class of drafted tokens. One that is not measured is like the one below."""
        found = [0.0]
        for size in range(1, _size_class(MAX_PASS_DRAFT_TOKENS) + 1):
            samples = self._excess[rows.bit_length(), size]
            found.append(_typical(samples) if len(samples) > 1 else found[-1])
        return found

    def record(self, rows: int, drafted: int, cost: float) -> None:
        self._excess[rows.bit_length(), _size_class(drafted)].append(cost - _assumed(drafted))

    def record_model_token(self, cost: float) -> None:
        self._model_token.append(cost)


def _assumed(drafted: int) -> float:
    return 1 + VERIFYING_COST + TOKEN_COST * drafted


def _size_class(drafted: int) -> int:
    """Two to each doubling, because a GPU changes kernels at some sizes."""
    return (drafted * drafted).bit_length()


def _typical(samples: deque[float]) -> float:
    """The slowest may have compiled a kernel, or spanned a sleep."""
    return statistics.fmean(sorted(samples)[:-1])


@dataclass(eq=False)
class _Row:
    lookup: NgramProposer
    odds: Odds
    # While a pass is planned: the odds that each next draft token is reached and right.
    chances: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


class Speculator:
    def __init__(self, *, has_draft_model: bool = False) -> None:
        self._has_draft_model = has_draft_model
        self._odds, self._costs = Odds(), PassCosts()
        self._rows: dict[int, _Row] = {}
        # Of the rows that run now.
        self._plain_s = deque[float](maxlen=4)
        self._passes = self._since_plain = 0
        self._was_eager = True
        self._has_failed = False

    def plan(self, room: dict[Sequence, int]) -> tuple[Draft, ...]:
        """The best drafts for the running sequences, each of which has room for so many."""
        if self._rows.keys() != {sequence.id for sequence in room}:
            self._plain_s.clear()
            self._rows = {
                s.id: self._rows.get(s.id) or _Row(NgramProposer(s.tokens()), Odds(self._odds.of))
                for s in room
            }
        if self._has_failed or any(sequence.probation for sequence in room):
            return ()
        for sequence, most in room.items():
            self._guess(self._rows[sequence.id], sequence, most)
        return tuple(
            Draft(number, tuple(tokens[:count]), 0 if tokens else count)
            for number, count in self._share_out().items()
            for tokens in [self._rows[number].tokens]
        )

    @property
    def needs_plain_pass(self) -> bool:
        return not self._plain_s or self._since_plain >= PLAIN_EVERY

    def record(self, step: SchedulerOutput, result: ModelRunnerOutput) -> None:
        for decoded in result.tokens:
            if (row := self._rows.get(decoded.sequence)) is not None:
                kind, is_right = _match_class(row.lookup.matched), row.lookup.advance(decoded.token)
                if kind:
                    self._score(row, kind, is_right)
        if result.failed:
            self._has_failed |= any(draft.sequence in result.failed for draft in step.drafts)
            self._rows.clear()
        elif step.drafts:
            self._record_drafts(step, result)
        # A step that changes between eager and lazy waits for two passes, or for none.
        elif result.tokens and not step.joins and step.eager == self._was_eager:
            self._plain_s.append(result.decode_s)
            self._since_plain = 0
        self._was_eager = step.eager
        self._passes += bool(result.tokens)
        if self._passes >= FORGET_EVERY:
            self._passes, self._costs, self._has_failed = 0, PassCosts(), False
            self._odds.forget(0)

    def _record_drafts(self, step: SchedulerOutput, result: ModelRunnerOutput) -> None:
        plain_s, self._since_plain = min(self._plain_s), self._since_plain + 1
        if drafted := sum(verdict.drafted for verdict in result.verdicts.values()):
            cost = (result.decode_s - result.draft_s) / plain_s
            self._costs.record(len(self._rows), drafted, cost)
        if modelled := sum(draft.from_model for draft in step.drafts):
            self._costs.record_model_token(result.draft_s / modelled / plain_s)
        for draft in step.drafts:
            verdict = result.verdicts[draft.sequence]
            for place in range(min(verdict.accepted + 1, draft.from_model)):
                self._score(self._rows[draft.sequence], 0, place < verdict.accepted)

    def _score(self, row: _Row, kind: int, is_right: bool) -> None:
        row.odds.record(kind, is_right)
        self._odds.record(kind, is_right)

    def _guess(self, row: _Row, sequence: Sequence, most: int) -> None:
        """A stop token is never drafted, so the cache holds nothing beyond the reply."""
        matched, stops = row.lookup.matched, sequence.request.stop_token_ids
        row.tokens, row.chances, chance = [], [], 1.0
        looked_up = row.odds.of(_match_class(matched)) if matched else 0
        if self._has_draft_model and row.odds.of(0) - self._costs.model_token > looked_up:
            counts = range(1, min(most, MAX_MODEL_DRAFT_TOKENS) + 1)
            row.chances = [row.odds.of(0) ** count for count in counts]
            return
        for place, token in enumerate(row.lookup.guess(max(0, min(most, MAX_DRAFT_TOKENS)))):
            chance *= row.odds.of(_match_class(matched + place))
            if token in stops or chance < TOKEN_COST:
                return
            row.tokens.append(token)
            row.chances.append(chance)

    def _share_out(self) -> dict[int, int]:
        """Add the token that gains most, again and again, and keep the best total."""
        rows, costs = self._rows, self._costs
        heap = [(-math.log1p(row.chances[0]), n, 0, 1.0) for n, row in rows.items() if row.chances]
        heapq.heapify(heap)
        excesses, model_token = costs.excesses(len(rows)), costs.model_token
        order: list[int] = []
        best, best_count, gain, drafting = math.log(LEAST_GAIN), 0, 0.0, 0.0
        while heap and len(order) < MAX_PASS_DRAFT_TOKENS:
            loss, number, place, tokens = heapq.heappop(heap)
            row = rows[number]
            order.append(number)
            gain, tokens = gain - loss, tokens + row.chances[place]
            drafting += 0 if row.tokens else model_token
            cost = max(1, _assumed(len(order)) + excesses[_size_class(len(order))]) + drafting
            if (worth := gain / len(rows) - math.log(cost)) > best:
                best, best_count = worth, len(order)
            if (place := place + 1) < len(row.chances):
                loss = -math.log1p(row.chances[place] / tokens)
                heapq.heappush(heap, (loss, number, place, tokens))
        return Counter(order[:best_count])


def _match_class(matched: int) -> int:
    return bisect.bisect_right(MATCH_CLASSES, matched) - 1
