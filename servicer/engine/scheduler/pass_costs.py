"""What a pass with drafts costs, as a multiple of a plain, pipelined pass of the same rows."""

import statistics
from collections import defaultdict, deque

import numpy as np

from servicer.engine.scheduler.output import ModelRunnerOutput, ScheduledDraft, SchedulerOutput
from servicer.engine.scheduler.speed import WINDOW_STEPS

MAX_PASS_DRAFT_TOKENS = 128
# The costs that are assumed until measured: of verifying at all, of each draft token, and of each
# token from the draft model.
VERIFYING_COST = 0.05
TOKEN_COST = 0.02
MODEL_TOKEN_COST = 0.15
# The draft lengths that are timed at load, in turns and twice each, since a pass may compile
# kernels or share the machine with another process that is starting.
CALIBRATED_DRAFTS = (1, 7, 31)
# A probe that costs less than this share of the estimate shows that the estimate is wrong.
CONTRADICTING_SHARE = 0.8
LOWERING_STEP = 0.9


class Calibration:
    """Times one row's passes at load: pipelined, eager, and then with drafts of some lengths.

    A new worker would otherwise have to lose time on requests to learn what verifying costs.
    """

    def __init__(self, longest: int = CALIBRATED_DRAFTS[-1], drafter_tokens: int = 0) -> None:
        """It takes the longest of any draft, and of a trained drafter's, which is timed too."""
        self.pipelined_s: list[float] = []
        self.eager_s: list[float] = []
        # By the tokens in a pass: its least time, without the drafter and with it.
        self.verifying_s: dict[int, float] = {}
        self.drafting_s: dict[int, float] = {}
        drafts = [ScheduledDraft(0, (0,) * min(n, longest)) for n in CALIBRATED_DRAFTS]
        lengths = (min(n, longest, drafter_tokens) for n in CALIBRATED_DRAFTS[:2] if drafter_tokens)
        drafts += [ScheduledDraft(0, from_model=length) for length in lengths]
        self.drafts = deque(2 * drafts)

    @property
    def next_draft(self) -> ScheduledDraft | None:
        """The next draft, of no particular sequence, or None while pipelined passes are timed."""
        return self.drafts[0] if len(self.pipelined_s) >= WINDOW_STEPS else None

    def record(self, step: SchedulerOutput, result: ModelRunnerOutput, *, is_steady: bool) -> None:
        if step.drafts:
            draft = self.drafts.popleft()
            times = self.drafting_s if draft.from_model else self.verifying_s
            times[1 + draft.length] = min(result.decode_s, times.get(1 + draft.length, np.inf))
        elif is_steady:
            (self.eager_s if step.eager else self.pipelined_s).append(result.decode_s)


