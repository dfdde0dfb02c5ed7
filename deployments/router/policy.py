"""The routing policy: the replica with the least expected wait. These are pure functions."""

import bisect
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from servicer.protocol.prefix_keys import BLOCK_TOKENS

# The output over which a crowded batch is felt, when max_tokens is higher.
TYPICAL_OUTPUT_TOKENS = 200
# Each stream in a batch makes a decode step about this much longer.
STEP_SHARE_PER_STREAM = 0.15
# A prefill delays the request itself, and as much again for others on that worker.
PREFILL_WEIGHT = 2


@dataclass(frozen=True, slots=True)
class Candidate:
    """One replica's load and speed, and how much of one request's prompt it has not cached."""

    uncached_tokens: int
    queued_prefill_tokens: int
    streams: int
    max_batch_size: int
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


def expected_wait_s(candidate: Candidate, max_tokens: int) -> float:
    prefill = candidate.queued_prefill_tokens + PREFILL_WEIGHT * candidate.uncached_tokens
    streams = candidate.streams + 1
    crowding = min(max_tokens, TYPICAL_OUTPUT_TOKENS) * STEP_SHARE_PER_STREAM * streams
    in_line = max(0, streams - candidate.max_batch_size)
    queueing = TYPICAL_OUTPUT_TOKENS * in_line / candidate.max_batch_size
    # An encoder decodes nothing.
    decoding = (crowding + queueing) / (candidate.decode_tokens_per_s or math.inf)
    return prefill / candidate.prefill_tokens_per_s + decoding


def choose(candidates: Sequence[Candidate], max_tokens: int) -> int:
    """The index of the best candidate."""
    return min(range(len(candidates)), key=lambda i: expected_wait_s(candidates[i], max_tokens))


def cached_tokens(keys: list[int], stored: Container[int], expected: Iterable[list[int]]) -> int:
    """How much of a prompt a worker has stored, or has in sequences that it has not yet listed."""
    blocks = next((n for n in range(len(keys), 0, -1) if keys[n - 1] in stored), 0)
    return BLOCK_TOKENS * max([blocks, *(_common_blocks(keys, other) for other in expected)])


def _common_blocks(first: list[int], second: list[int]) -> int:
    positions = range(min(len(first), len(second)))
    return bisect.bisect_left(positions, True, key=lambda at: first[at] != second[at])
