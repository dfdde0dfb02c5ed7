"""Measures how fast an engine prefills and decodes, and sizes prefill chunks by time."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field

WINDOW_STEPS = 7
MIN_CHUNK_TOKENS = 16
MAX_CHUNK_TOKENS = 2048
# A chunk that delays no other request grows to the time of this many decode passes, because each
# chunk spends one pass's time on reading the weights. A new request would wait for the chunk, so it
# takes at most LONE_CHUNK_SIZE times the usual time.
LONE_CHUNK_PASSES = 20
LONE_CHUNK_SIZE = 4
# The context length at which attention is assumed to double the cost of a token. It only shapes the
# estimate between measurements.
ATTENTION_PARITY_TOKENS = 4096


@dataclass(slots=True)
class PrefillPace:
    """The measured speed of prefill, scaled to an empty context."""

    tokens_per_s: float
    best_tokens_per_s: float = field(init=False)

    def __post_init__(self) -> None:
        self.best_tokens_per_s = self.tokens_per_s

    def chunk_tokens(self, seconds: float, context: int) -> int:
        tokens = int(seconds * self.tokens_per_s / _slowdown(context))
        return max(MIN_CHUNK_TOKENS, min(MAX_CHUNK_TOKENS, tokens))

    def record(self, tokens: int, context: int, seconds: float, *, planned_tokens: int) -> None:
        # A small chunk is mostly fixed cost, and says little about the speed.
        if tokens * 2 >= planned_tokens and seconds > 0:
            self.tokens_per_s = (self.tokens_per_s + tokens * _slowdown(context) / seconds) / 2
            self.best_tokens_per_s = max(self.best_tokens_per_s, self.tokens_per_s)


def prefill_seconds(tokens_per_s: float, start: int, end: int) -> float:
    return (end - start) * _slowdown((start + end) // 2) / tokens_per_s


def _slowdown(context: int) -> float:
    return 1 + context / ATTENTION_PARITY_TOKENS


class DecodeSpeed:
    """The speed of recent decode steps, and the best so far.

    It is a median, because a step that compiles kernels or spans a system sleep says nothing about
    the next.
    """

    def __init__(self) -> None:
        self._recent_s: deque[float] = deque(maxlen=WINDOW_STEPS)
        self._best_s = math.inf

    def record(self, seconds: float) -> None:
        self._recent_s.append(seconds)
        if len(self._recent_s) == WINDOW_STEPS:
            self._best_s = min(self._best_s, statistics.median(self._recent_s))

    @property
    def tokens_per_s(self) -> float:
        return 1 / statistics.median(self._recent_s or [math.inf])

    @property
    def best_tokens_per_s(self) -> float:
        return 1 / self._best_s


class ChunkSizer:
    """Chooses the next prefill chunk's tokens for a target time, and learns from the real time."""

    def __init__(self, pace: PrefillPace) -> None:
        self.tokens = 0
        self._usual = pace
        # Longer chunks reach a higher rate, so they are measured separately.
        self._lone = PrefillPace(pace.tokens_per_s)
        self._in_use = pace

    def size(self, seconds: float, context: int) -> None:
        self._in_use = self._usual
        self.tokens = self._usual.chunk_tokens(seconds, context)

    def lengthen(self, usual_s: float, context: int, passes_per_s: float) -> None:
        """Enlarge a chunk that delays no other request, if decode passes are slow."""
        if 0 < passes_per_s * usual_s < LONE_CHUNK_PASSES:
            seconds = min(LONE_CHUNK_PASSES / passes_per_s, LONE_CHUNK_SIZE * usual_s)
            self._in_use = self._lone
            self.tokens = self._lone.chunk_tokens(seconds, context)

    def record(self, tokens: int, context: int, seconds: float) -> None:
        self._in_use.record(tokens, context, seconds, planned_tokens=self.tokens)