class PassCosts:
    """A curve from the calibration, and what passes have since cost beyond it."""

    def __init__(self) -> None:
        # The Python time of a step, which only a pipelined step hides.
        self.overlap_s = 0.0
        # The cost of a pass by its tokens, as points between which it is linear.
        self._curve: tuple[list[int], list[float]] | None = None
        self._assumed: dict[int, list[float]] = {}
        # The measured cost minus the assumed cost, by the size class of the rows and of the drafts.
        self._excess = defaultdict[tuple[int, int], deque[float]](lambda: deque(maxlen=8))
        # The results of `by_size`, which every step needs, until the next measurement.
        self._by_size: dict[int, list[float]] = {}
        self._model_token = deque[float](maxlen=8)
        # A trained drafter's cost, for any draft and for each of its tokens. It runs unread before
        # the pass, so it is timed only at load, and later errors count as the pass's.
        self._drafter = 0.0, MODEL_TOKEN_COST

    def calibrate(self, times: Calibration) -> None:
        plain_s = statistics.median(times.pipelined_s)
        self.overlap_s = min(max(0, min(times.eager_s) - plain_s), plain_s)
        tokens = [1, *times.verifying_s]
        costs = [1, *_rising([s / plain_s for s in times.verifying_s.values()], least=1)]
        # Beyond the last point, each token costs as much as those before it.
        slope = (costs[-1] - costs[-2]) / (tokens[-1] - tokens[-2])
        self._curve = [*tokens, tokens[-1] + 4096], [*costs, costs[-1] + 4096 * slope]
        self._assumed.clear()
        self._by_size.clear()
        if times.drafting_s:
            sizes = list(times.drafting_s)
            whole = np.array(list(times.drafting_s.values())) / plain_s
            own = _rising(list(whole - np.interp(sizes, *self._curve)), least=0)
            step = (own[-1] - own[0]) / max(1, sizes[-1] - sizes[0])
            self._drafter = float(max(0, own[0] - step)), float(step)

    def forget_measurements(self) -> None:
        self._excess.clear()
        self._by_size.clear()
        self._model_token.clear()
        self._drafter = min(self._drafter, (0.0, MODEL_TOKEN_COST), key=sum)

    def correct(self, rows: int, further: int, drafter_tokens: int, cost: float) -> bool:
        """Lower the estimates to what a probe's pass cost, and return whether they were too high.

        `cost` includes a trained drafter's time, and not a draft model's.
        """

        def estimate() -> float:
            return self.by_size(rows)[further] + self.drafter(drafter_tokens)

        if cost > CONTRADICTING_SHARE * estimate():
            return False
        self._excess.clear()
        self._by_size.clear()
        while self._curve and estimate() > max(cost, 1 + 2 * VERIFYING_COST):
            self._curve = self._curve[0], [1 + LOWERING_STEP * (c - 1) for c in self._curve[1]]
            self._drafter = LOWERING_STEP * self._drafter[0], LOWERING_STEP * self._drafter[1]
            self._assumed.clear()
            self._by_size.clear()
        return True

    @property
    def model_token(self) -> float:
        """The cost of one token from the draft model."""
        return _typical(self._model_token) if len(self._model_token) > 1 else MODEL_TOKEN_COST

    def drafter(self, tokens: int) -> float:
        """Return the cost of so many tokens a row from a trained drafter, for all rows."""
        return self._drafter[0] + tokens * self._drafter[1] if tokens else 0

    def by_size(self, rows: int) -> list[float]:
        """Return the cost of a pass with each number of further tokens, from 0 to the most.

        A size class that has not been measured takes the excess of the one below.
        """
        if rows in self._by_size:
            return self._by_size[rows]
        excesses = [0.0]
        for size in range(1, _size_class(MAX_PASS_DRAFT_TOKENS) + 1):
            samples = self._excess[rows.bit_length(), size]
            excesses.append(_typical(samples) if len(samples) > 1 else excesses[-1])
        pairs = zip(self._assumed_costs(rows), _SIZE_CLASSES, strict=True)
        self._by_size[rows] = [max(1, cost + excesses[size]) for cost, size in pairs]
        return self._by_size[rows]

    def record(self, rows: int, further: int, cost: float) -> None:
        excess = cost - self._assumed_costs(rows)[further]
        self._excess[rows.bit_length(), _size_class(further)].append(excess)
        self._by_size.clear()

    def record_model_token(self, cost: float) -> None:
        self._model_token.append(cost)

    def _assumed_costs(self, rows: int) -> list[float]:
        if rows not in self._assumed:
            further = np.arange(MAX_PASS_DRAFT_TOKENS + 1)
            ratios = 1 + TOKEN_COST * further
            if self._curve:
                ratios = np.interp(rows + further, *self._curve) / np.interp(rows, *self._curve)
            self._assumed[rows] = (ratios + VERIFYING_COST).tolist()
        return self._assumed[rows]


def _rising(costs: list[float], *, least: float) -> list[float]:
    """Return costs that never fall. Noise only adds time, so a longer pass bounds a shorter one."""
    return [max(least, min(costs[index:])) for index in range(len(costs))]


def _size_class(further: int) -> int:
    """Return one of two classes for each doubling, because a GPU changes kernels at some sizes."""
    return (further * further).bit_length()


_SIZE_CLASSES = [_size_class(further) for further in range(MAX_PASS_DRAFT_TOKENS + 1)]


def _typical(samples: deque[float]) -> float:
    """Return the mean without the slowest sample, which may have compiled a kernel or slept."""
    return statistics.fmean(sorted(samples)[:-1])
