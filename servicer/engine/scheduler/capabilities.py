"""The size of a model's KV cache, and the fast paths that its architecture supports."""

import bisect
import functools
from dataclasses import dataclass
from typing import Literal, get_args

# mlx-lm's caches grow by this many tokens at a time.
GROWTH_TOKENS = 256

# A slot has room for this many tokens beyond its row's length: the next input and a longest draft.
HEADROOM_TOKENS = 32

# What shares a decode pass: all buckets, the rows of one bucket, or nothing. Each implies the next.
Decoding = Literal["batched", "bucketed", "single"]
# How rejected draft tokens leave a recurrent state, best first. It is replayed from recorded
# inputs, or computed again by a second pass: for any batch, or only for a row that is alone.
Rollback = Literal["replay", "rerun", "rerun alone"]


@dataclass(frozen=True, slots=True)
class KvCost:
    """An upper bound on the size of a model's cache."""

    # Bytes per token: in the layers that can be sliced at any token, and in other layers that grow.
    span_bytes: int
    growing_bytes: int = 0
    # The length of each kind of sliding window, with its bytes per token.
    windows: tuple[tuple[int, int], ...] = ()
    recurrent_bytes: int = 0
    # What speculation needs for one row: the draft model's cache, and an earlier recurrent state.
    draft_bytes: int = 0

    @property
    def bytes_per_token(self) -> int:
        return self.span_bytes + self.growing_bytes

    def snapshot_bytes(self, length: int) -> int:
        """Return the size of the state snapshot after `length` tokens."""
        length += GROWTH_TOKENS
        total = self.growing_bytes * length + self.recurrent_bytes
        for size, each in self.windows:
            total += min(length, size) * each
        return total

    def state_bytes(self, start: int, end: int) -> int:
        """Return the size of the span from `start` to `end`, plus the state snapshot at `end`."""
        return self.span_bytes * (end - start) + self.snapshot_bytes(end)

    @functools.lru_cache(maxsize=4096)  # noqa: B019  (a process has few, and they are small)
    def row_bytes(self, capacity: int) -> int:
        headroom = HEADROOM_TOKENS * sum(each for _, each in self.windows)
        return self.state_bytes(0, capacity) + headroom + self.draft_bytes

    def longest_sequence(self, budget: int, limit: int) -> int:
        """Return the most tokens, up to `limit`, that one sequence can hold within the budget."""
        lengths = range(1, limit + 1)
        return bisect.bisect_right(lengths, budget, key=lambda n: self.row_bytes(n + GROWTH_TOKENS))


@dataclass(frozen=True, slots=True)
class ModelCapabilities:
    """The fast paths that passed the self-test when the model was loaded, and its KV cost."""

    cost: KvCost
    # Whether every layer can be sliced to any prefix, so that no state snapshots are needed.
    rewindable: bool = True
    decoding: Decoding = "batched"
    # Whether several prompts, or drafts of unequal length, can share a pass without padding.
    packs: bool = True
    # Whether a prefill can give the first output token, which saves a pass.
    samples_in_prefill: bool = True
    # The ways that work. Without any, the model cannot verify drafts.
    rollbacks: frozenset[Rollback] = frozenset(get_args(Rollback))
    # Whether the KV cache survives serialisation, for the disk cache and KV transfer.
    portable: bool = True
    # The longest draft that it can verify.
    max_draft_tokens: int = HEADROOM_TOKENS - 1
    # What its KV cache's layout depends on, beside the model's files and mlx-lm's release.
    cache_format: str = ""
    # The longest draft of its trained drafter, or 0 if it has none.
    drafter_tokens: int = 0
    # That drafter's part of the cost's `span_bytes`.
    drafter_span_bytes: int = 0
    # A sentence for each further shortcoming that the self-test found.
    notes: tuple[str, ...] = ()

    @property
    def rollback(self) -> Rollback | None:
        return next((way for way in get_args(Rollback) if way in self.rollbacks), None)

    @property
    def verifies(self) -> bool:
        return bool(self.rollbacks)
