"""The size of a model's KV cache, and the fast paths that its architecture supports."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# mlx-lm's caches grow by this many tokens at a time.
GROWTH_TOKENS = 256

# How rows are batched to decode: each with a cache of its own length, padded to one length, or not
# at all.
Decoding = Literal["unpadded", "padded", "single"]


@dataclass(frozen=True, slots=True)
class KvCost:
    """An upper bound on the size of a model's cache."""

    # Bytes per token: in the layers that can be sliced at any token, and in other layers that grow.
    span_bytes: int
    growing_bytes: int = 0
    # The length of each kind of sliding window, with its bytes per token.
    windows: tuple[tuple[int, int], ...] = ()
    recurrent_bytes: int = 0
    # The draft model's cache for one row.
    draft_bytes: int = 0

    @property
    def bytes_per_token(self) -> int:
        return self.span_bytes + self.growing_bytes

    def snapshot_bytes(self, length: int) -> int:
        """Return the size of the state snapshot after `length` tokens."""
        length += GROWTH_TOKENS
        windows = sum(min(length, size) * each for size, each in self.windows)
        return self.growing_bytes * length + windows + self.recurrent_bytes

    def state_bytes(self, start: int, end: int) -> int:
        """Return the size of the span from `start` to `end`, plus the state snapshot at `end`."""
        return self.span_bytes * (end - start) + self.snapshot_bytes(end)

    def row_bytes(self, capacity: int) -> int:
        return self.state_bytes(0, capacity) + self.draft_bytes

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
    decoding: Decoding = "unpadded"
    # Whether several prompts can share a forward pass without padding.
    packs: bool = True
    # Whether short unpadded rows of similar length may share a buffer.
    regroups: bool = False
    # Whether the model can verify draft tokens: run several tokens of a row, then rewind some.
    verifies: bool = True
    # Whether the KV cache survives serialisation, for the disk cache and KV transfer.
    portable: bool = True

    def rows_bytes(self, rows: Iterable[tuple[int, int]]) -> int:
        """Return the KV bytes of rows that are given as (sub-batch, capacity in tokens)."""
        if self.decoding != "padded":
            return sum(self.cost.row_bytes(capacity) for _, capacity in rows)
        sub_batches: dict[int, list[int]] = {}
        for sub_batch, capacity in rows:
            sub_batches.setdefault(sub_batch, []).append(capacity)
        return sum(
            len(capacities) * self.cost.row_bytes(max(capacities))
            for capacities in sub_batches.values()
        )
